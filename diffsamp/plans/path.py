"""Fresh noise as increments of one Brownian path, so that a seed means the same on every grid.

The path is a sum of Haar functions of −log σ, each with a Gaussian of its own. A round's ends are moved to
the nearest dyadic points, so that a few of those make its noise, exactly independent of other rounds'.
"""

import math
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from diffsamp_kernels.random import normal, split

CELL = 0.5  # in log σ
POINTS_A_STEP, MOST_DEPTH = 4, 30
FORGOTTEN, LONGEST = 3.5, 8.0  # noise from further back than this, over η² or at all, has no weight left
TERM_BY_TERM = 2**20  # numbers, from which memory matters more than launches
FIRST_COUNTER = 2**48  # of a sample's key, far from those of rounds


class Path:
    """For a run on descending `levels`. The noise at σ lasts to σ′ in proportion to (σ′/σ)^η²."""

    def __init__(self, levels: np.ndarray, eta: float):
        self._rate, self.rounds = 2 * eta**2, len(levels) - 1
        places = -np.log(levels.clip(min=1e-30)) / CELL
        gaps = np.diff(places)
        gaps = np.pad(np.where(gaps > 0, gaps, np.inf), 1, constant_values=np.inf)
        wanted = np.minimum(gaps[:-1], gaps[1:]).clip(max=1) / POINTS_A_STEP
        unit = 2.0 ** np.floor(np.log2(wanted)).clip(min=-MOST_DEPTH)
        # A repeated level must keep one place.
        self._ends = np.maximum.accumulate(np.round(places / unit) * unit).tolist()
        self._reach = math.ceil(min(LONGEST, FORGOTTEN / eta**2) / CELL)

    def _terms(self, index: int) -> list[tuple[int, float]]:
        """The counters and weights of the Gaussians that make a round's unit noise."""
        first, last = self._ends[index : index + 2]
        first, found = max(first, math.floor(last) - self._reach), []
        if first == last:
            return [(index, 1.0)]

        def variance(low: float, high: float) -> float:
            return -math.exp(self._rate * CELL * (high - last)) * math.expm1(self._rate * CELL * (low - high))

        def share(low: float, high: float, cell: int, node: int) -> float:
            """Of the increment over this node, within the round."""
            if high <= first or low >= last or (low >= first and high <= last):
                return float(high > first and low < last)
            middle = (low + high) / 2
            left, right = variance(low, middle), variance(middle, high)
            shares = share(low, middle, cell, 2 * node), share(middle, high, cell, 2 * node + 1)
            found.append((cell + node, (shares[0] - shares[1]) * math.sqrt(left * right / (left + right))))
            return (left * shares[0] + right * shares[1]) / (left + right)

        for low in range(math.floor(first), math.ceil(last)):
            cell = FIRST_COUNTER + (low << (MOST_DEPTH + 1))
            weight = share(low, low + 1, cell, 1) * math.sqrt(variance(low, low + 1))
            found.append((cell, weight))
        size = math.hypot(*(weight for _, weight in found))
        return [(counter, weight / size) for counter, weight in found]

    @cached_property
    def lengths(self) -> list[int]:
        """Each round's terms, without the padding."""
        return [int(row.nonzero().max()) + 1 for row in self.table[1]]

    @cached_property
    def table(self) -> tuple[Tensor, Tensor]:
        """Counters and weights, (round, term), padded with weights of zero."""
        terms = [self._terms(index) for index in range(self.rounds)]
        most = max(map(len, terms))
        padded = [own + [(0, 0.0)] * (most - len(own)) for own in terms]
        with torch.inference_mode(False):
            counters, weights = ([[term[part] for term in own] for own in padded] for part in range(2))
            return torch.tensor(counters, device="cpu"), torch.tensor(
                weights, dtype=torch.float32, device="cpu"
            )


def mixed_noise(keys: Tensor, counters: Tensor, weights: Tensor, size: int) -> Tensor:
    """(..., sample, size), from terms (..., 1 or sample, term)."""
    if keys.shape[0] * size > TERM_BY_TERM:
        terms = (
            normal(split(keys, c), size).mul_(w[..., None])
            for c, w in zip(counters.unbind(-1), weights.unbind(-1), strict=True)
        )
        return reduce(Tensor.add_, terms)
    return (normal(split(keys[:, None], counters), size) * weights[..., None]).sum(-2)
