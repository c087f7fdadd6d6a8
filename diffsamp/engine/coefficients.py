"""A plan's rounds in one model's own units: the numbers that the round kernel reads."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.bands import Transform, transform
from diffsamp.plans import Plan
from diffsamp.predictions import conversions
from diffsamp.schedules import NoiseSchedule
from diffsamp_kernels.advance import TIME, WEIGHTS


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

    def by_slot(self, first: int, count: int, keys: Tensor | None) -> Block:
        """Consecutive rounds, with their weights in the order of the kernel's ring of history."""
        if count == self.plan.rounds and not self.plan.per_sample:
            return _whole_plan(self)
        return self._block(np.arange(first, first + count)[:, None], keys, ring=True)

    def _block(self, index: np.ndarray, keys: Tensor | None, ring: bool) -> Block:
        plan, schedule = self.plan, self.schedule
        sigma, next_sigma, carry, weights, noise = plan.at(index, keys, self.dtype)
        bands = 1 if plan.bands is None else plan.bands.count
        rounds = torch.from_numpy(index.repeat(bands, 1)).to(sigma.device, non_blocking=True)[..., None]
        if ring:
            ages = (rounds - torch.arange(plan.depth, device=sigma.device)) % plan.depth
            weights = weights.gather(3, ages[:, :, None, :, None].expand_as(weights))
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
        rows = sigma.new_empty(*sigma.shape, WEIGHTS + plan.depth * plan.processors)
        for place, column in enumerate(columns):
            rows[..., place] = column
        rows[..., WEIGHTS:] = weights.flatten(3) * next_alpha[..., None]
        sigma = sigma[:, ::bands]
        parts = rows, rows[:, ::bands, :, TIME], sigma, plan.start_scale(schedule, sigma[:1])
        # Narrowed first: some devices have no float64.
        return Block(
            *(p.transpose(1, 2).to(self.dtype).contiguous().to(self.device, non_blocking=True) for p in parts)
        )


@lru_cache(maxsize=32)
def _whole_plan(binding: Binding) -> Block:
    with torch.inference_mode(False):
        return binding._block(np.arange(binding.plan.rounds)[:, None], None, ring=True)


def state_dtype(x: Tensor) -> torch.dtype:
    """Half precision is widened; float64 is kept."""
    return torch.promote_types(x.dtype, torch.float32)
