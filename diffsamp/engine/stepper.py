"""Runs a plan as written: one model call and one fused weighted sum a round, with no host synchronisation."""

import math

import torch
from torch import Tensor

from diffsamp.engine.rounds import advance_round
from diffsamp.engine.run import Run
from diffsamp.plans import Plan
from diffsamp.schedules import NoiseSchedule

# Coefficients are made a block at a time, so that memory does not grow with the step count.
BLOCK_ROUNDS = 128
CPU_BLOCK_ROWS, DEVICE_BLOCK_ROWS = 2**16, 2**20  # a CPU wants them in cache, a GPU wants few launches


class Stepper(Run):
    """See `Run`. `x` has the dtype `input_dtype`, if given; the state keeps float32 or wider."""

    def __init__(
        self,
        plan: Plan,
        schedule: NoiseSchedule,
        prediction: str,
        start: Tensor,
        keys: Tensor | None = None,
        *,
        scaled: bool = False,
        input_dtype: torch.dtype | None = None,
    ):
        super().__init__(plan, schedule, prediction, start, keys)
        dtype = self.binding.dtype
        self.input_dtype = input_dtype or dtype
        self._flat = plan.processors, len(start), math.prod(start.shape[1:])
        rows = CPU_BLOCK_ROWS if start.is_cpu else DEVICE_BLOCK_ROWS
        self._block_size = max(1, min(BLOCK_ROUNDS, rows // len(start))) if plan.per_sample else BLOCK_ROUNDS
        self._load_block()
        flat = start.reshape(1, *self._flat[1:]).to(dtype)
        self.state = flat.expand(self._flat) if scaled else flat * self._block.start_scale[0, ..., None]
        self.history = torch.empty(plan.depth, *self._flat, dtype=dtype, device=start.device)
        self._input = self.state.to(self.input_dtype)

    def _load_block(self) -> None:
        count = min(self._block_size, self.plan.rounds - self.rounds)
        self._block = self.binding.by_slot(self.rounds, count, self.keys)

    @property
    def row(self) -> Tensor:
        """This round's coefficients."""
        return self._block.rows[self.rounds % self._block_size]

    @property
    def x(self) -> Tensor:
        return self._input.reshape(self.plan.processors, *self.shape)

    @property
    def time(self) -> Tensor:
        return self._block.time[self.rounds % self._block_size].expand(self._flat[:2])

    @property
    def sigma(self) -> Tensor:
        return self._block.sigma[self.rounds % self._block_size]

    def advance(self, output: Tensor, x: Tensor | None = None) -> None:
        """Pass `x` to build on inputs that were edited since the last round, as inpainting does."""
        if self.done:
            raise RuntimeError(f"the plan's {self.plan.rounds} rounds are over")
        state = self.state if x is None else x.reshape(self._flat)
        output = output.reshape(self._flat)
        keys = self.keys if self.rounds in self.plan.noisy else None
        self.state, self._input = advance_round(
            state, output, self.history, self.row, keys, self.rounds, self.binding.bands, self.input_dtype
        )
        self.next_round()

    def next_round(self) -> None:
        """Count a round whose arithmetic is done."""
        self.rounds += 1
        if self.rounds % self._block_size == 0 and not self.done:
            self._load_block()

    @property
    def position(self) -> int:
        return self.rounds

    @property
    def evaluations(self) -> int:
        return self.rounds * self.plan.processors

    @property
    def samples(self) -> Tensor:
        return self.state[0].reshape(self.shape)
