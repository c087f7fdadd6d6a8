"""The coordinates in which `step` holds a run's state."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffsamp.engine.step import Row, State
from diffsamp.plans.bands import Transform
from diffsamp_kernels.layout import WEIGHTS


class Frame:
    """Turns a model's rows, (node·sample, ...), into states and back.

    | A state is       | one node          | several                       |
    |------------------|-------------------|-------------------------------|
    | without bands    | the rows          | (1, node, sample·element)     |
    | with bands       | (sample, element) | (element, node, sample)       |
    """

    def __init__(self, each: Sequence[int], nodes: int, bands: Transform | None, dtype: torch.dtype):
        self.each, self.nodes, self.bands, self.dtype = tuple(each), nodes, bands, dtype
        self.plain = nodes == 1 and bands is None

    def enter(self, rows: Tensor) -> Tensor:
        x = rows if rows.dtype == self.dtype else rows.to(self.dtype)
        if self.bands is None:
            return x if self.plain else x.reshape(1, self.nodes, -1)
        x = x.reshape(-1, math.prod(self.each))
        if self.nodes == 1:
            return self.bands.forward(x)
        return self.bands.forward_to_columns(x).view(x.shape[1], self.nodes, -1)

    def leave(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows, as a new tensor that others may edit."""
        if self.bands is None:
            rows = x if self.plain else x.reshape(-1, *self.each)
            return rows.clone() if dtype == self.dtype else rows.to(dtype)
        rows = self.bands.inverse(x) if self.nodes == 1 else self.bands.inverse_of_columns(x.flatten(1))
        return rows.view(-1, *self.each).to(dtype)

    def first_node(self, x: Tensor) -> Tensor:
        return x if self.plain else self.leave(x if self.nodes == 1 else x[:, :1], self.dtype)

    def trail(self, state: State) -> list[Tensor]:
        """See `Run.trail`."""
        parts = [self.by_node(part) for part in (*reversed(state.history), state.x)]
        return [node for part in parts[:-1] for node in part] + [parts[-1][0]]

    def by_node(self, x: Tensor) -> Tensor:
        """(node, sample, element), without leaving the bands' coordinates."""
        if self.bands is not None and self.nodes > 1:
            return x.permute(1, 2, 0)
        return x.reshape(self.nodes, -1, math.prod(self.each))

    def row(self, numbers: Tensor) -> Row:
        """From one round of a table, (node, 1 or sample or band, column)."""
        if self.nodes > 1:
            groups = numbers.transpose(0, 1)
            groups = groups if self.bands is None else groups.contiguous().index_select(0, self.bands.band)
            widths = [1] * WEIGHTS + [self.nodes] * ((numbers.shape[2] - WEIGHTS) // self.nodes)
            return Row(*Row.of(groups.split(widths, 2))[:-1], True)
        columns = numbers[0].T
        if self.bands is not None:
            return Row.of(columns.index_select(1, self.bands.band).unbind())
        return Row.of(columns.view(*columns.shape, *[1] * len(self.each)).unbind())
