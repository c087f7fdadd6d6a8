"""The fast path of `Stepper`: each round is one Triton kernel, in place."""

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding
from diffsamp.engine.run import Adopt
from diffsamp.engine.stepper import TableRun
from diffsamp.plans.path import mixed_noise
from diffsamp_kernels.layout import NOISE


class FusedStepper(TableRun):
    """See `Run`. No gradient flows through it."""

    fused = True

    def __init__(
        self,
        binding: Binding,
        start: Tensor,
        keys: Tensor | None,
        scaled: bool,
        input_dtype: torch.dtype | None,
    ):
        super().__init__(binding, start, keys, input_dtype)
        x = self._first_inputs(start, scaled).reshape(self.nodes, len(start), -1)
        self._input = x.to(self.input_dtype, memory_format=torch.contiguous_format, copy=True)
        self._state = (
            x.clone(memory_format=torch.contiguous_format) if self.bands is None else self.bands.forward(x)
        )
        self._ring = x.new_empty(self.plan.depth, *x.shape)
        self._fixed_numbers: Tensor | None = None
        self._fixed_terms: list[Tensor] = []

    def _terms(self) -> list[Tensor]:
        """Of this round's noise."""
        return [part[self.rounds] for part in self.binding.path(self.device)] if self.plan.path else []

    @property
    def numbers(self) -> Tensor:
        return super().numbers if self._fixed_numbers is None else self._fixed_numbers

    @property
    def x(self) -> Tensor:
        return self._input.view(-1, *self.shape[1:])

    @property
    def samples(self) -> Tensor:
        state = self._state[0]
        return (state.clone() if self.bands is None else self.bands.inverse(state)).view(self.shape)

    def trail(self) -> list[Tensor]:
        depth = self.plan.depth
        kept = range(max(0, self.rounds - depth + 1), self.rounds)
        return [node for index in kept for node in self._ring[index % depth]] + [self._state[0]]

    def launch(self, output: Tensor) -> None:
        from diffsamp_kernels.advance_triton import advance

        if self._fixed_numbers is None:  # the model may have kept its last input
            self._input = torch.empty_like(self._input)
        state, numbers, output = self._state, self.numbers.contiguous(), output.reshape(self._state.shape)
        if self.plan.path is not None and self.keys is not None:
            advance(state, output, self._ring, numbers)
            counters, weights = self._fixed_terms or self._terms()
            self.shift(numbers[0, 0, NOISE] * mixed_noise(self.keys, counters, weights, state.shape[2]))
        elif self.bands is None:
            advance(
                state, output, self._ring, numbers, self.keys if self.plan.noisy else None, copy=self._input
            )
        else:
            advance(state, self.bands.forward(output), self._ring, numbers, band=self.bands.band)
            self._input.copy_(self.bands.inverse(state))

    def exact_inputs(self) -> Tensor:
        """`x`, in the state's precision."""
        state = self._state if self.bands is None else self.bands.inverse(self._state)
        return state.view(-1, *self.shape[1:])

    def shift(self, change: Tensor) -> None:
        change = change.reshape(self._state.shape)
        self._state += change if self.bands is None else self.bands.forward(change)
        self._input.copy_(self.exact_inputs().view_as(self._input))

    def count_round(self) -> None:
        super().count_round()
        if self._fixed_numbers is not None and self.rounds < self.plan.rounds:
            self._fixed_numbers.copy_(super().numbers)
            for fixed, part in zip(self._fixed_terms, self._terms(), strict=True):
                fixed.copy_(part)

    def move_into(self, adopt: Adopt) -> None:
        super().move_into(adopt)
        self._fixed_terms = [adopt(f"terms {place}", part, True) for place, part in enumerate(self._terms())]
        self._input, self._state = adopt("input", self._input, True), adopt("state", self._state, True)
        self._ring, self._fixed_numbers = (
            adopt("ring", self._ring, self.rounds > 0),
            adopt("numbers", self.numbers, True),
        )
