"""Sampling with fresh noise: dx̃ = (1 + η²)·ε·dσ + η·√(2σ)·dW, whose marginals are the ODE's."""

import numpy as np

from diffsamp.methods.auto import LONGEST_FIT, auto_grid
from diffsamp.methods.constants import family
from diffsamp.methods.grids import snapped
from diffsamp.methods.references import two_step
from diffsamp.methods.sde_fit import Constants, fitted
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.plans.noisy import NoisyPlan
from diffsamp.schedules import NoiseSchedule, finite_top
from diffsamp.support.errors import check_positive

MOST_ETA = 4.0
CONSTANTS = {
    "diffusion": Constants(
        smallest=0.067,
        largest=38.0,
        size_tilt=0.11,
        forgetting=1.5,
        following=0.32,
        point_weight=0.6,
        roughness=0.15,
        sharpness=0.011,
        coarseness=5.9,
        network_noise=0.003,
        ceiling=230.0,
        behind=0.33,
        ahead=0.72,
        longest=1.6,
        fullness=1.1,
        high_move=0.58,
        low_move=0.49,
        bottom_move=0.93,
    ),
    "flow": Constants(
        smallest=0.14,
        largest=5.6,
        size_tilt=0.33,
        forgetting=2.3,
        following=0.83,
        point_weight=1.2,
        roughness=0.26,
        sharpness=0.036,
        coarseness=7.7,
        network_noise=0.0016,
        ceiling=9.5,
        behind=0.36,
        ahead=0.73,
        longest=1.5,
        fullness=1.1,
        high_move=0.42,
        low_move=0.62,
        bottom_move=0.5,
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


def sde(sigmas: np.ndarray, schedule: NoiseSchedule, eta: float = 1.0) -> NoisyPlan:
    eta = check_eta(eta)  # `make_plan` takes 0 for `auto`
    if not 2 < len(sigmas) <= LONGEST_FIT + 1:
        return second_order(sigmas, eta)
    constants, scale = CONSTANTS[family(schedule)], schedule.data_scale
    table, noise, path = fitted(constants, tuple(sigmas.tolist()), eta, scale, schedule.fineness)
    return NoisyPlan(TablePlan.sequential(sigmas, table[:, 0], table[:, 1:], DENOISED), noise, path=path)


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
