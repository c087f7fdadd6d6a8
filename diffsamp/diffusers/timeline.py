"""The timesteps of one pipeline call, and the plan for the part of them that it runs.

A pipeline reads its timesteps first, and only later reveals where it starts and in which dtype. So they
are settled late, and written in place, into the tensor of which the pipeline holds slices.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.diffusers.calls import current_call
from diffsamp.diffusers.stock import stock_levels
from diffsamp.methods import make_plan
from diffsamp.methods.grids import restarted
from diffsamp.methods.randomized import SegmentedPlan
from diffsamp.plans import Plan
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.devices import upload
from diffsamp.support.errors import check_integer


class Timeline:
    """`steps` calls, at the levels `given`, or else at those of the `stored` plan or the config's method."""

    begin_index: int | None = None  # if the pipeline tells
    first: int | None = None  # where the run starts, once that is settled
    _moved: tuple[float, float] | None = None  # the timestep there, before and after `add_noise`

    def __init__(
        self,
        config: Any,
        schedule_for: Callable[[torch.dtype | None], NoiseSchedule],
        steps: int,
        given: np.ndarray | None,
        stored: Plan | None,
        mu: float | None,
        device: torch.device | str | None,
    ):
        self.config, self.steps, self.given, self.stored, self.mu = config, steps, given, stored, mu
        self._schedule_for, self.schedule = schedule_for, schedule_for(None)
        dtype = torch.int64 if config.integer_timesteps else torch.float32
        self.timesteps = torch.empty(steps, dtype=dtype, device=device)
        self.sigmas = torch.empty(steps + 1, dtype=torch.float32, device="cpu")
        self._publish((stored or self._method_plan(given)).levels() if steps else np.zeros(1))

    def _method_plan(self, levels: np.ndarray | None) -> Plan:
        config = self.config
        options = {} if config.segments is None else {"segments": config.segments}
        steps, method = self.steps if levels is None else None, config.method or "auto"
        return make_plan(self.schedule, method, steps, sigmas=levels, schedule_seed=config.seed, **options)

    def _publish(self, levels: np.ndarray) -> None:
        self.levels, sigmas = levels, torch.from_numpy(levels)
        self._times = self.schedule.seen_time(sigmas[:-1]).to(self.timesteps.dtype)
        self.timesteps.copy_(upload(self._times, self.timesteps.device))
        self.sigmas.copy_(sigmas / (1 + sigmas) if self.schedule.kind == "flow" else sigmas)

    def plan_from(self, timestep: Tensor | float | None, dtype: torch.dtype) -> Plan:
        """The plan of a run whose first step is at `timestep`."""
        first = check_integer("begin_index", self._index_of(timestep), 0, self.steps - 1)
        if first != self.first:
            self._settle(first, dtype, noised=False)
        return self._plan

    def _index_of(self, timestep: Tensor | float | None) -> int:
        if self.begin_index is not None:
            return self.begin_index
        if timestep is None or (isinstance(timestep, Tensor) and timestep.is_meta):
            return self.first or 0
        distance = (self._times - float(torch.as_tensor(timestep).flatten()[0])).abs()
        if distance.min() > 0.004 * self.config.num_train_timesteps:  # bf16 moves a timestep this far
            raise ValueError(f"timestep {timestep} is not one of those that set_timesteps chose")
        if self.first is not None and distance[self.first] == distance.min():
            return self.first
        return int(distance.argmin())

    def noising_times(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        """Noise added at one of the timesteps, before any step, makes that the start of the run."""
        matches = (self._times[:, None] == times).all(1).nonzero().flatten().tolist()
        if self.first is None and matches and self.begin_index in (None, *matches):
            first = self.begin_index or matches[0]
            self._settle(first, dtype, noised=True)
            self._moved = float(times[0]), float(self._times[first])
        return times if self._moved is None else torch.where(times == self._moved[0], self._moved[1], times)

    def _settle(self, first: int, dtype: torch.dtype, noised: bool) -> None:
        """Latents that are about to be `noised` can start at any level. Others are at theirs already."""
        self.schedule = self._schedule_for(dtype)
        plan = self.stored or self._method_plan(self.given)
        if first and (plan.noisy or plan.processors > 1):
            raise ValueError("a parallel plan, or a run with several segments, cannot start midway")
        if first and self.stored:
            warnings.warn("the plan starts from pure noise, so this partial run uses 'auto'", stacklevel=2)
        levels = self.levels if self._moved else plan.levels()
        stop = self._hand_over(levels) if noised else None
        # A new start redraws random nodes, and a refiner would not know of them.
        fixed = plan.noisy or (self.stored and not first) or (stop and isinstance(plan, SegmentedPlan))
        if noised and not fixed:
            levels = self._from_stock_level(levels, first, stop) if self.given is None else self.given
            plan = self._method_plan(levels[first:])
        elif isinstance(plan, SegmentedPlan) and not self._moved:
            plan = plan.from_round(first)
        elif first or self._moved:
            plan = self._method_plan(levels[first:])
        self.first, self._plan = first, plan
        self._publish(np.append(levels[:first], plan.levels()))

    def _hand_over(self, levels: np.ndarray) -> int | None:
        """The index at which a refiner will take over, if one will."""
        end = current_call().get("denoising_end")
        if not isinstance(end, float) or not 0 < end < 1:
            return None
        cutoff = round(self.config.num_train_timesteps - end * self.config.num_train_timesteps)
        return int((self.schedule.seen_time(torch.from_numpy(levels[:-1])).float() >= cutoff).sum())

    def _from_stock_level(self, levels: np.ndarray, first: int, stop: int | None) -> np.ndarray:
        """Strength is an index into the stock grid. Nodes from `stop` on are a refiner's, and stay."""
        known = stock_levels(self.config, self.schedule, self.steps, self.mu)
        if stop is not None and (stop - first < 2 or known[first] <= levels[stop - 1]):
            return levels
        end = self.steps if stop is None else stop
        nodes = restarted(levels[:end], known[first], end - first, self.schedule)
        return np.concatenate([known[:first], nodes, levels[end:]])
