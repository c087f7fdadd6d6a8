"""Where each round should aim.

Regression finds the best guess of the teacher's next state, but the best input for the final sample is
a little different: slightly noisier, or with its estimate of the data moved ahead. Both offsets vary
smoothly along the run, and one Gauss–Newton step on finite differences finds them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from diffsamp.calibration.teacher import Teacher

KNOTS = 4
STRAIGHT = np.zeros((2, KNOTS))
RUNS = STRAIGHT.size + 2  # student runs that `best_aim` makes
# One unit of each offset is about the most over which its effect is linear.
LEVEL_UNIT, LEAD_UNIT = 0.005, 0.075


def aimed_state(teacher: Teacher, sigma: float, aim: np.ndarray, progress: float) -> Tensor:
    """The regression target for a node at level σ, `progress` of the way through the run."""
    noisier, ahead = (np.interp(progress, np.linspace(0, 1, KNOTS), knots) for knots in aim)
    state = teacher.state(sigma * (1 + LEVEL_UNIT * noisier))
    if ahead == 0:
        return state
    return state + LEAD_UNIT * ahead * (teacher.denoised(0.7 * sigma) - teacher.denoised(sigma))


def best_aim(residuals: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    """`residuals(aim)` is (sample, element): the student's final samples less the teacher's."""
    base = residuals(STRAIGHT)
    slopes = torch.stack([residuals(unit.reshape(STRAIGHT.shape)) - base for unit in np.eye(STRAIGHT.size)])
    if not slopes.isfinite().all():
        return STRAIGHT
    step = torch.zeros(len(slopes))
    for _ in range(6):  # reweighting turns least squares into the least mean distance
        weights = (base + torch.tensordot(step, slopes, 1)).norm(dim=1, keepdim=True).clamp(min=1e-12).rsqrt()
        design, wanted = (slopes * weights).flatten(1).double(), -(base * weights).flatten().double()
        # The ridge holds back offsets that gain less than a thousandth of the error a unit.
        ridge = (1e-3 * wanted.square().sum() + 1e-30) * torch.eye(len(step))
        step = torch.linalg.solve(design @ design.T + ridge, design @ wanted).float()
    aim = step.double().numpy().reshape(STRAIGHT.shape)
    return aim if residuals(aim).norm(dim=1).mean() < base.norm(dim=1).mean() else STRAIGHT
