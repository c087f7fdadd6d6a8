"""The run that a user has today, with a diffusers scheduler, as something for a plan to follow."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.driver import Driver
from diffsamp.models.base import Model
from diffsamp.models.conditioning import placed, select
from diffsamp.models.modes import evaluating
from diffsamp.schedules import DiscreteSchedule, FlowSchedule, NoiseSchedule
from diffsamp.schedules.predictions import convert, prediction_from_config
from diffsamp.support.errors import ModelOutputError, check_integer

MOST_STEPS = 1000


class Trajectories(NamedTuple):
    levels: np.ndarray  # of each call
    states: Tensor  # (call, sample, ...), as data + σ·noise
    samples: Tensor


def with_timesteps(scheduler: Any, steps: int) -> Any:
    scheduler = copy.deepcopy(scheduler)
    scheduler.set_timesteps(steps)
    return scheduler


class Match:
    """`steps` steps of `scheduler` on `model`. `prepare` copies a scheduler and sets its timesteps."""

    def __init__(
        self, model: Model, scheduler: Any, steps: int, prepare: Callable[[Any, int], Any] = with_timesteps
    ):
        if not all(hasattr(scheduler, name) for name in ("config", "set_timesteps", "step")):
            raise TypeError(f"match must be a diffusers scheduler, got {type(scheduler).__name__}")
        self.steps = check_integer("match_steps", steps, 2, MOST_STEPS)
        self._scheduler, self._prepare, self._ready = scheduler, prepare, dict[int, Any]()
        ours, theirs = model.schedule, NoiseSchedule.from_config(scheduler.config)
        if isinstance(ours, FlowSchedule) and isinstance(theirs, FlowSchedule):
            self._time_unit = ours.time_scale / theirs.time_scale
        elif _same_timesteps(ours, theirs):
            self._time_unit = 1.0
        else:
            raise ValueError(f"the scheduler to match has {theirs}, but the model has {ours}")
        self._prediction = prediction_from_config(scheduler.config.get("prediction_type"), theirs)
        self._refuse_fresh_noise()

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
        self, model: Model, noise: Tensor, steps: int, max_rows: int, device: torch.device
    ) -> Trajectories:
        """The scheduler's own loop, which does its own clipping."""
        raw, calls = model.unclipped(), self.calls(steps)
        driver, rows = Driver(raw, 2**62), max(1, max_rows // model.rows_per_sample)
        levels, states, samples = np.empty(calls), torch.empty(calls, *noise.shape), torch.empty_like(noise)
        for first in range(0, len(noise), rows):
            part, scheduler = slice(first, min(first + rows, len(noise))), self._fresh(steps)
            x = noise[part].to(device) * getattr(scheduler, "init_noise_sigma", 1)
            call = driver.caller(placed(select(raw.conditioning, part), device), len(x))
            for index, timestep in enumerate(scheduler.timesteps):
                time = torch.tensor(self._time_unit * float(timestep), dtype=torch.float64)
                sigma, seen = raw.schedule.sigma(time), _network_input(scheduler, x, timestep)
                alpha = raw.schedule.alpha(sigma)
                levels[index], states[index, part] = sigma, seen / alpha
                with evaluating(raw.sources()):
                    output = call(seen.clone(), x.new_full(x.shape[:1], float(time))).to(x.dtype)
                output = convert(raw.prediction, self._prediction, seen, output, sigma, alpha)
                x = scheduler.step(output, timestep, x, return_dict=False)[0]
            samples[part] = x
        if not samples.isfinite().all():
            raise ModelOutputError("the run to match ends in NaN or infinity")
        return Trajectories(levels, states, samples)


def _network_input(scheduler: Any, x: Tensor, timestep: Tensor) -> Tensor:
    return scheduler.scale_model_input(x, timestep) if hasattr(scheduler, "scale_model_input") else x


def _same_timesteps(ours: NoiseSchedule, theirs: NoiseSchedule) -> bool:
    if not (isinstance(ours, DiscreteSchedule) and isinstance(theirs, DiscreteSchedule)):
        return False
    return len(ours.sigmas) == len(theirs.sigmas) and np.allclose(ours.sigmas, theirs.sigmas, rtol=0.01)
