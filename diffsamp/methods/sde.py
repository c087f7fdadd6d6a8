"""Sampling with fresh noise: dx̃ = (1 + η²)·ε·dσ + η·√(2σ)·dW, whose marginals are the ODE's.

As `auto`'s, its weights are fitted to a prior of independent Gaussian coordinates. Each round should follow
the exact solution on the same noise, and above all give each coordinate its right variance.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from diffsamp.methods.auto import LONGEST_FIT, auto, auto_grid
from diffsamp.methods.constants import family
from diffsamp.methods.grids import snapped
from diffsamp.methods.references import two_step
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.plans.noisy import NoisyPlan
from diffsamp.schedules import NoiseSchedule, finite_top
from diffsamp.support.errors import check_positive

MOST_ETA = 4.0
DEPTH, SIZES, PASSES = 4, 24, 4
START, OWN = range(2)  # what a quantity is linear in; then each round's noise, and each output's


class Constants(NamedTuple):
    """`python -m benchmarks.tuning.sde` sets them. Sizes are in units of the schedule's `data_scale`."""

    smallest: float
    largest: float
    size_tilt: float  # how much more a size counts than one that is e times smaller
    forgetting: float  # how much less an error counts where the run will yet shrink it e times
    following: float  # the weight of the path, beside the variance's 1
    point_weight: float
    roughness: float  # of an output, where its coordinate takes shape
    network_noise: float
    # Factors on `auto`'s levels: the second, one past the middle, and the last.
    high_move: float
    low_move: float
    bottom_move: float


CONSTANTS = {
    "diffusion": Constants(
        smallest=0.059,
        largest=24.0,
        size_tilt=0.41,
        forgetting=1.5,
        following=0.25,
        point_weight=0.38,
        roughness=0.076,
        network_noise=0.0013,
        high_move=0.73,
        low_move=0.4,
        bottom_move=0.74,
    ),
    "flow": Constants(
        smallest=0.11,
        largest=8.6,
        size_tilt=0.39,
        forgetting=1.5,
        following=0.46,
        point_weight=1.1,
        roughness=0.05,
        network_noise=0.0016,
        high_move=0.68,
        low_move=0.65,
        bottom_move=0.59,
    ),
}


def check_eta(eta: object) -> float:
    if (eta := check_positive("eta", eta, or_zero=True)) > MOST_ETA:
        raise ValueError(f"eta must be at most {MOST_ETA:g}, got {eta:g}")
    return eta


def sde_grid(schedule: NoiseSchedule, steps: int) -> np.ndarray:
    """`auto`'s, bent: noise forgets what happens high up, and needs short steps where data take shape."""
    levels = auto_grid(schedule, steps)
    if not 2 < steps <= LONGEST_FIT or schedule.steep:
        return levels
    logs, places = np.log(levels[:-1].clip(max=finite_top(schedule, levels[0]))), np.linspace(0, 1, steps)
    constants = CONSTANTS[family(schedule)]
    moves = np.log([1, constants.high_move, constants.low_move, constants.bottom_move])
    bent = np.exp(logs + np.interp(places, [0, min(1 / (steps - 1), 0.4), 0.6, 1], moves))
    levels[1:-1] = np.minimum.accumulate(bent.clip(schedule.sigma_min, levels[0]))[1:]
    return snapped(levels, schedule, spread=True)


def sde(sigmas: np.ndarray, schedule: NoiseSchedule, eta: float = 1.0) -> TablePlan | NoisyPlan:
    if not (eta := check_eta(eta)):
        return auto(sigmas, schedule)
    if not 2 < len(sigmas) <= LONGEST_FIT + 1:
        return second_order(sigmas, eta)
    scale = schedule.data_scale
    table = _fitted_table(
        CONSTANTS[family(schedule)], tuple((sigmas / scale).tolist()), eta, schedule.fineness
    )
    return NoisyPlan(
        TablePlan.sequential(sigmas, table[:, 1], table[:, 2:], DENOISED), scale * abs(table[:, 0]), eta
    )


