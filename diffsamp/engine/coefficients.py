"""A plan's rounds in one model's own units: the numbers that the round kernel reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.bands import Transform, transform
from diffsamp.plans import Plan
from diffsamp.predictions import conversions
from diffsamp.schedules import NoiseSchedule
from diffsamp_kernels.advance import TIME, WEIGHTS

MOST_TABULATED = 2**17  # rounds × schedules


class Block(NamedTuple):
    """Coefficients of some rounds, with leading dimensions (round, node, sample or 1)."""

    rows: Tensor  # the columns of `diffsamp_kernels.advance`; with bands, each sample has one row a band
    time: Tensor
    sigma: Tensor
    start_scale: Tensor


@dataclass(frozen=True)
class Binding:
    """A plan, a model's conventions, and where the state lives."""

    plan: Plan
    schedule: NoiseSchedule
    prediction: str
    device: torch.device
    dtype: torch.dtype

    @cached_property
    def bands(self) -> Transform | None:
        return None if self.plan.bands is None else transform(self.plan.bands, self.device, self.dtype)

    def by_age(self, index: np.ndarray, keys: Tensor | None) -> Block:
        """Rounds `index`, (round, sample or 1), with their weights newest first."""
        return self._block(index, keys, ring=False)

    def age_lookup(self, keys: Tensor | None) -> Callable[[np.ndarray], Block]:
        """`by_age` for a run that asks every round. It reads a table of all rounds, where that is small."""
        plan = self.plan
        schedules = len(keys) if plan.per_sample and keys is not None else 1
        if plan.rounds * schedules > MOST_TABULATED:
            return partial(self.by_age, keys=keys)
        everything = np.arange(plan.rounds)[:, None]
        table = self.by_age(everything, keys) if plan.per_sample else _whole_plan(self, ring=False)
        # One entry for each round and schedule, with any bands inside it.
        entries = [part.reshape(plan.rounds * schedules, -1, *part.shape[3:]) for part in table[:3]]

        def lookup(index: np.ndarray) -> Block:
            places = torch.from_numpy(index * schedules + np.arange(schedules))
            places = places.to(self.device, non_blocking=True).flatten()
            found = (
                part.index_select(0, places).view(len(index), 1, -1, *part.shape[2:]) for part in entries
            )
            return Block(next(found), next(found), next(found), table.start_scale)

        return lookup

    def by_slot(self, first: int, count: int, keys: Tensor | None) -> Block:
        """Consecutive rounds, with their weights in the order of the kernel's ring of history."""
        if count == self.plan.rounds and not self.plan.per_sample:
            return _whole_plan(self, ring=True)
        return self._block(np.arange(first, first + count)[:, None], keys, ring=True)

    def _block(self, index: np.ndarray, keys: Tensor | None, ring: bool) -> Block:
        plan, schedule = self.plan, self.schedule
        sigma, next_sigma, carry, weights, noise = plan.at(index, keys, self.dtype)
        bands = 1 if plan.bands is None else plan.bands.count
        rounds = torch.from_numpy(index.repeat(bands, 1)).to(sigma.device, non_blocking=True)[..., None]
        if ring:
            ages = (rounds - torch.arange(plan.depth, device=sigma.device)) % plan.depth
            by_age = weights.movedim(3, 0)
            weights = by_age.gather(0, ages.movedim(2, 0)[..., None, None].expand_as(by_age)).movedim(0, 3)
        alpha, next_alpha = schedule.alpha(sigma), schedule.alpha(next_sigma)
        to_data, to_noise = conversions(self.prediction, sigma, alpha)
        stored = (plan.basis[0] * a + plan.basis[1] * b for a, b in zip(to_data, to_noise, strict=True))
        columns = (
            schedule.seen_time(sigma),
            *stored,
            carry * next_alpha / alpha[..., :1],
            noise * next_alpha,
            rounds,
        )
        # Filled column by column, and on a CPU read that way too.
        rows = sigma.new_empty(WEIGHTS + plan.depth * plan.processors, *sigma.shape).movedim(0, -1)
        for place, column in enumerate(columns):
            rows[..., place] = column
        rows[..., WEIGHTS:] = weights.flatten(3) * next_alpha[..., None]
        sigma = sigma[:, ::bands]
        parts = rows, rows[:, ::bands, :, TIME], sigma, plan.start_scale(schedule, sigma[:1])
        return Block(*(self._placed(part.transpose(1, 2)) for part in parts))

    def _placed(self, part: Tensor) -> Tensor:
        part = part.to(self.dtype)  # first, since some devices have no float64
        return part if self.device.type == "cpu" else part.contiguous().to(self.device, non_blocking=True)


@lru_cache(maxsize=32)
def _whole_plan(binding: Binding, ring: bool) -> Block:
    with torch.inference_mode(False):
        return binding._block(np.arange(binding.plan.rounds)[:, None], None, ring)


def state_dtype(x: Tensor) -> torch.dtype:
    """Half precision is widened; float64 is kept."""
    return torch.promote_types(x.dtype, torch.float32)
