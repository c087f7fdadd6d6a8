"""Fits `sde`'s weights to a prior of independent Gaussian coordinates, at no cost in model calls.

One call stands for the drift over a whole step, in which noise moves the solution a long way. So its input
should be the solution's average around that level, not its value there. The noise is known in advance: each
round weighs short pieces of it, also from the next step. It must give each coordinate its variance too.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from diffsamp.plans.path import Blend, Path, dyadic_cuts

DEPTH, SIZES, PASSES = 4, 24, 4
PIECES = 6  # in a step
LONGEST_SPACING = 2.0  # in log σ; a flow's first step has no end
RIDGE = 1e-12
START, OWN = range(2)  # what a quantity is linear in; then each piece's noise, and each output's


class Constants(NamedTuple):
    """`python -m benchmarks.tuning.sde` sets them. Sizes are in units of the schedule's `data_scale`."""

    smallest: float
    largest: float
    size_tilt: float  # how much more a size counts than one that is e times smaller
    forgetting: float  # how much less an error counts where the run will yet shrink it e times
    following: float  # the weight of the path, beside the variance's 1
    point_weight: float
    roughness: float  # of an output, where its coordinate takes shape
    sharpness: float  # an output's miss, where the data turn out to be a point mass
    coarseness: float  # how much those two grow when steps are e times as long
    network_noise: float  # in a predicted noise
    ceiling: float  # the level above which that error in an output stops growing
    # The window over which an input averages the solution, in steps of at most `longest` in log σ.
    behind: float
    ahead: float  # at most 1
    longest: float
    fullness: float  # how much of the variance that averaging takes is put back
    # Factors on `auto`'s levels: the second, one past the middle, and the last.
    high_move: float
    low_move: float
    bottom_move: float


@lru_cache(maxsize=32)
def fitted(
    constants: Constants, sigmas: tuple[float, ...], eta: float, scale: float, fineness: float
) -> tuple[np.ndarray, np.ndarray, Path]:
    """Each round's carry and then its weights; the size of its noise; and the path."""
    levels, steps = np.array(sigmas), len(sigmas) - 1
    last = steps - int(levels[-1] == 0)  # the lowest level that has noise
    cuts = dyadic_cuts(levels[: last + 1], PIECES)
    sizes = np.geomspace(constants.smallest * fineness, constants.largest, SIZES)
    size, pieces = scale * np.append(sizes, 0)[:, None], len(cuts) - 1
    unit = np.eye(OWN + pieces + steps)
    spacing = float(np.log(levels[:last] / levels[1 : last + 1]).clip(max=LONGEST_SPACING).mean())

    table, noise, blends = np.zeros((steps, 1 + min(DEPTH, steps))), np.zeros(steps), []
    state, outputs = np.hypot(size, levels[0]) * unit[START], list[np.ndarray]()
    for step in range(last):
        sigma, following = levels[step : step + 2]
        slope, rough = _denoiser(constants, size, sigma, scale, spacing)
        outputs = [slope * state + rough * unit[OWN + pieces + step], *outputs[: DEPTH - 1]]
        window = _window(constants, cuts, levels[step : min(step + 2, last) + 1], eta)
        target = np.pad(_average(size, cuts, window, eta), ((0, 0), (0, steps)))
        target *= np.hypot(size, following) / np.linalg.norm(target, axis=1)[:, None] ** constants.fullness
        # From the step before this one to the window's end.
        first = max(0, int(np.searchsorted(-cuts, -levels[max(0, step - 1)])) - 1)
        fresh = unit[OWN + first : OWN + max(first + 1, np.flatnonzero(window)[-1]), None] + 0 * size
        terms, affine = np.stack([state, *outputs, *fresh]), 1 + len(outputs)
        weights = _fit(terms, affine, target, _importance(constants, size, following), constants.following)
        table[step, :affine], noise[step] = weights[:affine], np.linalg.norm(weights[affine:])
        blends.append(Blend(first, tuple((weights[affine:] / (noise[step] or 1)).tolist())))
        state = np.tensordot(weights, terms, 1)
    if last < steps:  # a fitted last step would restore some variance, but leave grain on flat ground
        table[-1, 1], cuts, blends = 1, np.append(cuts, 0), [*blends, Blend(pieces)]
    table.flags.writeable = False
    return table, noise, Path(cuts, eta, blends)


