"""A peer for calibration, in the style of Bespoke Non-Stationary solvers (Shaul et al., 2024).

A general multistep solver and its grid start from the best classic one, and descend on the log of the mean
squared error by backpropagation through the run.
"""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration import Teacher
from diffsamp.calibration.polish import WITH_BACKWARD
from diffsamp.methods import make_plan
from diffsamp.methods.grids import GRIDS, snapped
from diffsamp.models.base import Model
from diffsamp.plans import DENOISED, TablePlan

TEACHER_STEPS, TEACHER_SHARE, MOST_TRAJECTORIES = 32, 0.25, 2048
SCREENED, STEPS, RATE, SCALING = 8, 150, 0.03, 0.1


def backpropagated(model: Model, rounds: int, budget: int, seed: int = 0) -> TablePlan:
    left = budget // model.rows_per_sample
    count = int(np.clip(TEACHER_SHARE * left // (TEACHER_STEPS + 1), SCREENED, MOST_TRAJECTORIES))
    teacher, schedule, few = (
        Teacher(model, count, steps=TEACHER_STEPS, seed=seed),
        model.schedule,
        torch.arange(SCREENED),
    )
    teacher.store.want(False)
    starts = [
        make_plan(schedule.for_steps(rounds), "unipc", rounds, grid=grid, order=order)
        for grid, order in product(GRIDS, (1, 2, 3))
    ]
    start = min(starts, key=lambda plan: float(teacher.errors(teacher.solved(plan, few), few).mean()))
    assert isinstance(start, TablePlan)
    left -= count * (TEACHER_STEPS + 1) + len(starts) * SCREENED * rounds
    batch = max(4, left // (STEPS * WITH_BACKWARD * rounds))

    first = torch.from_numpy(start.levels()[:-1])
    older = F.pad(start.weights[:, 0, 1:, 0], (0, rounds))[:, : rounds - 1].clone().requires_grad_()
    moves, scales = (
        torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in (rounds, (rounds, 2))
    )

    def tables() -> tuple[Tensor, Tensor, Tensor]:
        """As changes from DDIM's, which move with the grid."""
        levels = (first * moves.exp()).clamp(schedule.sigma_min, schedule.sigma_max)
        levels = levels + (torch.from_numpy(snapped(levels.detach().numpy(), schedule)) - levels).detach()
        ratio = F.pad(levels[1:], (0, 1)) / levels
        carry = ratio + SCALING * scales[:, 0] * ratio.where(ratio > 0, 1 / (1 + levels))
        newest = 1 - carry - older.sum(1) + SCALING * scales[:, 1]
        return F.pad(levels, (0, 1)), carry, torch.cat([newest[:, None], older], 1)

    steps = max(1, left // (batch * WITH_BACKWARD * rounds))
    optimizer, generator = torch.optim.Adam([older, moves, scales], RATE), torch.Generator().manual_seed(seed)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    known = torch.arange(rounds - 1) < torch.arange(rounds)[:, None]
    with torch.enable_grad():
        for _ in range(steps):
            rows = torch.randint(count, (batch,), generator=generator)
            levels, carry, weights = (table.to(teacher.device, torch.float32) for table in tables())
            x = (
                teacher.noise[rows].to(teacher.device)
                * schedule.start_scale(levels[0])
                / schedule.alpha(levels[0])
            )
            outputs: list[Tensor] = []
            for index in range(rounds):
                outputs.insert(0, teacher.model.denoise(x, levels[index], teacher.conditioning(rows)))
                x = carry[index] * x + torch.tensordot(weights[index, : index + 1], torch.stack(outputs), 1)
            loss = teacher.errors(x.cpu(), rows).log().mean()
            older.grad, moves.grad, scales.grad = (
                grad.nan_to_num(0, 0, 0) for grad in torch.autograd.grad(loss, [older, moves, scales])
            )
            older.grad *= known
            torch.nn.utils.clip_grad_norm_([older, moves, scales], 1.0)
            optimizer.step()
            rates.step()
    return TablePlan.sequential(*tables(), DENOISED)
