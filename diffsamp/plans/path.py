"""Fresh noise as increments of one Brownian path, so that a seed means the same on every grid.

The path is a sum of Haar functions of −log σ, each with a Gaussian of its own. It is cut into pieces, whose
ends are moved to the nearest dyadic points, so that a few of those make a piece's noise, exactly independent
of other pieces'. A round's noise is one piece's, or a blend of several.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp_kernels.random import normal, split

CELL = 0.5  # in log σ
POINTS_A_STEP = 16  # a moved end misscales a step's noise, by a share that more steps do not shrink
MOST_DEPTH = 30
FORGOTTEN, LONGEST = 3.5, 8.0  # noise from further back than this, over η² or at all, has no weight left
NEGLIGIBLE = 1e-6  # a Gaussian's weight in a unit noise
TERM_BY_TERM = 2**20  # numbers, from which memory matters more than launches
FIRST_COUNTER = 2**48  # of a sample's key, far from those of rounds


class Blend(NamedTuple):
    """A unit noise, from those of consecutive pieces."""

    first: int
    weights: Sequence[float] = (1.0,)

    @property
    def pieces(self) -> range:
        return range(self.first, self.first + len(self.weights))


def _places(levels: np.ndarray) -> np.ndarray:
    return -np.log(levels.clip(min=1e-30)) / CELL


def dyadic_cuts(levels: np.ndarray, each: float) -> np.ndarray:
    """Levels with the same ends that cut each step in about `each`, where the path needs fewest Gaussians."""
    places, points = _places(levels), []
    for low, high in pairwise(places):
        unit = 2.0 ** np.clip(round(math.log2(max(high - low, 1e-30) / each)), -MOST_DEPTH, 0)
        own = unit * np.arange(math.ceil(low / unit), math.ceil(high / unit))
        points.append(own[(own > places[0] + unit / 2) & (own < places[-1] - unit / 2)])
    return np.concatenate([levels[:1], np.exp(-CELL * np.concatenate(points)), levels[-1:]])


class Path:
    """With pieces between descending `levels`, and a round for each of them or for each of the `blends`.

    The noise at σ lasts to σ′ in proportion to (σ′/σ)^η².
    """

    def __init__(self, levels: np.ndarray, eta: float, blends: Sequence[Blend] | None = None):
        self.levels, self._rate, places = levels, 2 * eta**2, _places(levels)
        self.blends = tuple(map(Blend, range(len(levels) - 1)) if blends is None else blends)
        self.rounds = len(self.blends)
        gaps = np.diff(places)
        gaps = np.pad(np.where(gaps > 0, gaps, np.inf), 1, constant_values=np.inf)
        wanted = np.minimum(gaps[:-1], gaps[1:]).clip(max=1) / POINTS_A_STEP
        unit = 2.0 ** np.floor(np.log2(wanted)).clip(min=-MOST_DEPTH)
        # A repeated level must keep one place.
        self._ends = np.maximum.accumulate(np.round(places / unit) * unit).tolist()
        self._reach = math.ceil(min(LONGEST, FORGOTTEN / eta**2) / CELL)

    def _terms(self, index: int) -> list[tuple[int, float]]:
        """The counters and weights of the Gaussians that make a piece's unit noise."""
        first, last = self._ends[index : index + 2]
        first, found = max(first, math.floor(last) - self._reach), []
        if first == last:
            return [(index, 1.0)]

        def variance(low: float, high: float) -> float:
            return -math.exp(self._rate * CELL * (high - last)) * math.expm1(self._rate * CELL * (low - high))

        def share(low: float, high: float, cell: int, node: int) -> float:
            """Of the increment over this node, within the piece."""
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
        of_piece, terms = cache(self._terms), []
        for blend in self.blends:
            total = defaultdict[int, float](float)
            for piece, share in zip(blend.pieces, blend.weights, strict=True):
                for counter, weight in of_piece(piece):
                    total[counter] += share * weight
            terms.append([term for term in total.items() if abs(term[1]) > NEGLIGIBLE])
        most = max(map(len, terms))
        padded = [own + [(0, 0.0)] * (most - len(own)) for own in terms]
        with torch.inference_mode(False):
            counters, weights = ([[term[part] for term in own] for own in padded] for part in range(2))
            return torch.tensor(counters, device="cpu"), torch.tensor(
                weights, dtype=torch.float32, device="cpu"
            )


def joined(levels: np.ndarray, eta: float, parts: Mapping[int, Path]) -> Path:
    """For a run on `levels`, of which some stretches have paths; by their first rounds."""
    cuts, blends = [levels[0]], list[Blend]()
    while (index := len(blends)) < len(levels) - 1:
        part = parts.get(index) or Path(levels[index : index + 2], eta)
        blends += [Blend(len(cuts) - 1 + first, weights) for first, weights in part.blends]
        cuts += list(part.levels[1:])
    return Path(np.array(cuts), eta, blends)


def mixed_noise(keys: Tensor, counters: Tensor, weights: Tensor, size: int) -> Tensor:
    """(..., sample, size), from terms (..., 1 or sample, term)."""
    if keys.shape[0] * size > TERM_BY_TERM:
        terms = (
            normal(split(keys, c), size).mul_(w[..., None])
            for c, w in zip(counters.unbind(-1), weights.unbind(-1), strict=True)
        )
        return reduce(Tensor.add_, terms)
    return (normal(split(keys[:, None], counters), size) * weights[..., None]).sum(-2)