def ancestral(sigmas: np.ndarray, schedule: NoiseSchedule, eta: float) -> NoisyPlan:
    """DDIM with η, which is also Euler ancestral."""
    ratio = sigmas[1:] / sigmas[:-1]
    fresh = np.minimum(1, eta**2 * (1 - ratio**2))
    carry = ratio * np.sqrt(1 - fresh)
    return NoisyPlan(
        TablePlan.sequential(sigmas, carry, (1 - carry)[:, None], DENOISED), sigmas[1:] * fresh**0.5, eta
    )


def second_order(sigmas: np.ndarray, eta: float) -> NoisyPlan:
    fresh = 1 - (sigmas[1:] / sigmas[:-1]) ** (2 * eta**2)
    return NoisyPlan(two_step(sigmas, 1 + eta**2), sigmas[1:] * fresh**0.5, eta)


@lru_cache(maxsize=32)
def _fitted_table(constants: Constants, grid: tuple[float, ...], eta: float, fineness: float) -> np.ndarray:
    """Each round's noise, its carry and then its weights."""
    steps, smallest = len(grid) - 1, constants.smallest * fineness
    size = np.append(np.geomspace(smallest, constants.largest, SIZES), 0)[:, None]
    unit, table = np.eye(OWN + 2 * steps), np.zeros((steps, 2 + min(DEPTH, steps)))
    state = exact = np.hypot(size, grid[0]) * unit[START]
    outputs: list[np.ndarray] = []
    for step in range(steps):
        sigma, following = grid[step : step + 2]
        if not following:  # a fitted last step would restore some variance, but leave grain on flat ground
            table[step, 2] = 1
            break
        spread, next_spread = np.hypot(size, sigma), np.hypot(size, following)
        slope = (size / spread) ** 2
        rough = np.hypot(
            constants.roughness * slope * (1 - slope) * spread,
            constants.network_noise * min(sigma, 10) * (size > 0),
        )
        outputs = [slope * state + rough * unit[OWN + steps + step], *outputs[: DEPTH - 1]]
        kept = (next_spread / spread) ** eta**2
        fresh = unit[OWN + step] * np.ones_like(size)
        exact = next_spread * (kept * exact / spread + np.sqrt(1 - kept**2) * fresh)
        lasting = size[:-1, 0] / next_spread[:-1, 0]
        importance = size[:-1, 0] ** (math.log(constants.size_tilt) / 2) * lasting ** math.log(
            constants.forgetting
        )
        importance = np.append(importance / np.linalg.norm(importance), constants.point_weight)[:, None]
        ratio = following / sigma
        first = np.zeros(2 + len(outputs))
        first[:3] = (
            following * (1 - ratio ** (2 * eta**2)) ** 0.5,
            ratio ** (1 + eta**2),
            1 - ratio ** (1 + eta**2),
        )
        terms = np.stack([fresh, state, *outputs])
        weights = table[step, : len(terms)] = _fit(terms, exact, importance, first, constants.following)
        state = np.tensordot(weights, terms, 1)
    table.flags.writeable = False
    return table


def _fit(
    terms: np.ndarray, exact: np.ndarray, importance: np.ndarray, first: np.ndarray, following: float
) -> np.ndarray:
    """Gauss–Newton from the `first` order's weights. All but the noise's sum to 1, as the mean needs."""
    moves = np.delete(np.eye(len(terms)), 2, 0)
    moves[1:, 2] = -1
    changes, weights = np.tensordot(moves, terms, 1), first
    for _ in range(PASSES):
        found = np.tensordot(weights, terms, 1)
        length = np.linalg.norm(found, axis=1, keepdims=True)
        along = (changes * found).sum(2, keepdims=True) / (length + 1e-300)
        design = (np.concatenate([following * changes, along], 2) * importance).reshape(len(moves), -1)
        missed = np.hstack(
            [following * (exact - found), np.linalg.norm(exact, axis=1, keepdims=True) - length]
        )
        norms = np.linalg.norm(design, axis=1) + 1e-300
        weights = (
            weights
            + np.linalg.lstsq(design.T / norms, (missed * importance).ravel(), rcond=1e-8)[0] / norms @ moves
        )
    return weights
