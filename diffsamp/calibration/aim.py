"""Where each round should aim.

Regression finds the best guess of the teacher's next state, but the best input for the final sample is
a little different: slightly noisier, or with its estimate of the data moved ahead. Both offsets vary
smoothly along the run, and one Gauss–Newton step on finite differences finds them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.teacher import Teacher

KNOTS = 4
STRAIGHT = np.zeros((2, KNOTS))
RUNS = STRAIGHT.size + 2  # student runs that `best_aim` makes
# One unit of each offset is about the most over which its effect is linear.
LEVEL_UNIT, LEAD_UNIT = 0.005, 0.075


def aimed_state(teacher: Teacher, rows: Tensor, sigma: float, aim: np.ndarray, progress: float) -> Tensor:
    """The regression target for a node at level σ, `progress` of the way through the run."""
    noisier, ahead = (np.interp(progress, np.linspace(0, 1, KNOTS), knots) for knots in aim)
    state = teacher.state(sigma * (1 + LEVEL_UNIT * noisier), rows)
    if ahead == 0:
        return state
    return state + LEAD_UNIT * ahead * (teacher.denoised(0.7 * sigma, rows) - teacher.denoised(sigma, rows))


def best_aim(residuals: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    """`residuals(aim)` is (sample, element): the student's final samples less the teacher's."""
    base = residuals(STRAIGHT)
    slopes = [residuals(unit.reshape(STRAIGHT.shape)) - base for unit in np.eye(STRAIGHT.size)]
    blocks = (
        torch.stack(rows, 1).double() for rows in zip(*(t.chunk(16) for t in (base, *slopes)), strict=True)
    )
    grams = torch.cat([terms @ terms.mT for terms in blocks])
    if not grams.isfinite().all():
        return STRAIGHT
    step = torch.eye(1 + len(slopes), dtype=torch.float64)[0]
    for _ in range(6):  # reweighting turns least squares into the least mean distance
        gram = torch.tensordot((grams @ step @ step).clamp(min=1e-24).rsqrt(), grams, 1)
        # The ridge holds back offsets that gain less than a thousandth of the error a unit.
        ridge = (1e-3 * gram[0, 0] + 1e-30) * torch.eye(len(slopes))
        step[1:] = torch.linalg.solve(gram[1:, 1:] + ridge, -gram[1:, 0])
    aim = step[1:].numpy().reshape(STRAIGHT.shape)
    return aim if residuals(aim).norm(dim=1).mean() < base.norm(dim=1).mean() else STRAIGHT


def comparable(residuals: Sequence[Tensor]) -> Tensor:
    """Those of several sizes as one tensor, whose rows' lengths are in proportion to their RMS."""
    most = max(part.shape[1] for part in residuals)
    return torch.cat([F.pad(part / part.shape[1] ** 0.5, (0, most - part.shape[1])) for part in residuals])
