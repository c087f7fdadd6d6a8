"""Fit a plan to one model, from noise alone."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from diffsamp.calibration.costs import (
    BUDGET,
    MOST_POLISHED,
    MOST_PROCESSORS,
    MOST_REFINED,
    MOST_RESTARTED,
    MOST_ROUNDS,
    TRIALS,
    Costs,
)
from diffsamp.calibration.course import Course
from diffsamp.calibration.matching import Match
from diffsamp.calibration.polish import WITH_BACKWARD, gives_gradients
from diffsamp.calibration.report import describe
from diffsamp.calibration.teacher import Teacher, known_shape
from diffsamp.engine.driver import NO_GRADIENTS
from diffsamp.models.base import Model
from diffsamp.models.fingerprint import fingerprint
from diffsamp.models.last_layer import layers_of
from diffsamp.models.network import Network
from diffsamp.plans import TablePlan
from diffsamp.support.errors import check_integer

__all__ = [
    "BUDGET",
    "MOST_PROCESSORS",
    "MOST_ROUNDS",
    "TRIALS",
    "Teacher",
    "Use",
    "describe",
    "fit_plans",
    "make_teacher",
]

LONG_PLAN = 20

Folder = str | os.PathLike[str] | None


class Use(NamedTuple):
    """The model at one size and guidance scale."""

    model: Model
    shape: tuple[int, ...]
    match: Match | None = None


def _has_layers(model: Model) -> bool:
    return isinstance(model, Network) and bool(layers_of(model.fn))


def _rows(uses: Sequence[Use]) -> int:
    return sum(use.model.rows_per_sample for use in uses)


def costs_of(
    uses: Sequence[Use], rounds: int, processors: int, heads: str | bool, img2img: bool | None
) -> Costs:
    model, _, match = uses[0]
    # A mean sample and heads have one size.
    refines = _has_layers(model) and fingerprint(model) is not None
    size = max(math.prod(use.shape) for use in uses)
    refines = refines and len({use.shape for use in uses}) == 1 and size <= MOST_REFINED
    if isinstance(heads, str) and not (refines and processors == 1):
        raise ValueError(
            "heads need a network from diffsamp.wrap or diffsamp.load, one size and one processor"
        )
    costs = Costs(rounds, processors, size, match, refines and bool(heads))
    possible = processors == 1 and match is None and rounds <= MOST_RESTARTED
    if img2img and not possible:
        raise ValueError(
            f"img2img needs a sequential plan of up to {MOST_RESTARTED} rounds that matches no run"
        )
    return replace(costs, restarts=possible and len(uses) > 1 if img2img is None else img2img)


def _with_polish(
    uses: Sequence[Use],
    budget: int,
    gradients: bool | None,
    probe: Callable[[], bool],
    costs: Costs,
    taught: int | None,
) -> Costs:
    """By default, for a network of small samples that has gradients, if the budget allows.

    `taught` is the cost of teachers that are not sized for this plan.
    """
    least = costs.least_to_polish(_rows(uses), taught)
    usual = _has_layers(uses[0].model) and costs.size <= MOST_POLISHED
    if not (usual and budget >= least if gradients is None else gradients):
        return costs
    if budget < least:
        raise ValueError(f"gradients need a budget of at least {least:,} for this plan")
    if not (found := probe()) and gradients:
        raise ValueError(NO_GRADIENTS)
    return replace(costs, polishes=found, probed=WITH_BACKWARD if found else 1)


def _make_teachers(
    uses: Sequence[Use],
    costs: Costs,
    budget: int,
    trials: int,
    progress: bool,
    announces: bool,
    **options: Any,
) -> list[Teacher]:
    """One for each use, with as many trajectories as the rest of the calibration can pay for."""
    rows = _rows(uses)
    count = costs.trajectories(budget, rows, len(uses), trials)
    each = costs.teacher_steps + 1 + costs.each
    search = trials * costs.searched(count) * costs.run * rows / len(uses)
    total = budget if costs.polishes else min(budget, round(rows * count * each + search))

    def announce(seconds: float, found: int) -> None:
        resumed = f", of which {found:,} are done" if found else ""
        took = tqdm.format_interval(math.ceil(seconds * (total - found)))
        tqdm.write(
            f"Calibrating takes up to {total:,} model evaluations{resumed}: about {took} in the model."
        )

    return [
        Teacher(
            model,
            count,
            shape=shape,
            steps=costs.teacher_steps if match is None else 2,
            match=match,
            progress=progress,
            announce=announce if announces and not place else None,
            **options,
        )
        for place, (model, shape, match) in enumerate(uses)
    ]


def make_teacher(
    model: Model,
    budget: int = BUDGET,
    shape: Sequence[int] | None = None,
    *,
    rounds: int | None = None,
    match: Match | None = None,
    seed: int = 0,
    max_rows: int | None = None,
    folder: Folder = None,
    progress: bool = False,
) -> Teacher:
    """The teacher that `calibrate` would make for a plan of `rounds` rounds: by default 20, if affordable."""
    uses = [Use(model, known_shape(model, shape), match)]
    costs = costs_of(uses, rounds or LONG_PLAN, 1, True, False)
    while rounds is None and costs.rounds > 1 and budget < costs.least(model.rows_per_sample):
        costs = replace(costs, rounds=costs.rounds // 2)
    return _make_teachers(
        uses, costs, budget, TRIALS, progress, progress, seed=seed, max_rows=max_rows, folder=folder
    )[0]


def fit_plans(
    uses: Sequence[Use],
    forms: Sequence[Costs],
    budget: int | None,
    *,
    trials: int = TRIALS,
    heads: str | bool = False,
    gradients: bool | None = None,
    teacher: Teacher | None = None,
    picture: Folder = None,
    progress: bool = False,
    announces: bool = False,
    **teaching: Any,
) -> Iterator[TablePlan]:
    """A plan for each of the `forms`, which share the teachers of the dearest. See `diffsamp.calibrate`."""
    budget = forms[0].usual_budget if budget is None else check_integer("budget", budget)
    probe = cache(partial(gives_gradients, uses[0].model, uses[0].shape))
    decided = partial(_with_polish, uses, budget, gradients, probe)
    dearest = max(forms, key=lambda costs: (costs.teacher_steps, costs.run))
    lead = decided(dearest, teacher.evaluations if teacher else None)
    taught = teacher.evaluations if teacher else lead.taught(budget, _rows(uses), len(uses), trials)
    settled = [lead if costs is dearest else decided(costs, taught) for costs in forms]
    teachers = (
        [teacher]
        if teacher
        else _make_teachers(uses, lead, budget, trials, progress, progress or announces, **teaching)
    )
    for costs in settled:
        course = Course(teachers, costs, budget, trials)
        for own in teachers:
            own.store.want(True)
        plan = course.plan(heads, progress)
        if picture is not None:
            course.comparison.draw(picture)
        for own in teachers:
            own.store.want(False)
        if progress:
            tqdm.write(describe(plan))
        yield plan
