"""Random nodes in the cells of a grid, walked in overlapping segments: what `paper` and `midpoint` share."""

import copy
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.plans import Plan, Rounds
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.devices import upload
from diffsamp.support.memo import Memo
from diffsamp.support.seeds import SCHEDULE_STREAM
from diffsamp_kernels.random import split, uniform


def draw_levels(high: Tensor, low: Tensor, keys: Tensor, cells: Tensor) -> Tensor:
    """σ whose ᾱ = 1/(1+σ²) is uniform between the cell's edges. No step of it cancels."""
    offset = uniform(split(keys, SCHEDULE_STREAM), cells).to(high.dtype)
    at_high, at_low = (1 - offset) / (1 + high**2), offset / (1 + low**2)
    return ((at_high * high**2 + at_low * low**2) / (at_high + at_low)).sqrt()


class Lookup:
    """Brings entries of a plan's host tables to where one batch's weights are computed."""

    def __init__(self, plan: "SegmentedPlan", index: np.ndarray, keys: Tensor, dtype: torch.dtype):
        self.plan, self.keys, self.dtype = plan, keys, dtype
        self._nodes: Tensor | None = None
        if index.shape[1] == 1:  # neighbouring rounds share nodes, which are then drawn only once
            near = plan.cell[index] + np.arange(1 - plan.depth, 2)
            self._cells = np.union1d(near, plan.next_cell[index])
            self._nodes = self.node(self._cells[:, None])

    def __call__(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        return upload(tensor, self.keys.device, self.dtype if tensor.is_floating_point() else None)

    def edge(self, cells: np.ndarray) -> Tensor:
        """The upper edge of each cell."""
        return self(self.plan.edges[cells])

    def node(self, cells: np.ndarray) -> Tensor:
        """Each sample's node in each cell, as the model will see it."""
        if self._nodes is not None:
            places = self(np.searchsorted(self._cells, cells.ravel()))
            return self._nodes.index_select(0, places).view(*cells.shape[:-1], -1)
        cells = cells.clip(0, len(self.plan.edges) - 2)
        return self.plan.schedule.snap(
            draw_levels(self(self.plan.highest[cells]), self.edge(cells + 1), self.keys, self(cells))
        )


class SegmentedPlan(Plan):
    """A segment goes down one cell a call; noise then takes it half of the way back up."""

    def __init__(
        self,
        schedule: NoiseSchedule,
        edges: np.ndarray,
        lengths: np.ndarray,
        run_key: Tensor | None,
        fixed: int = 0,
    ):
        self.schedule, self.edges, self.run_key = schedule, edges, run_key
        self.per_sample = run_key is None
        # The highest that each cell's node may lie. In the last `fixed` cells it lies at the lower edge.
        self.highest = np.where(np.arange(len(edges) - 1) < len(edges) - 1 - fixed, edges[:-1], edges[1:])
        self.rounds = int(lengths.sum())
        ends = np.cumsum(lengths)
        starts = first_cells(lengths)
        self.position = np.arange(self.rounds) - np.repeat(ends - lengths, lengths)  # within the segment
        self.cell = np.repeat(starts[:-1], lengths) + self.position
        self.next_cell = np.append(self.cell[1:], starts[-1])
        for table in (self.edges, self.highest, self.position, self.cell, self.next_cell):
            table.flags.writeable = False

    def on(self, schedule: NoiseSchedule) -> Self:
        """The same draws, for a model that rounds its time otherwise."""
        plan = copy.copy(self)
        vars(plan).update(schedule=schedule, kept=Memo())
        return plan

    def from_round(self, first: int) -> Self:
        """The rest of a single segment, on the same nodes and with no outputs behind it."""
        rest, rounds = copy.copy(self), self.rounds - first
        cells = {"cell": self.cell[first:], "next_cell": self.next_cell[first:]}
        vars(rest).update(cells, rounds=rounds, position=self.position[:rounds], kept=Memo())
        return rest

    @abstractmethod
    def _rounds(self, index: np.ndarray, lookup: Lookup) -> Rounds:
        """The rounds `index`, without the dimensions for nodes."""

    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        if self.run_key is not None:
            keys, dtype = self.run_key, torch.float64
        if keys is None:
            raise ValueError("this plan draws a schedule for each sample, so it needs their keys")
        sigma, next_sigma, carry, weights, noise = self._rounds(index, Lookup(self, index, keys, dtype))
        columns = (part[..., None] for part in (sigma, next_sigma, carry, weights[:, :, None], noise))
        return Rounds(*columns)


def first_cells(lengths: np.ndarray) -> np.ndarray:
    """The cell in which each segment starts, and in which one more would."""
    return np.append(0, np.cumsum((lengths + 1) // 2))


def injected_noise(reached: Tensor, next_sigma: Tensor) -> Tensor:
    return ((next_sigma - reached) * (next_sigma + reached)).clamp(min=0).sqrt()
