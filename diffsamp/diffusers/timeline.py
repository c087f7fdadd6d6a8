"""The timesteps of one pipeline call, and the plan for the part of them that it runs.

Pipelines pick a start, an end or an expert by a timestep's index or value, and tell their scheduler little
of it. So the timesteps are the replaced scheduler's wherever they can be.
"""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.diffusers import stock
from diffsamp.diffusers.stock_grid import Grid, Request, stock_grid
from diffsamp.methods import drop_in_method, make_plan
from diffsamp.methods.grids import restarted, snapped
from diffsamp.methods.randomized import SegmentedPlan
from diffsamp.methods.registry import RANDOM_METHODS
from diffsamp.plans import Plan
from diffsamp.schedules import PURE_NOISE, EDMSchedule, NoiseSchedule
from diffsamp.support.devices import upload
from diffsamp.support.errors import check_integer

# Above this level, evenly spaced timesteps waste most of their calls. DDPM's schedule reaches 157.
WIDE_RANGE = 100
LARGEST_SCALE = 4096.0  # of unscaled latents: diffusers' stand-in for zero SNR, which fp16 can hold

Timestep = Tensor | float | None


def _cast_time(dtype: torch.dtype, time: Tensor) -> Tensor:
    """Flux's arithmetic on its timestep. Its results survive a plain cast too, so they suit any pipeline."""
    return (time.to(dtype) / 1000 * 1000).to(time.dtype)


