"""Fits a plan's weights on a given grid, at the cost of one run of that plan."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.bands import transform
from diffsamp.calibration.aim import STRAIGHT, aimed_state
from diffsamp.calibration.regression import regress
from diffsamp.calibration.teacher import Teacher
from diffsamp.engine.driver import Driver
from diffsamp.models.conditioning import select
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.predictions import to_denoised

MOST_OUTPUTS = 24  # that one round weighs; older ones are already in the state
JITTER = 3e-4  # of the noise level: about what fp16 or TF32 adds to a network's output
DIGITS = 6


class Fit(NamedTuple):
    plan: TablePlan
    error: float  # on a trajectory left out of the last regression
    residuals: Tensor  # (trajectory, element), of the final samples


def fit_weights(teacher: Teacher, levels: np.ndarray, count: int, aim: np.ndarray = STRAIGHT) -> Fit:
    """The plan with nodes `levels`, (round, node), fitted to the first `count` trajectories.

    Round by round, the teacher's next states are regressed on the student's own state and outputs,
    and the model is then evaluated where the student really is.
    """
    model, schedule, bands = teacher.model, teacher.model.schedule, teacher.bands
    rounds, nodes = levels.shape
    depth = min(rounds, max(2, MOST_OUTPUTS // nodes))
    sigmas = np.vstack([levels, np.zeros(nodes)])
    driver = Driver(model, teacher.max_rows // model.rows_per_sample)
    conditioning = select(model.conditioning, slice(count), teacher.device)
    basis = None if bands is None else transform(bands, torch.device("cpu"), torch.float32)

    def to_bands(x: Tensor) -> Tensor:
        flat = x.reshape(len(x), count, -1)
        return flat if basis is None else basis.forward(flat)

    def denoise(states: Tensor, sigma: Tensor) -> Tensor:
        alpha = schedule.alpha(sigma)
        x = alpha.float() * states
        time = schedule.seen_time(sigma[..., 0]).float().expand(nodes, count)
        inputs = x.view(nodes, count, *teacher.shape).to(teacher.device), time.to(teacher.device)
        output = driver.evaluate(*inputs, conditioning).reshape(x.shape).cpu()
        return to_denoised(model.prediction, x, output, sigma, alpha).float()

    sigma_by_round = torch.from_numpy(sigmas)[..., None, None]
    start = schedule.start_scale(sigma_by_round[0]) / schedule.alpha(sigma_by_round[0])
    states = start.float() * teacher.noise[:count].reshape(count, -1)
    band = torch.zeros(states.shape[-1], dtype=torch.int32) if basis is None else basis.band
    table = np.zeros((rounds, int(band.max()) + 1, nodes, 1 + depth * nodes))

    def as_plan() -> TablePlan:
        columns = table[:, 0] if bands is None else table
        weights = columns[..., 1:].reshape(*columns.shape[:-1], depth, nodes)
        return TablePlan(sigmas, columns[..., 0], weights, DENOISED, bands=bands)

    outputs: list[Tensor] = []
    for index in range(rounds):
        outputs = [to_bands(denoise(states, sigma_by_round[index])), *outputs[: depth - 1]]
        features = torch.cat([to_bands(states[:1]), *outputs])
        if not features.isfinite().all():
            return Fit(as_plan(), np.inf, torch.full_like(states[0], torch.inf))
        # Only the noise prediction's rounding grows with σ.
        spread = torch.from_numpy(sigmas[index::-1][:depth].ravel())
        spread = spread if model.prediction in ("epsilon", "score") else spread.clamp(max=teacher.scale)
        wanted = [teacher.samples]
        if index < rounds - 1:
            wanted = [
                aimed_state(teacher, sigma, aim, index / max(1, rounds - 2)) for sigma in sigmas[index + 1]
            ]
        targets = to_bands(torch.stack([state[:count] for state in wanted]))
        weights, error = regress(features, targets, band, JITTER * torch.cat([spread.new_zeros(1), spread]))
        # Rounded here, so that the stored plan is the one that later rounds were fitted to.
        rounded = np.char.mod(f"%.{DIGITS}g", weights.numpy()).astype(float)
        table[index, :, : len(wanted), : len(features)] = rounded
        states = torch.einsum("etf,fbe->tbe", torch.from_numpy(rounded).float()[band], features).contiguous()
        states = states if basis is None else basis.inverse(states)
    return Fit(as_plan(), error, states[0] - teacher.samples[:count].reshape(count, -1))
