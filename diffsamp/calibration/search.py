"""Chooses a plan's noise levels by running students on them."""

from collections.abc import Callable

import numpy as np

from diffsamp.calibration.teacher import Teacher
from diffsamp.methods.grids import snapped, warped_levels
from diffsamp.schedules import DiscreteSchedule

# How far the first trials move the logarithms of: the lowest level, the highest, the two knees at
# which nodes start to thin out, and the rounds that a parallel window spans.
FIRST_MOVES = np.array([-0.5, 0.5, -0.9, -0.9, 0.4])


def grid(teacher: Teacher, rounds: int, nodes: int, moves: np.ndarray) -> np.ndarray:
    """Levels (round, node). With no `moves`, it is a grid that suits natural images."""
    schedule, scale = teacher.model.schedule, teacher.scale
    reach = (rounds if nodes == 1 else rounds * nodes**0.3) / 10
    usual = [
        0.09 * scale * reach**-2.7,
        200 * scale * reach**1.3,
        1.3 * scale * reach**0.5,
        15 * scale * reach**0.5,
        1 + 0.4 * np.log2(nodes),
    ]
    usual[:2] = np.clip(usual[:2], schedule.sigma_min, schedule.sigma_max)
    bottom, top, low_knee, high_knee, span = usual * np.exp(moves)
    top = float(np.clip(top, schedule.sigma_min, schedule.sigma_max))
    # Each round moves on by 1, and its nodes look `span` ahead.
    places = np.arange(rounds)[:, None] + np.linspace(0, span, nodes)
    bottom = float(np.clip(bottom, schedule.sigma_min, top))
    levels = warped_levels(places / (places.max() or 1), top, bottom, (high_knee, 0.7), (low_knee, 0.6))
    levels[1:] = levels[1:].clip(max=teacher.highest)
    # On whole timesteps, a plan also fits the same network wrapped to take integers.
    whole = isinstance(schedule, DiscreteSchedule) and schedule.rounding is None
    return snapped(levels, schedule.rounded() if whole else schedule)


def search(
    teacher: Teacher, rounds: int, nodes: int, trials: int, error: Callable[[np.ndarray], float]
) -> np.ndarray:
    """The best grid that a compass search finds in `trials` calls of `error`."""
    best, strides = np.zeros(len(FIRST_MOVES)), FIRST_MOVES.copy()
    tried: dict[bytes, float] = {}

    def measure(moves: np.ndarray) -> float:
        levels = grid(teacher, rounds, nodes, moves)
        if levels.tobytes() not in tried and len(tried) < trials:
            tried[levels.tobytes()] = error(levels)
        return tried.get(levels.tobytes(), np.inf)

    # A single trial would have nothing to be compared with.
    while trials > 1 and len(tried) < trials and np.abs(strides).max() > 0.05:
        for axis, unit in enumerate(np.eye(len(best))):
            for sign in (1, -1):
                before = best
                while measure(best) > measure(best + sign * strides * unit):
                    best = best + sign * strides * unit
                if best is not before:
                    strides[axis] *= sign
                    break
        strides /= 2
    return grid(teacher, rounds, nodes, best)
