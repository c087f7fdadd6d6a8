"""The paper's random nodes, segments and noise, with exact integrating factors and a control variate.

With h = ε − k·D and t = σ/(1+kσ), the probability-flow ODE is d(x̃/(1+kσ)) = h·dt. A polynomial in
log(σ + floor) through the latest outputs is integrated exactly over a cell; the output at the cell's random
node adds only what that extrapolation missed.
"""

from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from diffsamp.methods.grids import plain_rounds, warped_levels
from diffsamp.methods.randomized import Lookup, SegmentedPlan, first_cells, injected_noise
from diffsamp.plans import Plan, Rounds
from diffsamp.schedules import NoiseSchedule, finite_top
from diffsamp.support.errors import check_integer

DAMPING = 0.25  # nodes much closer than this times a cell's squared width give no slope
PIVOT = 0.3  # k, over the data's scale
FLOOR = 0.08  # of the data's scale; well below it, outputs are smooth in σ rather than in log σ
FEWEST_QUADRATIC_CELLS = 24  # across wider cells, a line extrapolates better
GAUSS_NODES = (0.1127016653792583, 0.5, 0.8872983346207417)
GAUSS_WEIGHTS = (5 / 18, 8 / 18, 5 / 18)


class MidpointPlan(SegmentedPlan):
    def __init__(
        self, schedule: NoiseSchedule, edges: np.ndarray, lengths: np.ndarray, key: Tensor | None, end: float
    ):
        self.plain = plain_rounds(schedule)
        super().__init__(schedule, edges, lengths, key, self.plain)
        self.end = float(end)
        self.depth = 4 if len(edges) > FEWEST_QUADRATIC_CELLS else 3
        self.pivot = PIVOT / schedule.data_scale
        self.floor = FLOOR * schedule.data_scale
        self.basis = (-self.pivot, 1.0)
        self.ceiling = finite_top(schedule, edges[0])
        self.noisy = frozenset(np.flatnonzero(self.next_cell[:-1] <= self.cell[:-1]).tolist())

    def _rounds(self, index: np.ndarray, lookup: Lookup) -> Rounds:
        cell, position = self.cell[index], self.position[index] * (index < self.rounds - self.plain)
        final = lookup(index == self.rounds - 1)
        below, *nodes = lookup.node(cell + 1 - np.arange(self.depth + 1)[:, None, None])
        sigma, edge = nodes[0], lookup.edge(cell)
        reached = torch.where(final, self.end or float(self.edges[-1]), below)
        offsets = [self._log_ratio(node, sigma) for node in nodes]
        width = self._log_ratio(edge, lookup.edge(cell + 1))
        gap = DAMPING * width * width.clamp(max=1)
        start = torch.where(lookup(position == 0), sigma, edge)
        known = [lookup(position >= age) for age in range(self.depth)]

        newer = _Polynomial(offsets, known, gap, 0)
        older = _Polynomial(offsets, known, gap, 1)
        # The input held the older polynomial's guess for the top of this cell: replace it.
        weights = self._integral(newer, start, reached, sigma) - self._integral(older, start, sigma, sigma)
        if self.end == 0 and index.max() == self.rounds - 1:  # end with the estimate of the data
            last_step = -reached / (1 + self.pivot * reached)
            weights = weights + final * newer.mean([self._log_ratio(reached, sigma)], [last_step])

        next_sigma = torch.where(final, self.end, lookup.node(self.next_cell[index]))
        reached = torch.where(final, self.end, reached)
        scale = 1 + self.pivot * reached
        carry = scale / (1 + self.pivot * sigma)
        return Rounds(
            sigma, next_sigma, carry, (scale * weights).movedim(0, -1), injected_noise(reached, next_sigma)
        )

    def _log_ratio(self, sigma: Tensor, origin: Tensor) -> Tensor:
        origin = origin.clamp(max=self.ceiling)
        return (
            ((sigma.clamp(max=self.ceiling) - origin) / (origin + self.floor)).clamp(min=-0.9999999).log1p()
        )

    def _integral(self, polynomial: "_Polynomial", high: Tensor, low: Tensor, origin: Tensor) -> Tensor:
        """Weights on the outputs for ∫ polynomial·dt. Its constant part is exact."""
        length = (low - high) / ((1 + self.pivot * high) * (1 + self.pivot * low))
        first, last = self._log_ratio(high, origin), self._log_ratio(low, origin)
        points = [torch.lerp(first, last, node) for node in GAUSS_NODES]
        base = origin.clamp(max=self.ceiling) + self.floor
        levels = [base * point.exp() for point in points]
        masses = [
            w * level / (level + (1 / self.pivot - self.floor)) ** 2  # up to a factor, which cancels
            for w, level in zip(GAUSS_WEIGHTS, levels, strict=True)
        ]
        scale = length / reduce(add, masses)
        return polynomial.mean(points, [scale * mass for mass in masses])


class _Polynomial:
    """Newton's interpolant through all outputs but one, from age `first`, as weights on the outputs."""

    def __init__(self, offsets: list[Tensor], known: list[Tensor], gap: Tensor, first: int):
        points = len(offsets) - 1
        self.offsets = offsets[first : first + points]
        unit = torch.eye(len(offsets), dtype=gap.dtype, device=gap.device)[..., None, None]
        table = list(unit[first : first + points])
        self.terms, damping = [table[0]], gap.square().square() + 1e-30
        for degree in range(1, points):
            spans = (a - b for a, b in zip(self.offsets, self.offsets[degree:], strict=False))
            # Random nodes can be arbitrarily close, and snapped ones equal.
            table = [
                (a - b) * ((cube := span**3) / damping.addcmul(cube, span))
                for a, b, span in zip(table, table[1:], spans, strict=False)
            ]
            self.terms.append(table[0] * known[first + degree])

    def mean(self, points: list[Tensor], masses: list[Tensor]) -> Tensor:
        """Σ mass·polynomial(point)."""
        total = self.terms[0] * reduce(add, masses)
        for term, offset in zip(self.terms[1:], self.offsets, strict=False):
            masses = [mass * (point - offset) for mass, point in zip(masses, points, strict=True)]
            total.addcmul_(term, reduce(add, masses))
        return total


def midpoint(
    schedule: NoiseSchedule, steps: int, key: Tensor | None, sigmas: np.ndarray | None, segments: int = 1
) -> Plan:
    check_integer("segments", segments)
    if segments > steps:
        raise ValueError(f"{segments} segments need at least {segments} steps, got {steps}")
    lengths = np.full(segments, steps // segments)
    lengths[segments - steps % segments :] += 1  # longer ones last, so that none overshoots the range
    cells = int(first_cells(lengths)[-2] + lengths[-1])
    top, bottom, denoise = schedule.sigma_max, schedule.sigma_min, True
    if sigmas is not None:
        top, bottom, denoise = sigmas[0], sigmas[sigmas > 0][-1], sigmas[-1] == 0
    scale, places = schedule.data_scale, np.linspace(0, 1, cells)
    highest = max(finite_top(schedule, top), bottom)
    edges = warped_levels(places, highest, bottom, (30 * scale, 0.15), (FLOOR * scale, 1))
    edges[0] = top
    # The first cell is empty, since the start belongs to the top level.
    return MidpointPlan(schedule, np.append(top, edges), lengths, key, 0.0 if denoise else bottom)
