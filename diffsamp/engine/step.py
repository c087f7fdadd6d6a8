"""One round of any plan, as a pure function. `diffsamp_kernels.advance_triton` is its fast path."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffsamp.support.devices import without_autocast
from diffsamp_kernels.layout import CARRY, FROM_INPUT, FROM_OUTPUT, NOISE, WEIGHTS

NEW_SUMS, GROWING_SUMS = (torch.addcmul, torch.baddbmm), (Tensor.addcmul_, Tensor.baddbmm_)
_is_transformed = torch._C._are_functorch_transforms_active


class Row(NamedTuple):
    """A round's numbers in the model's own units, shaped to broadcast against the state.

    In a plan that `mixes` several nodes, states are (group, node, ·), and each of the weights is a
    batch of matrices, (group, node, node).
    """

    from_input: Tensor
    from_output: Tensor
    carry: Tensor
    noise: Tensor
    weights: Sequence[Tensor]  # newest output first
    mixes: bool = False

    @staticmethod
    def of(columns: Sequence[Tensor]) -> "Row":
        """From the columns of a sequential plan's table."""
        return Row(
            columns[FROM_INPUT], columns[FROM_OUTPUT], columns[CARRY], columns[NOISE], columns[WEIGHTS:]
        )


class State(NamedTuple):
    x: Tensor  # the model's inputs
    history: tuple[Tensor, ...] = ()  # the stored outputs that later rounds weigh, newest first


def step(
    row: Row, state: State, outputs: Tensor | Callable[[Tensor], Tensor], noise: Tensor | None = None
) -> State:
    """The state after a round in which the model answered `state.x` with `outputs`.

    `outputs` may be a function of `state.x`. It is called once that is no longer needed, and so may edit it.
    """
    from_input, from_output, carry, spread, weights, mixes = row
    x, history = state
    stored, total = from_input * x, carry * (x[:, :1] if mixes else x)
    outputs = outputs(x) if callable(outputs) else outputs
    # Sums grow in place, on new tensors, to stay in cache. `vmap` has no rule for that.
    add, mix = NEW_SUMS if _is_transformed() else GROWING_SUMS
    history = (add(stored, from_output, outputs), *history)
    if mixes:
        with without_autocast(x.device):
            for age, stored in enumerate(history):
                total = mix(total, weights[age], stored)
    else:
        for age, stored in enumerate(history):
            total = add(total, weights[age], stored)
    if noise is not None:
        total = add(total, spread, noise)
    return State(total, history[: len(weights) - 1])
