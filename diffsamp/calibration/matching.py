"""The run that a user has today, with a diffusers scheduler, as something for a plan to follow."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.driver import Driver
from diffsamp.methods import make_plan
from diffsamp.methods.grids import checked_grid
from diffsamp.models.base import Model
from diffsamp.models.conditioning import placed, select
from diffsamp.models.modes import evaluating
from diffsamp.plans import Plan
from diffsamp.sampling import Preview, sample
from diffsamp.schedules import DiscreteSchedule, FlowSchedule, NoiseSchedule
from diffsamp.schedules.predictions import convert, prediction_from_config
from diffsamp.support.errors import ModelOutputError, check_integer

MOST_STEPS = 1000


class Trajectories(NamedTuple):
    levels: np.ndarray  # of each call
    states: Tensor  # (call, sample, ...), as data + σ·noise
    samples: Tensor


class Match(ABC):
    """A run of `steps` steps for a plan to follow, which can be made with fewer steps too."""

    steps: int

    @property
    @abstractmethod
    def identity(self) -> str: ...

    def calls(self, steps: int) -> int:
        return steps

    @abstractmethod
    def run(
        self, model: Model, noise: Tensor, steps: int, max_rows: int, device: torch.device, whole: bool = True
    ) -> Trajectories:
        """Unless `whole`, it keeps no states."""


def traced(model: Model, noise: Tensor, plan: Plan, max_rows: int, device: torch.device) -> Trajectories:
    """Of one of our own sequential plans."""
    states = torch.empty(plan.rounds, *noise.shape)

    def keep(preview: Preview) -> None:
        state = preview.x / model.schedule.alpha(preview.sigma[0])
        states[preview.round, preview.first :][: len(state)] = state.cpu()

    samples = sample(model, noise=noise, callback=keep, plan=plan, max_rows=max_rows, device=device).samples
    return Trajectories(plan.levels()[:-1], states, samples.cpu())


class EulerMatch(Match):
    """Euler's method on `levels`, for a plan of fewer `rounds`."""

    def __init__(self, model: Model, levels: np.ndarray, rounds: int):
        self._levels, self.steps = checked_grid(levels, model.schedule), len(levels) - 1
        if self._levels[-1] or self.steps <= rounds:
            raise ValueError(
                f"the sigmas to match must end at zero, and have more than the plan's {rounds} steps"
            )

    @property
    def identity(self) -> str:
        return f"Euler {self._levels.tolist()}"

    def run(
        self, model: Model, noise: Tensor, steps: int, max_rows: int, device: torch.device, whole: bool = True
    ) -> Trajectories:
        levels = self._levels[np.linspace(0, self.steps, steps + 1).round().astype(int)]
        return traced(model, noise, make_plan(model.schedule, "ddim", sigmas=levels), max_rows, device)


class SchedulerMatch(Match):
    """`steps` steps of a diffusers `scheduler` on `model`."""

    def __init__(self, model: Model, scheduler: Any, steps: int):
        if not all(hasattr(scheduler, name) for name in ("config", "set_timesteps", "step")):
            raise TypeError(f"match must be a diffusers scheduler, got {type(scheduler).__name__}")
        self.steps = check_integer("match_steps", steps, 2, MOST_STEPS)
        self._scheduler, self._prepare, self._ready = scheduler, model.with_timesteps, dict[int, Any]()
        ours, theirs = model.schedule, NoiseSchedule.from_config(scheduler.config)
        if isinstance(ours, FlowSchedule) and isinstance(theirs, FlowSchedule):
            self._own_time = lambda time: ours.time(theirs.sigma(time))
        elif _same_timesteps(ours, theirs):
            self._own_time = lambda time: time
        else:
            raise ValueError(f"the scheduler to match has {theirs}, but the model has {ours}")
        self._prediction = prediction_from_config(scheduler.config.get("prediction_type"), theirs)
        self._refuse_fresh_noise()

    @property
    def identity(self) -> str:
        config = sorted(pair for pair in self._scheduler.config.items() if not pair[0].startswith("_"))
        return f"{type(self._scheduler).__name__} {config} {self._prepared(self.steps).timesteps.tolist()}"

    def _prepared(self, steps: int) -> Any:
        if steps not in self._ready:
            self._ready[steps] = self._prepare(self._scheduler, steps)
        return self._ready[steps]

    def _fresh(self, steps: int) -> Any:
        return copy.deepcopy(self._prepared(steps))

    def _refuse_fresh_noise(self) -> None:
        def first_step() -> Tensor:
            scheduler = self._fresh(self.steps)
            time = scheduler.timesteps[0]
            x = torch.ones(1, 4, 2, 2, device=time.device)
            return scheduler.step(_network_input(scheduler, x, time), time, x, return_dict=False)[0]

        with torch.random.fork_rng(devices=[]):
            if not torch.equal(first_step(), first_step()):
                raise ValueError(
                    f"{type(self._scheduler).__name__} adds fresh noise at every step, so no plan can follow "
                    "its run; match a deterministic scheduler, such as DDIM or Euler"
                )

    def calls(self, steps: int) -> int:
        return len(self._prepared(steps).timesteps)

    def run(
        self, model: Model, noise: Tensor, steps: int, max_rows: int, device: torch.device, whole: bool = True
    ) -> Trajectories:
        """The scheduler's own loop, which does its own clipping."""
        raw, calls = model.unclipped(), self.calls(steps)
        driver, rows = Driver(raw, 2**62), max(1, max_rows // model.rows_per_sample)
        levels, states, samples = (
            np.empty(calls),
            torch.empty(calls * whole, *noise.shape),
            torch.empty_like(noise),
        )
        for first in range(0, len(noise), rows):
            part, scheduler = slice(first, min(first + rows, len(noise))), self._fresh(steps)
            x = noise[part].to(device) * getattr(scheduler, "init_noise_sigma", 1)
            call = driver.caller(placed(select(raw.conditioning, part), device), len(x))
            for index, timestep in enumerate(scheduler.timesteps):
                time = self._own_time(torch.tensor(float(timestep), dtype=torch.float64))
                sigma, seen = raw.schedule.sigma(time), _network_input(scheduler, x, timestep)
                alpha = raw.schedule.alpha(sigma)
                levels[index] = sigma
                if whole:
                    states[index, part] = seen / alpha
                with evaluating(raw.sources()):
                    output = call(seen.clone(), x.new_full(x.shape[:1], float(time))).to(x.dtype)
                output = convert(raw.prediction, self._prediction, seen, output, sigma, alpha)
                x = scheduler.step(output, timestep, x, return_dict=False)[0]
            samples[part] = x
        if whole and not samples.isfinite().all():
            raise ModelOutputError("the run to match ends in NaN or infinity")
        return Trajectories(levels, states, samples)


def _network_input(scheduler: Any, x: Tensor, timestep: Tensor) -> Tensor:
    return scheduler.scale_model_input(x, timestep) if hasattr(scheduler, "scale_model_input") else x


def _same_timesteps(ours: NoiseSchedule, theirs: NoiseSchedule) -> bool:
    if not (isinstance(ours, DiscreteSchedule) and isinstance(theirs, DiscreteSchedule)):
        return False
    return len(ours.sigmas) == len(theirs.sigmas) and np.allclose(ours.sigmas, theirs.sigmas, rtol=0.01)
