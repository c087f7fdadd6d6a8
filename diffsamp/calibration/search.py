"""Chooses a plan's noise levels by running students on them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from diffsamp.calibration.teacher import Teacher
from diffsamp.methods import make_plan
from diffsamp.methods.grids import snapped, warped_levels
from diffsamp.schedules import DiscreteSchedule

# How far the first trials move the logarithms of: the lowest level, the highest, the two knees at
# which nodes start to thin out, and the rounds that a parallel window spans.
FIRST_MOVES = np.array([-0.5, 0.5, -0.9, -0.9, 0.4])
LEAST_MOVE = 0.05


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


class Trials:
    """Calls `error` on at most `most` different grids."""

    def __init__(self, error: Callable[[np.ndarray], float], most: int):
        # A single trial would have nothing to be compared with.
        self._error, self._most, self._tried = error, most * (most > 1), dict[bytes, float]()

    @property
    def remain(self) -> bool:
        return len(self._tried) < self._most

    def __call__(self, levels: np.ndarray) -> float:
        if levels.tobytes() not in self._tried and self.remain:
            self._tried[levels.tobytes()] = self._error(levels)
        return self._tried.get(levels.tobytes(), np.inf)


def _compass(
    levels_at: Callable[[np.ndarray], np.ndarray], strides: np.ndarray, least: float, trials: Trials
) -> np.ndarray:
    """The best grid found by moving along each axis in turn, with strides that halve down to `least`."""
    best, strides = np.zeros(len(strides)), strides.copy()
    while trials.remain and np.abs(strides).max() >= least:
        for axis, unit in enumerate(np.eye(len(best))):
            for sign in (1, -1):
                before = best
                while trials(levels_at(best)) > trials(levels_at(best + sign * strides * unit)):
                    best = best + sign * strides * unit
                if best is not before:
                    strides[axis] *= sign
                    break
        strides /= 2
    return levels_at(best)


def _among_the_teachers(teacher: Teacher, rounds: int, trials: Trials) -> np.ndarray:
    """A distilled or clipped model can be trusted only at the levels that it is run at."""
    count = len(teacher.levels)
    spacing = count / rounds

    def levels_at(moves: np.ndarray) -> np.ndarray:
        places = np.sort(np.floor(spacing * np.arange(rounds) + moves + 0.5)).astype(int)
        # No two rounds share a level.
        ramp = np.arange(rounds)
        return teacher.levels[np.maximum.accumulate(places - ramp).clip(0, count - rounds) + ramp][:, None]

    return _compass(levels_at, np.full(rounds, max(1.0, spacing / 2)), 0.75, trials)


def search(
    teacher: Teacher, rounds: int, nodes: int, most: int, error: Callable[[np.ndarray], float]
) -> np.ndarray:
    """The best grid found in `most` calls of `error`."""
    trials = Trials(error, most)
    if teacher.match is not None:
        return _among_the_teachers(teacher, rounds, trials)
    compass = partial(_compass, partial(grid, teacher, rounds, nodes), FIRST_MOVES, LEAST_MOVE, trials)
    if nodes > 1:
        return compass()
    default = make_plan(teacher.model.schedule, "auto", rounds).levels()[:-1, None].copy()
    default[1:] = default[1:].clip(max=teacher.highest)
    return default if trials(default) <= trials(found := compass()) else found
