"""Chooses a plan's noise levels by running students on them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.calibration.teacher import Teacher
from diffsamp.methods import make_plan
from diffsamp.methods.grids import snapped, warped_levels
from diffsamp.schedules import DiscreteSchedule

# How far the first trials move the logarithms of: the lowest level, the highest, the two knees at
# which nodes start to thin out, and the rounds that a parallel window spans.
FIRST_MOVES = np.array([-0.5, 0.5, -0.9, -0.9, 0.4])
LEAST_MOVE = 0.05
LEAST_GAIN = 0.995  # of the score, for a move to be taken; a flat direction would use up all the trials
SHORT_RUN = 6
# The same for a sequential grid's last level, its first, and two places between.
FIRST_BENDS, BENT_PLACES = np.array([0.3, -0.5, -0.25, -0.25]), np.array([1, 0, 1 / 3, 2 / 3])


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
    return warped_levels(places / (places.max() or 1), top, bottom, (high_knee, 0.7), (low_knee, 0.6))


def _usable(teacher: Teacher, free: bool, levels: np.ndarray) -> np.ndarray:
    """Where the model can be called, and the teacher's states are known."""
    schedule = teacher.model.schedule
    levels = levels.clip(min(schedule.sigma_min, teacher.levels[-1]), teacher.levels[0])
    levels[1 - free :] = levels[1 - free :].clip(max=teacher.highest)
    levels[:, 0] = np.minimum.accumulate(levels[:, 0])
    # On whole timesteps, a plan also fits the same network wrapped to take integers.
    whole = isinstance(schedule, DiscreteSchedule) and schedule.rounding is None
    return snapped(levels, schedule.rounded() if whole else schedule)


class Choice(NamedTuple):
    levels: np.ndarray  # (round, node)
    trust: float  # see `fit_weights`


class Trials:
    """Calls `error` on at most `most` different choices."""

    trust = 1.0  # of the trials that name none

    def __init__(self, error: Callable[[Choice], float], most: int):
        # A single trial would have nothing to be compared with.
        self._error, self._most, self._tried = error, most * (most > 1), dict[Hashable, float]()

    @property
    def remain(self) -> bool:
        return len(self._tried) < self._most

    def __call__(self, levels: np.ndarray, trust: float | None = None) -> float:
        choice = Choice(levels, self.trust if trust is None else trust)
        key = levels.tobytes(), choice.trust
        if key not in self._tried and self.remain:
            self._tried[key] = self._error(choice)
        return self._tried.get(key, np.inf)


def _compass(
    levels_at: Callable[[np.ndarray], np.ndarray], strides: np.ndarray, least: float, trials: Trials
) -> np.ndarray:
    """The best grid found by moving along each axis in turn, with strides that halve down to `least`."""
    best, strides = np.zeros(len(strides)), strides.copy()
    while trials.remain and np.abs(strides).max() >= least:
        for axis, unit in enumerate(np.eye(len(best))):
            for sign in (1, -1):
                before = best
                while LEAST_GAIN * trials(levels_at(best)) > trials(levels_at(best + sign * strides * unit)):
                    best = best + sign * strides * unit
                if best is not before:
                    strides[axis] *= sign
                    break
        strides /= 2
    return levels_at(best)


def _among_the_teachers(teacher: Teacher, rounds: int, free: bool, trials: Trials) -> np.ndarray:
    """A distilled or clipped model can be trusted only at the levels that it is run at."""
    count = len(teacher.levels)
    spacing = count / (rounds + free)

    def levels_at(moves: np.ndarray) -> np.ndarray:
        places = np.sort(np.floor(spacing * (np.arange(rounds) + free) + moves + 0.5)).astype(int)
        # No two rounds share a level.
        ramp = np.arange(rounds)
        return teacher.levels[np.maximum.accumulate(places - ramp).clip(int(free), count - rounds) + ramp][
            :, None
        ]

    return _compass(levels_at, np.full(rounds, max(1.0, spacing / 2)), 0.75, trials)


def _bent(levels: np.ndarray, moves: np.ndarray) -> np.ndarray:
    order = BENT_PLACES.argsort()
    return (
        levels * np.exp(np.interp(np.linspace(0, 1, len(levels)), BENT_PLACES[order], moves[order]))[:, None]
    )


def search(
    teacher: Teacher,
    rounds: int,
    nodes: int,
    most: int,
    error: Callable[[Choice], float],
    plain: Choice | None = None,
) -> Choice:
    """The best found in `most` calls of `error`. Given the `plain` plan's, one to follow a free step."""
    trials, free = Trials(error, most), plain is not None
    usable = partial(_usable, teacher, free)
    if teacher.match is not None:
        return Choice(_among_the_teachers(teacher, rounds, free, trials), 1.0)
    if nodes > 1 and plain is None:
        found = _compass(
            lambda moves: usable(grid(teacher, rounds, nodes, moves)), FIRST_MOVES, LEAST_MOVE, trials
        )
        return Choice(found, 1.0)
    starts = [usable(grid(teacher, rounds, nodes, 0 * FIRST_MOVES) if plain is None else plain.levels)]
    if nodes == 1:
        auto = make_plan(teacher.model.schedule, "auto", rounds + free).levels()[int(free) : -1, None]
        # With no trial, the first stands. A long run gains little from a low start, and rare samples lose.
        starts.insert(int(free and rounds > SHORT_RUN), usable(auto))
    # Heads gain little on half of a fit, which trials without them cannot show.
    doubts = nodes == 1 and (plain is None or plain.trust == 0)
    choices = [Choice(starts[0], 0.0)] * doubts + [Choice(each, 1.0) for each in starts]
    start, trials.trust = min(choices, key=lambda choice: trials(*choice))
    if doubts:
        trials.trust = min((trials.trust, 0.5), key=partial(trials, start))
    return Choice(
        _compass(lambda moves: usable(_bent(start, moves)), FIRST_BENDS, LEAST_MOVE, trials), trials.trust
    )


def by_hardness(errors: Tensor, count: int) -> Tensor:
    """Rows drawn in proportion to their errors, so that each stands for an equal share of the mean."""
    errors, order = errors.nan_to_num(0, 0).double().sort(descending=True)
    places = torch.searchsorted(errors.cumsum(0), (torch.arange(count) + 0.5) / count * errors.sum())
    ramp = torch.arange(count)  # no row twice
    return order[(places - ramp).cummax(0).values.clamp(0, len(order) - count) + ramp]