class Timeline:
    """`timesteps` and `sigmas` are what the pipeline sees. Their values are kept on the host too."""

    first = 0  # where the run starts
    _own: Plan | None = None  # the plan whose grid this is, where it is not the stock one
    _restart: Plan | None = None
    _eta = 0.0  # of the pipeline's call

    def __init__(self, scheduler: Any, schedule: NoiseSchedule, request: Request):
        config, self.stored = scheduler.config, scheduler.plan
        self.config, self.schedule, self.steps = config, schedule, request.steps
        self.unscaled = config.stock_scheduler in stock.UNSCALED
        self._grid, self._stock_levels = stock_grid(scheduler, schedule, request)
        wide = WIDE_RANGE < schedule.sigma_max < PURE_NOISE and not (schedule.steep or self.unscaled)
        random = config.method in RANDOM_METHODS
        free = not (request.has_grid or config.shift_terminal or config.keep_grid)
        chooses = free and (wide or random or config.keep_grid is False)
        if self.steps and (self.stored or random or chooses):
            if self.stored or (chooses and not (random or config.keep_grid is False)):
                self._stock_levels = self.levels if self._stock_levels is None else self._stock_levels
            else:
                self._stock_levels = None
            self._own = self.stored or self._method_plan(None if chooses else self.levels)
            self._grid = self._grid_at(self._own.levels())
        elif config.integer_timesteps and self.steps and self._grid.times.is_floating_point():
            self._grid = self._grid_at(self.levels)
        device = torch.device(request.device or "cpu")
        with torch.inference_mode(False):  # so that edits show in their versions
            self.timesteps = upload(self._grid.times, device).clone()
            self.sigmas = upload(
                self._grid.sigmas, device if schedule.kind == "flow" else torch.device("cpu")
            ).clone()
        self._versions = self.timesteps._version, self.sigmas._version

    @property
    def is_stock(self) -> bool:
        return self._own is None

    @property
    def levels(self) -> np.ndarray:
        """σ at each timestep, and then the final one."""
        times, sigmas = (part.double() for part in self._grid)
        if self.schedule.kind == "flow":
            return self.schedule.sigma(sigmas * self.config.num_train_timesteps).numpy()
        if self.unscaled or self.schedule.kind == "edm":
            return sigmas.numpy()
        levels = self.schedule.sigma(times.clamp(0, self.config.num_train_timesteps - 1))
        return np.append(levels, min(sigmas[-1], levels[-1]))  # `sigmas` are rounded to float32

    def latent_scale(self, index: int) -> float:
        """The pipeline's latents over the network's input."""
        return min(math.hypot(1, self._grid.sigmas[index]), LARGEST_SCALE) if self.unscaled else 1.0

    def _grid_at(self, levels: np.ndarray) -> Grid:
        sigmas = torch.from_numpy(levels)
        times = self.schedule.seen_time(sigmas[:-1])
        were_whole = not self._grid.times.is_floating_point()
        whole = self.config.integer_timesteps or (were_whole and torch.equal(times, times.round()))
        sigmas = sigmas / (1 + sigmas) if self.schedule.kind == "flow" else sigmas
        return Grid(times.long() if whole else times.float(), sigmas.float())

    def _move_to(self, levels: np.ndarray) -> None:
        """In place, since the pipeline holds slices of the timesteps."""
        self._grid = self._grid_at(levels)
        for published, values in zip((self.timesteps, self.sigmas), self._grid, strict=True):
            published.copy_(upload(values, published.device, published.dtype))
        self._versions = self.timesteps._version, self.sigmas._version

    def follow_edits(self, timesteps: Any, sigmas: Tensor) -> None:
        """Some pipelines change the scheduler's tensors, or put others in their place."""
        if not isinstance(timesteps, Tensor):
            return
        if (
            timesteps is not self.timesteps
            or sigmas is not self.sigmas
            or self._versions != (timesteps._version, sigmas._version)
        ):
            grid = Grid(timesteps.cpu(), sigmas.cpu())
            if not all(map(torch.equal, grid, self._grid)):
                self._grid, self._own, self._restart, self.steps = grid, None, None, len(timesteps)
            self.timesteps, self.sigmas = timesteps, sigmas

    def _method_plan(self, levels: np.ndarray | None) -> Plan:
        config = self.config
        options = {} if config.segments is None else {"segments": config.segments}
        method = config.method or drop_in_method(self.steps)
        if self._eta or config.eta is not None:
            method, options = "ddim" if method == "ddim" else "sde", {"eta": self._eta or config.eta}
        steps = self.steps if levels is None else None
        return make_plan(self.schedule, method, steps, sigmas=levels, schedule_seed=config.seed, **options)

    def begin_at(self, index: int) -> None:
        """`strength` is an index into the stock grid, so a run that starts midway moves to that level."""
        known = self._stock_levels
        if known is None or not 0 < index < self.steps:
            return
        restart = self.stored and self.stored.restart_near(self.schedule, known[index], self.steps - index)
        if restart:
            known, self._restart = np.append(known[:index], restart.levels()), restart
        elif self._own is None:
            nodes = restarted(self.levels[:-1], known[index], self.steps - index, self.schedule)
            known = np.concatenate([known[:index], nodes, self.levels[-1:]])
        self._own = self._stock_levels = None
        self._move_to(
            known if self.timesteps.is_floating_point() else snapped(known, self.schedule.rounded())
        )

    def plan_from(self, first: int, dtype: torch.dtype, eta: float = 0.0) -> Plan:
        """The plan of a run from that index, with latents of that dtype. It settles `schedule` too."""
        self.first, self._stock_levels = check_integer("begin_index", first, 0, self.steps - 1), None
        if eta and (self.stored or self.config.method not in (None, "auto", "sde", "ddim")):
            raise ValueError("eta adds fresh noise, which needs the method auto, sde or ddim, and no plan")
        self._eta, (times, sigmas) = eta, self._grid
        if self.schedule.kind == "flow" and sigmas.max() > 1.001:  # Cosmos: its model is EDM's
            self.schedule = EDMSchedule(1e-4, float(sigmas.max()), bounded=False)
        coarse = self.schedule.kind == "flow" and dtype in (torch.float16, torch.bfloat16)
        coarse = coarse and torch.allclose(times.float(), sigmas[:-1] * self.config.num_train_timesteps)
        if coarse:
            self.schedule = self.schedule.rounded(partial(_cast_time, dtype))
        plan, levels = self._own, self.levels
        if (
            first
            and (whole := plan or self.stored)
            and ((whole.noisy and not whole.path) or whole.processors > 1)
        ):
            raise ValueError("a parallel plan, or a run with several segments, cannot start midway")
        if self._restart is not None and self._restart.rounds == self.steps - first:
            plan = self._restart
        elif first and self.stored:
            if not self.stored.restarts:
                message = "the plan starts from pure noise, so this partial run uses 'auto'"
                warnings.warn(f"{message}; calibrate with img2img=True", stacklevel=2)
            plan = make_plan(self.schedule, sigmas=levels[first:])
        elif isinstance(plan, SegmentedPlan):
            plan = plan.on(self.schedule).from_round(first) if first or coarse else plan
        elif plan is None or first or eta or (coarse and not self.stored):
            # Some pipelines end with a call at no noise at all, which changes nothing.
            plan = self._method_plan(levels[first : first + 1 + max(1, int((levels[first:-1] > 0).sum()))])
        if coarse:
            self._move_to(np.concatenate([levels[:first], plan.levels(), levels[first + plan.rounds + 1 :]]))
        return plan

    def _on_the_host(self, timestep: Timestep) -> float | None:
        """A timestep on a device is known by its place among ours. Any other would cost a wait."""
        if not isinstance(timestep, Tensor):
            return timestep
        if timestep.is_cpu:
            return float(timestep.flatten()[0])
        if timestep._base is not self.timesteps:
            return None
        return float(self._grid.times[int(timestep.storage_offset())])

    def index_of(self, timestep: Timestep) -> int:
        """Of a run's first step."""
        if timestep is None:
            return self.first
        time = self._on_the_host(timestep)
        time = float(torch.as_tensor(timestep).flatten()[0]) if time is None else time
        distance = (self._grid.times - time).abs()
        if distance.min() > 0.004 * self.config.num_train_timesteps:  # bf16 moves a timestep this far
            raise ValueError(f"timestep {time:g} is not one of those that set_timesteps chose")
        return int(distance.argmin())

    def time_at(self, index: int) -> float:
        return float(self._grid.times[index])

    def differs(self, index: int, timestep: Timestep) -> float | None:
        """`timestep`, if the host can tell that it is not the one at `index`, however that was rounded."""
        time, expected = self._on_the_host(timestep), self.time_at(index)
        if (
            time is None
            or math.isclose(time, expected, rel_tol=2**-7, abs_tol=1e-6)
            or time == math.floor(expected)
        ):
            return None
        return time
