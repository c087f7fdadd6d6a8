"""Plans for runs that start midway, as img2img does: one for each number of calls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from diffsamp.calibration.fitting import fit_weights
from diffsamp.calibration.report import is_clear_gain, summary
from diffsamp.calibration.student import Lesson
from diffsamp.methods import make_plan
from diffsamp.methods.grids import restarted, snapped
from diffsamp.plans import TablePlan
from diffsamp.plans.bands import Bands


def fit_restarts(
    lessons: Sequence[Lesson], bands: Bands | None, nodes: np.ndarray, trust: float
) -> tuple[list[TablePlan], int]:
    """Those that beat `auto`, on grids spaced like `nodes`; and the evaluations spent on each trajectory."""
    teacher, rounds, found, spent = lessons[0].teacher, len(nodes), [], 0
    schedule = teacher.model.schedule
    # A flow pipeline's levels move with the size.
    starts = torch.stack([own.source.stock_levels(rounds)[:rounds] for own, _ in lessons]).log().mean(0).exp()
    for first, start in enumerate(starts[1:].tolist(), 1):
        if start > teacher.highest:
            continue
        levels = snapped(restarted(nodes, start, rounds - first, schedule), schedule.for_steps(rounds))
        fit = fit_weights(lessons, bands, levels[:, None], trust=trust, midway=True)
        auto = make_plan(schedule, sigmas=np.append(levels, 0))
        baseline = torch.cat([own.errors(own.solved(auto, rows, midway=True), rows) for own, rows in lessons])
        spent += 2 * len(levels)
        if is_clear_gain(fit.errors, baseline):
            found.append(replace(fit.plan, report=summary(fit.errors, baseline)))
    return found, spent
