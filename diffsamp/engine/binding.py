"""A plan's rounds in one model's own units: the table that `step` and the kernels read."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.plans import Basis, Plan, Rounds
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import conversions
from diffsamp.support.devices import upload
from diffsamp.support.memo import Memo
from diffsamp_kernels.layout import SIGMA, WEIGHTS

# Long runs are tabulated a block at a time, so that memory does not grow with the step count.
BLOCK_ROUNDS = 128
CPU_BLOCK_ROWS, DEVICE_BLOCK_ROWS = 2**16, 2**20  # a CPU wants them in cache, a GPU wants few launches


def tabulate(rounds: Rounds, index: Tensor, basis: Basis, schedule: NoiseSchedule, prediction: str) -> Tensor:
    """The rounds numbered `index` as a table, (round, node, 1 or sample or band, column)."""
    sigma, next_sigma, carry, weights, noise = rounds
    alpha, next_alpha = schedule.alpha(sigma), schedule.alpha(next_sigma)
    to_data, to_noise = conversions(prediction, sigma, alpha)
    stored = (basis[0] * a + basis[1] * b for a, b in zip(to_data, to_noise, strict=True))
    columns = (
        schedule.seen_time(sigma),
        sigma,
        index[:, None, None],
        *stored,
        carry * next_alpha / alpha[..., :1],
        noise * next_alpha,
    )
    # Filled column by column, and on a CPU read that way too.
    table = sigma.new_empty(WEIGHTS + weights.shape[3] * weights.shape[4], *sigma.shape).movedim(0, -1)
    for place, column in enumerate(columns):
        table[..., place] = column
    table[..., WEIGHTS:] = weights.flatten(3) * next_alpha[..., None]
    return table.transpose(1, 2)


class Block(NamedTuple):
    table: Tensor
    start_scale: (
        Tensor  # (node, 1 or sample), for a run that starts from unit noise at the block's first round
    )


class Binding:
    """A plan with a model's conventions. A shared plan of up to `block_rounds` is tabulated only once."""

    def __init__(
        self, plan: Plan, schedule: NoiseSchedule, prediction: str, block_rounds: int = BLOCK_ROUNDS
    ):
        self.plan, self.schedule, self.prediction, self.block_rounds = (
            plan,
            schedule,
            prediction,
            block_rounds,
        )
        self.kept = Memo()
        short = plan.rounds <= block_rounds and not plan.per_sample
        self.whole = self._exact(0, plan.rounds, None, torch.float64) if short else None

    def _exact(self, first: int, count: int, keys: Tensor | None, dtype: torch.dtype) -> Block:
        plan, index = self.plan, np.arange(first, first + count)
        rounds = plan.at(index[:, None], keys, dtype)
        table = tabulate(
            rounds, upload(index, rounds.sigma.device), plan.basis, self.schedule, self.prediction
        )
        return Block(table, plan.start_scale(self.schedule, self.by_schedule(table[0, ..., SIGMA])))

    def by_schedule(self, values: Tensor) -> Tensor:
        """Values that are the same in all bands, (·, 1 or sample or band), as (·, 1 or sample)."""
        return values if self.plan.bands is None else values[:, :1]

    def block(self, first: int, keys: Tensor | None, device: torch.device, dtype: torch.dtype) -> Block:
        """The next rounds from `first` on, as many as it pays to make at once."""
        if self.whole is not None:
            whole = self.whole
            return self.kept.get((device, dtype), lambda: _placed(whole, device, dtype))
        count = self.block_rounds
        if self.plan.per_sample and keys is not None:
            count = max(1, min(count, (CPU_BLOCK_ROWS if keys.is_cpu else DEVICE_BLOCK_ROWS) // len(keys)))
        with torch.inference_mode(False):  # a later round of the run may be differentiated
            return _placed(
                self._exact(first, min(count, self.plan.rounds - first), keys, dtype), device, dtype
            )

    def path(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The table of the plan's `path`."""
        assert self.plan.path is not None
        path = self.plan.path
        return self.kept.get(
            ("path", device), lambda: (upload(path.table[0], device), upload(path.table[1], device))
        )

    def all_rounds(self, keys: Tensor | None, device: torch.device, dtype: torch.dtype) -> Block:
        whole = self.whole or self._exact(0, self.plan.rounds, keys, dtype)
        return _placed(whole, device, dtype)


def _placed(block: Block, device: torch.device, dtype: torch.dtype) -> Block:
    table = block.table if device.type == "cpu" else block.table.contiguous()
    return Block(upload(table, device, dtype), upload(block.start_scale, device, dtype))


def bind(plan: Plan, schedule: NoiseSchedule, prediction: str) -> Binding:
    return plan.kept.get((schedule, prediction), lambda: Binding(plan, schedule, prediction))


def state_dtype(x: Tensor) -> torch.dtype:
    """Half precision is widened; float64 is kept."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32
