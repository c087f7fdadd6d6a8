"""One round of any plan, as a pure function. `diffsamp_kernels.advance_triton` is its fast path."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffsamp.support.devices import without_autocast
from diffsamp.support.memo import is_tracing
from diffsamp_kernels.layout import CARRY, FROM_INPUT, FROM_OUTPUT, NOISE, WEIGHTS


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


def step(row: Row, state: State, outputs: Tensor, noise: Tensor | None = None) -> State:
    """The state after a round in which the model answered `state.x` with `outputs`."""
    # Sums grow in place, on new tensors, to stay in cache. `vmap` has no rule for that.
    traced = is_tracing()
    add = torch.addcmul if traced else Tensor.addcmul_
    history = (add(row.from_input * state.x, row.from_output, outputs), *state.history)
    if row.mixes:
        x, mix = row.carry * state.x[:, :1], torch.baddbmm if traced else Tensor.baddbmm_
        with without_autocast(x.device):
            for weights, stored in zip(row.weights, history, strict=False):
                x = mix(x, weights, stored)
    else:
        x = row.carry * state.x
        for weight, stored in zip(row.weights, history, strict=False):
            x = add(x, weight, stored)
    if noise is not None:
        x = add(x, row.noise, noise)
    return State(x, history[: len(row.weights) - 1])
