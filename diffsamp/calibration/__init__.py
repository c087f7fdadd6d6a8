"""Fit a plan to one model, from noise alone and without gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm.auto import tqdm

from diffsamp.calibration import aim as aiming
from diffsamp.calibration import teacher as teaching
from diffsamp.calibration.search import search
from diffsamp.calibration.student import Fit, fit_weights
from diffsamp.calibration.teacher import Teacher
from diffsamp.methods import make_plan
from diffsamp.models.base import Model
from diffsamp.models.fingerprint import fingerprint
from diffsamp.plans import FittedFor, TablePlan
from diffsamp.plans.signature import Signature, traits_of
from diffsamp.sampling.guard import Guard
from diffsamp.support.errors import check_integer

__all__ = ["Teacher", "fit_plan", "make_teacher"]

BUDGET = 30_000
TRIALS = 40
MOST_ROUNDS = 64
MOST_PROCESSORS = 32
# Small samples hold few numbers to regress on, so they need more trajectories.
SMALL_SAMPLE = 1024


def make_teacher(
    model: Model,
    budget: int = BUDGET,
    shape: Sequence[int] | None = None,
    *,
    seed: int = 0,
    max_rows: int | None = None,
    progress: bool = False,
) -> Teacher:
    """The teacher that `calibrate` would make: at most half of the budget."""
    shape = model.shape if shape is None else tuple(shape)
    each = (teaching.STEPS + teaching.RANKING_STEPS) * model.rows_per_sample
    affordable = check_integer("budget", budget, 16 * each) // (2 * each)
    small = shape is not None and math.prod(shape) < SMALL_SAMPLE
    return Teacher(
        model,
        min(affordable, 2048 if small else 64),
        shape=shape,
        seed=seed,
        max_rows=max_rows,
        progress=progress,
    )


@torch.no_grad()
def fit_plan(
    teacher: Teacher, rounds: int, processors: int, budget: int, trials: int, progress: bool
) -> TablePlan:
    """See `diffsamp.calibrate`."""
    model = teacher.source
    held_out, left = teacher.held_out, (budget - teacher.evaluations) // model.rows_per_sample
    # Where the budget cannot pay for the fit on every trajectory, the fit takes fewer.
    fitted = min(teacher.count - held_out, (left - held_out * rounds) // (rounds * processors) - held_out)
    if fitted < 4:
        least = teacher.evaluations + model.rows_per_sample * rounds * (
            held_out + processors * (held_out + 4)
        )
        raise ValueError(
            f"{rounds} rounds on {processors} processors need a budget of at least {least:,} "
            "with this teacher"
        )
    searched = min(fitted, max(16, SMALL_SAMPLE // math.prod(teacher.shape)))
    final_cost = rounds * (held_out + processors * (held_out + fitted))
    trials = min(trials, (left - final_cost) // (searched * rounds * processors))
    spent = final_cost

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

        aims = trials >= aiming.RUNS and rounds > 1
        levels = search(
            teacher, rounds, processors, trials - aims * aiming.RUNS, lambda grid: trial(grid).error
        )
        aim = aiming.best_aim(lambda aim: trial(levels, aim).residuals) if aims else aiming.STRAIGHT
        fit = fit_weights(teacher, levels, fitted, aim)

    auto = make_plan(model.schedule, "auto", rounds)
    assert isinstance(auto, TablePlan)
    ours, baseline = (
        teacher.errors(torch.arange(teacher.count)[-held_out:], plan=each) for each in (fit.plan, auto)
    )
    gain = baseline - ours
    if gain.mean() > gain.std() / math.sqrt(held_out):
        plan = fit.plan
        signature = Signature.of(fingerprint(model), traits_of(fit.trail), model.guidance_rescale)
    else:
        plan, signature, ours = auto, None, baseline
    report = {
        "error": float(ours.mean()),
        "auto_error": float(baseline.mean()),
        "held_out": held_out,
        "evaluations": teacher.evaluations + spent * model.rows_per_sample,
    }
    fitted_for = FittedFor.of(model.schedule, teacher.shape, model.guidance, signature)
    plan = replace(plan, fitted_for=fitted_for, report=report)
    if signature is not None:
        Guard(model, plan).admit(signature)
    if progress:
        tqdm.write(describe(plan))
    return plan


def describe(plan: TablePlan) -> str:
    report = plan.report
    outcome = (
        "no fit was clearly better, so this is auto"
        if report["error"] == report["auto_error"]
        else f"auto has {report['auto_error']:.3g}"
    )
    return (
        f"{plan.rounds} rounds × {plan.processors}: error {report['error']:.3g} on "
        f"{report['held_out']:.0f} held-out samples; {outcome} "
        f"({report['evaluations']:,.0f} model evaluations)."
    )
