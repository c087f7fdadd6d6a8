"""Runs a plan as written: one model call and one `step` a round, with no wait for the device."""

import math

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding
from diffsamp.engine.frame import Frame
from diffsamp.engine.run import Run
from diffsamp.engine.step import Row, State, step
from diffsamp.models.base import per_row
from diffsamp_kernels.layout import SIGMA, TIME
from diffsamp_kernels.random import normal, split


class TableRun(Run):
    """Reads a plan's table round by round."""

    def __init__(self, binding: Binding, start: Tensor, keys: Tensor | None, input_dtype: torch.dtype | None):
        super().__init__(binding, start, keys, input_dtype)
        self._first = 0  # of the block's rounds
        self._block = binding.block(0, self.keys, self.device, self.dtype)

    def _first_inputs(self, start: Tensor, scaled: bool) -> Tensor:
        x = start if start.dtype == self.dtype else start.to(self.dtype)
        scale = self._block.start_scale
        if self.nodes == 1:
            return x if scaled else x * per_row(scale, x)
        x = torch.cat([x] * self.nodes)
        return x if scaled else x * per_row(self.per_row(scale), x)

    @property
    def numbers(self) -> Tensor:
        """This round of the table."""
        return self._block.table[self.rounds - self._first]

    def _column(self, column: int) -> Tensor:
        return self.per_row(self.binding.by_schedule(self.numbers[..., column]))

    @property
    def time(self) -> Tensor:
        return self._column(TIME)

    @property
    def sigma(self) -> Tensor:
        return self._column(SIGMA)

    @property
    def position(self) -> int:
        return self.rounds

    def count_round(self) -> None:
        super().count_round()
        if self.rounds - self._first == self._block.table.shape[0] and self.rounds < self.plan.rounds:
            self._first = self.rounds
            self._block = self.binding.block(self.rounds, self.keys, self.device, self.dtype)


class Stepper(TableRun):
    """See `Run`. It changes no tensor, so gradients, transforms and tracing all pass through it."""

    def __init__(
        self,
        binding: Binding,
        start: Tensor,
        keys: Tensor | None = None,
        scaled: bool = False,
        input_dtype: torch.dtype | None = None,
    ):
        super().__init__(binding, start, keys, input_dtype)
        self._frame = Frame(start.shape[1:], self.nodes, self.bands, self.dtype)
        self.state = State(self._frame.enter(self._first_inputs(start, scaled)))
        # With small samples, slicing the table would cost more than the arithmetic.
        self._sliced: list[tuple[Tensor, Row]] | None = None
        if binding.whole is not None and self._frame.plain:
            self._sliced = binding.kept.get((self.device, self.dtype, start.ndim), self._slice)

    def _slice(self) -> list[tuple[Tensor, Row]]:
        return [(numbers[0, 0, TIME], self._frame.row(numbers)) for numbers in self._block.table.unbind()]

    @property
    def x(self) -> Tensor:
        return self._frame.leave(self.state.x, self.input_dtype)

    @property
    def time(self) -> Tensor:
        if self._sliced is None:
            return self._column(TIME)
        return self._sliced[self.rounds][0].expand(self.shape[0]).clone()

    @property
    def samples(self) -> Tensor:
        return self._frame.first_node(self.state.x)

    def replace_inputs(self, x: Tensor) -> None:
        """Build on inputs that were edited since the last round, as inpainting does."""
        self.state = State(self._frame.enter(x), self.state.history)

    def launch(self, output: Tensor, noise: Tensor | None = None) -> None:
        if noise is None and self.keys is not None and self.rounds in self.plan.noisy:
            noise = normal(split(self.keys, self.rounds), math.prod(self.shape[1:])).reshape(self.shape)
        row = self._frame.row(self.numbers) if self._sliced is None else self._sliced[self.rounds][1]
        self.state = step(row, self.state, self._frame.enter(output), noise)

    def advance(self, output: Tensor, noise: Tensor | None = None) -> None:
        """`noise` takes the place of the unit noise that the keys would give."""
        self.launch(output, noise)
        self.count_round()
