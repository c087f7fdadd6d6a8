"""Fit a plan to one model, from noise alone and without gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.calibration import aim as aiming
from diffsamp.calibration import teacher as teaching
from diffsamp.calibration.matching import Match
from diffsamp.calibration.report import describe, is_clear_gain, summary
from diffsamp.calibration.search import search
from diffsamp.calibration.student import Fit, fit_weights
from diffsamp.calibration.teacher import Teacher
from diffsamp.evaluation.metrics import errors
from diffsamp.methods import make_plan
from diffsamp.models.base import Model
from diffsamp.models.fingerprint import fingerprint
from diffsamp.plans import FittedFor, TablePlan
from diffsamp.plans.signature import Signature, traits_of
from diffsamp.sampling.guard import Guard
from diffsamp.support.errors import check_integer

__all__ = ["Teacher", "describe", "fit_plan", "make_teacher", "tied_to"]

BUDGET = 30_000
TRIALS = 40
MOST_ROUNDS = 64
MOST_PROCESSORS = 32
FEWEST_TRAJECTORIES, AMPLE_TRAJECTORIES, MOST_LARGE, MOST_SMALL = 8, 32, 64, 2048
SHORTEST_TEACHER, TEACHER_OVER_STUDENT = 24, 3  # in calls


def make_teacher(
    model: Model,
    budget: int = BUDGET,
    shape: Sequence[int] | None = None,
    *,
    rounds: int = MOST_ROUNDS,
    match: Match | None = None,
    seed: int = 0,
    max_rows: int | None = None,
    progress: bool = False,
) -> Teacher:
    """The teacher that `calibrate` would make: at most half of the budget.

    On a small budget, more trajectories are worth more than long ones, if plans have few `rounds`.
    """

    def cost(steps: int) -> int:
        return 2 * (steps + teaching.RANKING_STEPS) * model.rows_per_sample

    shape = model.shape if shape is None else tuple(shape)
    steps = teaching.STEPS if match is None else match.calls(match.steps)
    if match is None and check_integer("budget", budget) < AMPLE_TRAJECTORIES * cost(steps):
        steps = min(steps, max(SHORTEST_TEACHER, TEACHER_OVER_STUDENT * rounds))
    affordable = check_integer("budget", budget, FEWEST_TRAJECTORIES * cost(steps)) // cost(steps)
    small = shape is not None and math.prod(shape) < teaching.SMALL_SAMPLE
    return Teacher(
        model,
        min(affordable, MOST_SMALL if small else MOST_LARGE),
        shape=shape,
        steps=steps,
        match=match,
        seed=seed,
        max_rows=max_rows,
        progress=progress,
    )


def tied_to(
    model: Model, plan: TablePlan, shape: tuple[int, ...], traits: Tensor | None, report: Mapping[str, float]
) -> TablePlan:
    """`plan`, as measured on `model`. With the `traits` of those runs, it gets their signature."""
    signature = None if traits is None else Signature.of(fingerprint(model), traits, model.guidance_rescale)
    fitted_for = FittedFor.of(model.schedule, shape, model.guidance, signature)
    plan = replace(plan, fitted_for=fitted_for, report=report)
    if signature is not None:
        Guard(model, plan).admit(signature)
    return plan


@torch.no_grad()
def fit_plan(
    teacher: Teacher, rounds: int, processors: int, budget: int, trials: int, progress: bool
) -> TablePlan:
    """See `diffsamp.calibrate`."""
    model, match = teacher.source, teacher.match
    left = (budget - teacher.evaluations) // model.rows_per_sample
    each = rounds * (processors + 1) + (0 if match is None else match.calls(rounds))  # the fit and its rivals
    # Where the budget cannot pay for every trajectory, the fit takes fewer.
    fitted = min(teacher.count, left // each)
    if fitted < FEWEST_TRAJECTORIES:
        least = teacher.evaluations + model.rows_per_sample * FEWEST_TRAJECTORIES * each
        raise ValueError(
            f"{rounds} rounds on {processors} processors need a budget of at least {least:,} "
            "with this teacher"
        )
    searched, spent = min(fitted, teacher.searched), fitted * each
    trials = min(trials, (left - spent) // (searched * rounds * processors))

    with tqdm(
        total=trials,
        desc=f"Calibrating {rounds}×{processors}",
        unit="fit",
        leave=False,
        disable=not progress,
    ) as bar:

        def trial(levels: np.ndarray, aim: np.ndarray = aiming.STRAIGHT) -> Fit:
            nonlocal spent
            spent += searched * levels.size
            bar.update()
            return fit_weights(teacher, levels, searched, aim)

        def score(grid: np.ndarray) -> float:
            # Roots, so that one sample which changes mode does not choose the grid.
            return float(trial(grid).errors.sqrt().mean())

        aims = trials >= aiming.RUNS and rounds > 1
        levels = search(teacher, rounds, processors, trials - aims * aiming.RUNS, score)
        aim = aiming.best_aim(lambda aim: trial(levels, aim).residuals) if aims else aiming.STRAIGHT
        fit = fit_weights(teacher, levels, fitted, aim)

    auto = make_plan(model.schedule, "auto", rounds)
    assert isinstance(auto, TablePlan)
    ours, baseline = fit.errors, teacher.errors(fitted, plan=auto)
    if is_clear_gain(ours, baseline):
        plan, traits = fit.plan, traits_of(fit.trail)
    else:
        plan, traits, ours = auto, None, baseline
    report = summary(ours, baseline) | {"evaluations": teacher.evaluations + spent * model.rows_per_sample}
    if match is not None:
        short = match.run(teacher.model, teacher.noise[:fitted], rounds, teacher.max_rows, teacher.device)
        report["match_steps"] = match.steps
        report["scheduler_error"] = float(errors(short.samples, teacher.samples[:fitted]).mean())
    plan = tied_to(model, plan, teacher.shape, traits, report)
    if progress:
        tqdm.write(describe(plan))
    return plan