def _denoiser(
    constants: Constants, size: np.ndarray, sigma: float, scale: float, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Its slope, and the size of what a linear one misses."""
    spread, growth = np.hypot(size, sigma), spacing ** math.log(constants.coarseness)
    slope, network = (size / spread) ** 2, constants.network_noise * min(sigma, constants.ceiling * scale)
    rough = np.hypot(growth * constants.roughness * slope * (1 - slope) * spread, network)
    rough[-1] = growth * constants.sharpness * sigma / math.hypot(1, sigma / scale)
    return slope, rough


def _average(size: np.ndarray, cuts: np.ndarray, shares: np.ndarray, eta: float) -> np.ndarray:
    """Of the solution over its spread, at the cuts; in terms of the start and each piece's noise."""
    logs, seen = eta**2 * np.log(np.hypot(size, cuts)), np.flatnonzero(shares)
    entering = np.sqrt(-np.expm1(2 * np.diff(logs, prepend=np.inf)))
    lasting = np.exp((logs[:, None, seen] - logs[..., None]).clip(max=0))
    return entering * ((lasting * (np.arange(len(cuts))[:, None] <= seen)) @ shares[seen])


def _window(constants: Constants, cuts: np.ndarray, levels: np.ndarray, eta: float) -> np.ndarray:
    """Each cut's share in the input at `levels[1]`. With no level after it, that is the solution itself."""
    if len(levels) < 3:
        return (cuts == cuts[-1]).astype(float)
    places, (before, here, after) = -np.log(cuts), -np.log(levels)
    behind, ahead = np.minimum([here - before, after - here], constants.longest / max(1, eta**2))
    edges = np.concatenate([[-np.inf], (places[:-1] + places[1:]) / 2, [np.inf]])
    shares = np.diff(edges.clip(here - constants.behind * behind, here + constants.ahead * ahead))
    return shares / shares.sum()


def _importance(constants: Constants, size: np.ndarray, sigma: float) -> np.ndarray:
    """Of each coordinate's error in a state at that level. The last is a point mass."""
    lasting = size[:-1, 0] / np.hypot(size[:-1, 0], sigma)
    importance = size[:-1, 0] ** (math.log(constants.size_tilt) / 2) * lasting ** math.log(
        constants.forgetting
    )
    return np.append(importance / np.linalg.norm(importance), constants.point_weight)


def _fit(
    terms: np.ndarray, affine: int, target: np.ndarray, importance: np.ndarray, following: float
) -> np.ndarray:
    """Least squares on the path, and then Gauss–Newton on the variances too.

    The weights of the first `affine` terms sum to 1, as the mean needs.
    """
    moves, first = np.delete(np.eye(len(terms)), 1, 0), np.eye(len(terms))[1]
    moves[: affine - 1, 1] = -1
    # Everything is a combination of these, so their inner products are all that is needed.
    rows = np.concatenate([np.tensordot(moves, terms, 1), [terms[1], target]]).swapaxes(0, 1)
    gram = importance[:, None, None] ** 2 * (rows @ rows.swapaxes(1, 2))
    path, wanted = following**2 * gram.sum(0)[:-2], np.sqrt(gram[:, -1, -1])
    norms = np.sqrt(path.diagonal()) + 1e-300

    def solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (
            np.linalg.solve(matrix / np.outer(norms, norms) + RIDGE * np.eye(len(norms)), right / norms)
            / norms
        )

    found = solved(path[:, :-2], path[:, -1] - path[:, -2])
    for _ in range(PASSES):
        products = gram @ (combination := np.append(found, [1, 0]))
        length = np.sqrt((products @ combination).clip(min=1e-300))
        along = products[:, :-2] / length[:, None]
        found = found + solved(
            path[:, :-2] + along.T @ along, path[:, -1] - path @ combination + along.T @ (wanted - length)
        )
    return first + found @ moves
