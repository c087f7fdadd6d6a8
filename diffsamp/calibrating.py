"""`calibrate` and `check_plan`, for a model or a pipeline."""

import copy
import os
from collections.abc import Sequence
from itertools import product
from numbers import Real
from typing import Any

import torch

from diffsamp.calibration import TRIALS, Teacher, Use, costs_of, fit_plans
from diffsamp.calibration.matching import Match, SchedulerMatch
from diffsamp.calibration.report import summary
from diffsamp.calibration.teacher import known_shape
from diffsamp.calibration.tying import tied_to
from diffsamp.engine.driver import Driver
from diffsamp.loading import as_model
from diffsamp.models.base import Model
from diffsamp.models.network import Network
from diffsamp.plans import TablePlan
from diffsamp.sampling.trial import Trial
from diffsamp.support.devices import default_device
from diffsamp.support.errors import check_integer
from diffsamp.support.files import check_picture

SIGNED_BATCHES = 4  # a trial can be clear sooner than it knows the spread of a signature


def calibrate(
    model: Any,
    rounds: int = 10,
    processors: int = 1,
    *,
    shape: Sequence[int] | None = None,
    sizes: Sequence[Sequence[int]] | None = None,
    guidance: float | Sequence[float] | None = None,
    img2img: bool | None = None,
    heads: str | bool = True,
    gradients: bool | None = None,
    budget: int | None = None,
    trials: int = TRIALS,
    match: Any = None,
    match_steps: int | None = None,
    teacher: Teacher | None = None,
    folder: str | os.PathLike[str] | None = None,
    picture: str | os.PathLike[str] | None = None,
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
        sizes, guidance: the plan serves these, and all between. A size is a pipeline's (height, width), or
            the last dimensions of a model's samples.
        img2img: also fit runs that start midway. By default, if there are several sizes or scales.
        heads: refit a network's last layer for each round, and give it a free first step. It may be the
            name of that layer.
        gradients: end by backpropagating to the plan's weights. By default, if the model is a network that
            has gradients, its samples hold up to 4,096 numbers, and the budget allows.
        budget: the most model evaluations, the teacher's and guidance's second rows included. By default
            30,000, or 300,000 for a network's samples of up to 256 numbers.
        trials: the most trial fits. From 15 on, ten go to the aim and the rest to the grid.
        match, match_steps: follow that many steps of this diffusers scheduler, by default a pipeline's own,
            in place of the converged solution.
        teacher: from `make_teacher`, to share its cost between plans.
        folder: keep the teacher's trajectories there, for later calibrations.
        picture: a .png file for the report.
    """
    check_integer("trials", trials)
    if picture is not None:
        check_picture(picture)
    if teacher is None:
        found = uses_of(model, pipeline_options, shape, sizes, guidance)
        uses = [
            use._replace(match=run_to_match(use.model, match, match_steps, rounds, processors))
            for use in found
        ]
    elif any(value is not None for value in (match, match_steps, sizes, guidance)):
        raise ValueError("a teacher already sets what the plan follows; leave out teacher or the rest")
    elif teacher.source is not as_model(model, pipeline_options):
        raise ValueError("this teacher was made for another model")
    else:
        uses = [Use(teacher.source, teacher.shape, teacher.match)]
    costs = costs_of(uses, rounds, processors, heads, img2img)
    (plan,) = fit_plans(
        uses,
        [costs],
        budget,
        trials=trials,
        heads=heads,
        gradients=gradients,
        teacher=teacher,
        picture=picture,
        progress=progress,
        seed=seed,
        max_rows=max_rows,
        folder=folder,
    )
    return plan


def uses_of(
    model: Any,
    options: dict[str, Any],
    shape: Sequence[int] | None,
    sizes: Sequence[Sequence[int]] | None,
    guidance: float | Sequence[float] | None,
) -> list[Use]:
    """The model at each of the sizes and scales."""
    scales: Any = [guidance] if guidance is None or isinstance(guidance, Real) else guidance
    if not len(scales) or not all(scale is None or isinstance(scale, Real) for scale in scales):
        raise ValueError(f"guidance must be a number or a list of them, got {guidance!r}")
    if sizes is not None and not (len(sizes) and all(isinstance(size, Sequence) and size for size in sizes)):
        raise ValueError(f"sizes must be a list such as [(512, 512), (768, 1024)], got {sizes!r}")
    base = as_model(model, options) if isinstance(model, Model) or sizes is None else None
    uses = []
    for size, scale in dict.fromkeys(product([tuple(size) for size in sizes or [()]], scales)):
        size = tuple(check_integer("each size", length) for length in size)
        if base is None and len(size) != 2:
            raise ValueError(f"a pipeline's sizes are (height, width), got {size}")
        own = base or as_model(model, options | {"height": size[0], "width": size[1]})
        known = known_shape(own, shape)
        if base is not None and size:
            if not isinstance(own, Network):
                raise ValueError(
                    "sizes apply to a pipeline, or to a network from diffsamp.wrap or diffsamp.load"
                )
            own = copy.copy(own)
            own.shape = known = (*known[: max(0, len(known) - len(size))], *size)
        uses.append(Use(own if scale is None else own.with_guidance(scale), known))
    if len({(len(use.shape), use.shape[0] if len(use.shape) > 2 else 0) for use in uses}) > 1:
        raise ValueError("samples of all the sizes must have the same dimensions and channels")
    return uses


def run_to_match(
    model: Model, scheduler: Any, steps: int | None, rounds: int, processors: int
) -> Match | None:
    if scheduler is None and steps is None:
        return None
    scheduler = model.stock_scheduler() if scheduler is None else scheduler
    if scheduler is None or steps is None:
        raise ValueError(
            "to follow a run, give its diffusers scheduler as match and its steps as match_steps"
        )
    if check_integer("processors", processors) > 1:
        raise ValueError("a plan that matches a run is sequential; leave out processors")
    if check_integer("match_steps", steps) <= check_integer("rounds", rounds):
        raise ValueError(f"{rounds} rounds would save nothing on a run of {steps} steps")
    return SchedulerMatch(model, scheduler, steps)


@torch.no_grad()
def check_plan(
    model: Any, plan: TablePlan, *, max_rows: int | None = None, **pipeline_options: Any
) -> TablePlan:
    """Measure a calibrated plan on other weights, conditioning or guidance, and return it tied to those.

    It is `plan.without_heads()`, and its `report` has the new errors. `model` is as in `calibrate`.

    Raises:
        UnsuitedPlanError: if its error there is above 1.5 times `auto`'s, or not clearly below that.
    """
    if not isinstance(plan, TablePlan) or plan.fitted_for is None:
        raise TypeError("plan must be a calibrated plan; read a file with Plan.load")
    if plan.matches_a_run:
        raise ValueError("this plan follows a scheduler's run, which a trial does not know; calibrate again")
    model = as_model(model, pipeline_options)
    shape = model.shape or plan.fitted_for.shape
    plan.check_fits(model.schedule, model.shape, None)
    fitted = plan.fitted_for
    plan = plan.without_heads()
    like = torch.empty(0, *shape, device=model.device or default_device())
    rows = model.default_rows(shape, like.device) if max_rows is None else max_rows
    rows = check_integer("max_rows", rows, model.rows_per_sample) // model.rows_per_sample
    errors, auto_errors, traits = Trial(
        Driver(model, rows, graph=False), plan, model.conditioning, like
    ).passed(SIGNED_BATCHES)
    report = {**plan.report, **summary(errors, auto_errors)}
    shapes = [fitted.shape] if fitted.least is None else [fitted.least.shape, fitted.shape]
    return tied_to([model] * len(shapes), shapes, plan, traits, report, restarts=())
