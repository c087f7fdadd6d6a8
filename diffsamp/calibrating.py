"""`calibrate` and `check_plan`, for a model or a pipeline."""

from collections.abc import Sequence
from typing import Any

import torch

from diffsamp.calibration import (
    BUDGET,
    MOST_PROCESSORS,
    MOST_ROUNDS,
    TRIALS,
    Teacher,
    fit_plan,
    make_teacher,
    tied_to,
)
from diffsamp.calibration.matching import Match, with_timesteps
from diffsamp.calibration.report import summary
from diffsamp.engine.driver import Driver
from diffsamp.loading import as_model
from diffsamp.models.base import Model
from diffsamp.plans import TablePlan
from diffsamp.sampling.trial import Trial
from diffsamp.support.devices import default_device
from diffsamp.support.errors import check_integer

SIGNED_BATCHES = 4  # a trial can be clear sooner than it knows the spread of a signature


def calibrate(
    model: Any,
    rounds: int = 10,
    processors: int = 1,
    *,
    shape: Sequence[int] | None = None,
    budget: int = BUDGET,
    trials: int = TRIALS,
    match: Any = None,
    match_steps: int | None = None,
    teacher: Teacher | None = None,
    seed: int = 0,
    max_rows: int | None = None,
    progress: bool = True,
    **pipeline_options: Any,
) -> TablePlan:
    """The most accurate plan found for `model` in `rounds` rounds of at most `processors` evaluations.

    `plan.report` gives its cross-validated error, with an interval, and `auto`'s error.
    Unless the fit clearly wins there, the plan returned is `auto`'s.

    Args:
        model: a model, whose rows of conditioning are used in turn; or a diffusers pipeline, with
            `prompts` and its call options as further arguments.
        shape: of one sample, for a model that does not know it.
        budget: the most model evaluations, the teacher's and guidance's second rows included.
        trials: the most trial fits. From 10 on, ten go to the aim and the rest to the grid.
        match, match_steps: follow that many steps of this diffusers scheduler, by default a pipeline's own,
            in place of the converged solution.
        teacher: from `make_teacher`, to share its cost between plans.
    """
    check_integer("rounds", rounds, 1, MOST_ROUNDS)
    check_integer("processors", processors, 1, MOST_PROCESSORS)
    check_integer("trials", trials)
    model = as_model(model, pipeline_options)
    run = run_to_match(model, match, match_steps, rounds, processors)
    if teacher is None:
        teacher = make_teacher(
            model, budget, shape, rounds=rounds, match=run, seed=seed, max_rows=max_rows, progress=progress
        )
    elif run is not None:
        raise ValueError("a teacher already sets what the plan follows; leave out teacher or match")
    elif teacher.source is not model:
        raise ValueError("this teacher was made for another model")
    return fit_plan(teacher, rounds, processors, budget, trials, progress)


def run_to_match(
    model: Model, scheduler: Any, steps: int | None, rounds: int, processors: int
) -> Match | None:
    if scheduler is None and steps is None:
        return None
    scheduler = getattr(getattr(model, "pipe", None), "scheduler", None) if scheduler is None else scheduler
    if scheduler is None or steps is None:
        raise ValueError(
            "to follow a run, give its diffusers scheduler as match and its steps as match_steps"
        )
    if processors > 1:
        raise ValueError("a plan that matches a run is sequential; leave out processors")
    if check_integer("match_steps", steps) <= rounds:
        raise ValueError(f"{rounds} rounds would save nothing on a run of {steps} steps")
    return Match(model, scheduler, steps, getattr(model, "with_timesteps", with_timesteps))


@torch.no_grad()
def check_plan(
    model: Any, plan: TablePlan, *, max_rows: int | None = None, **pipeline_options: Any
) -> TablePlan:
    """Measure a calibrated plan on other weights, conditioning or guidance, and return it tied to those.

    It gives the same samples, and its `report` has the new errors. `model` is as in `calibrate`.

    Raises:
        UnsuitedPlanError: if its error there is above 1.5 times `auto`'s, or not clearly below that.
    """
    if not isinstance(plan, TablePlan) or plan.fitted_for is None:
        raise TypeError("plan must be a calibrated plan; read a file with Plan.load")
    if plan.matches_a_run:
        raise ValueError("this plan follows a scheduler's run, which a trial does not know; calibrate again")
    model, shape = as_model(model, pipeline_options), plan.fitted_for.shape
    plan.check_fits(model.schedule, model.shape, None)
    like = torch.empty(0, *shape, device=model.device or default_device())
    rows = model.default_rows(shape, like.device) if max_rows is None else max_rows
    rows = check_integer("max_rows", rows, model.rows_per_sample) // model.rows_per_sample
    errors, auto_errors, traits = Trial(
        Driver(model, rows, graph=False), plan, model.conditioning, like
    ).passed(SIGNED_BATCHES)
    return tied_to(model, plan, shape, traits, {**plan.report, **summary(errors, auto_errors)})
