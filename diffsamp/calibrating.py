"""`calibrate`, for a model or a pipeline."""

from collections.abc import Sequence
from typing import Any

from diffsamp.calibration import BUDGET, MOST_PROCESSORS, MOST_ROUNDS, TRIALS, Teacher, fit_plan, make_teacher
from diffsamp.loading import as_model
from diffsamp.plans import TablePlan
from diffsamp.support.errors import check_integer


def calibrate(
    model: Any,
    rounds: int = 10,
    processors: int = 1,
    *,
    shape: Sequence[int] | None = None,
    budget: int = BUDGET,
    trials: int = TRIALS,
    teacher: Teacher | None = None,
    seed: int = 0,
    max_rows: int | None = None,
    progress: bool = True,
    **pipeline_options: Any,
) -> TablePlan:
    """The most accurate plan found for `model` in `rounds` rounds of at most `processors` evaluations.

    `plan.report` gives its error and `auto`'s on trajectories that neither the fit nor the search saw.
    Unless the fit clearly wins there, the plan returned is `auto`'s.

    Args:
        model: a model, whose rows of conditioning are used in turn; or a diffusers pipeline, with
            `prompts` and its call options as further arguments.
        shape: of one sample, for a model that does not know it.
        budget: the most model evaluations, the teacher's and guidance's second rows included.
        trials: the most trial fits. From 10 on, ten go to the aim and the rest to the grid.
        teacher: from `make_teacher`, to share its cost between plans.
    """
    check_integer("rounds", rounds, 1, MOST_ROUNDS)
    check_integer("processors", processors, 1, MOST_PROCESSORS)
    check_integer("trials", trials)
    model = as_model(model, pipeline_options)
    if teacher is None:
        teacher = make_teacher(model, budget, shape, seed=seed, max_rows=max_rows, progress=progress)
    elif teacher.source is not model:
        raise ValueError("this teacher was made for another model")
    return fit_plan(teacher, rounds, processors, budget, trials, progress)
