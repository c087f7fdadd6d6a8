"""Runs a plan as written: one model call and one `step` a round, with no wait for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding
from diffsamp.engine.frame import Frame
from diffsamp.engine.noise import PathNoise
from diffsamp.engine.run import Run
from diffsamp.engine.step import Row, State, step
from diffsamp.models.base import Call, per_row
from diffsamp_kernels.layout import SIGMA, TIME
from diffsamp_kernels.random import normal, split


class Sliced(NamedTuple):
    rows: list[Row]
    times: Tensor  # (round, 1)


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
            return x if scaled else x * (scale if scale.shape[1] == 1 < x.ndim else per_row(scale, x))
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
        rows = self._first_inputs(start, scaled)
        self.state, self._scaled = State(self._frame.enter(rows)), scaled
        self._first_rows = None if self.bands is None else rows  # spares a transform back
        # With small samples, slicing the table would cost more than the arithmetic.
        self._sliced: Sliced | None = None
        self._path: PathNoise | None = None
        if binding.whole is not None and self._frame.plain:
            self._sliced = binding.kept.get((self.device, self.dtype, start.ndim), self._slice)

    def _slice(self) -> Sliced:
        table = self._block.table
        return Sliced(
            [self._frame.row(numbers) for numbers in table.unbind()], table[:, 0, :, TIME].contiguous()
        )

    @property
    def x(self) -> Tensor:
        if self._first_rows is not None:
            return self._first_rows.to(self.input_dtype, copy=True)
        return self._frame.leave(self.state.x, self.input_dtype)

    @property
    def samples(self) -> Tensor:
        return self._frame.first_node(self.state.x)

    def trail(self) -> list[Tensor]:
        return self._frame.trail(self.state)

    def exact_inputs(self) -> Tensor:
        """`x`, in the state's precision."""
        return self._frame.leave(self.state.x, self.dtype)

    def shift(self, change: Tensor) -> None:
        self.state = State(self.state.x + self._frame.enter(change), self.state.history)

    def replace_inputs(self, x: Tensor) -> None:
        """Build on inputs that were edited since the last round, as inpainting does."""
        self.state, self._first_rows = State(self._frame.enter(x), self.state.history), None

    def fresh_noise(self) -> Tensor:
        """This round's, from the keys."""
        keys, size = self.keys, math.prod(self.shape[1:])
        assert keys is not None
        if self.plan.path is None:
            return normal(split(keys, self.rounds), size).reshape(self.shape)
        self._path = self._path or PathNoise(self.binding, keys, size)
        return self._path.of_round(self.rounds).reshape(self.shape)

    def launch(self, output: Tensor, noise: Tensor | None = None) -> None:
        if noise is None and self.keys is not None and self.rounds in self.plan.noisy:
            noise = self.fresh_noise()
        row = self._frame.row(self.numbers) if self._sliced is None else self._sliced.rows[self.rounds]
        self.state, self._first_rows = step(row, self.state, self._frame.enter(output), noise), None

    def advance(self, output: Tensor, noise: Tensor | None = None) -> None:
        """`noise` takes the place of the unit noise that the keys would give."""
        self.launch(output, noise)
        self.count_round()

    def finish(self, call: Call) -> Tensor:
        if self._sliced is None or self.keys is not None or self._scaled or self.input_dtype != self.dtype:
            return super().finish(call)
        # The same, with as few operations as can be: a small network is quickly outweighed by them.
        (rows, times), state = self._sliced, self.state
        for row, time in zip(rows, times.expand(-1, self.shape[0]).clone().unbind(), strict=True):
            state = step(row, state, lambda x, time=time: call(x, time))  # type: ignore[misc]
        self.state, self.rounds, self.evaluations = state, len(rows), len(rows)
        return state.x
