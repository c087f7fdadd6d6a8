"""Fits a plan's weights on a given grid, at the cost of one run of that plan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.aim import STRAIGHT, aimed_state
from diffsamp.calibration.regression import folds_of, regress
from diffsamp.calibration.teacher import Teacher
from diffsamp.engine import State, step
from diffsamp.engine.binding import tabulate
from diffsamp.engine.driver import Driver
from diffsamp.engine.frame import Frame
from diffsamp.models.base import per_row
from diffsamp.models.conditioning import placed, select
from diffsamp.models.modes import evaluating
from diffsamp.plans import DENOISED, Rounds, TablePlan
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import to_denoised
from diffsamp.support.devices import HOST

MOST_OUTPUTS = 24  # that one round weighs; older ones are already in the state
JITTER = 3e-4  # of the noise level: about what fp16 or TF32 adds to a network's output
DIGITS = 6
UNSCALED = NoiseSchedule.edm()  # the student's states are data + σ·noise, whatever the model's scale


class Fit(NamedTuple):
    plan: TablePlan
    residuals: Tensor  # (trajectory, element), of final samples made with weights that did not see them
    trail: Sequence[Tensor] = ()  # as `Run.trail`

    @property
    def errors(self) -> Tensor:
        return self.residuals.square().mean(1).sqrt()


def fit_weights(teacher: Teacher, levels: np.ndarray, count: int, aim: np.ndarray = STRAIGHT) -> Fit:
    """The plan with nodes `levels`, (round, node), fitted to the first `count` trajectories.

    Round by round, the teacher's next states are regressed on the student's own state and outputs,
    and the model is then evaluated where the student really is. Each trajectory moves by weights that
    were fitted without it, so its errors are those that a new sample would meet.
    """
    model, schedule, bands = teacher.model, teacher.model.schedule, teacher.bands
    rounds, nodes = levels.shape
    depth = min(rounds, max(2, MOST_OUTPUTS // nodes))
    sigmas = np.vstack([levels, np.zeros(nodes)])
    driver = Driver(model, teacher.max_rows // model.rows_per_sample)
    call = driver.caller(placed(select(model.conditioning, slice(count)), teacher.device), count)
    basis = None if bands is None else bands.transform(HOST, torch.float32)
    frame = Frame(teacher.shape, nodes, basis, torch.float32)

    def to_bands(rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, count, math.prod(teacher.shape))
        return flat if basis is None else basis.forward(flat)

    def denoise(states: Tensor, levels: Tensor) -> Tensor:
        sigma = per_row(levels.repeat_interleave(count), states)
        alpha = schedule.alpha(sigma)
        x, time = alpha.float() * states, schedule.seen_time(sigma.flatten()).float()
        with evaluating(model.sources()):
            output = call(x.to(teacher.device, copy=True), time.to(teacher.device)).cpu()
        return to_denoised(model.prediction, x, output, sigma, alpha).float()

    sigma_by_round = torch.from_numpy(sigmas)
    start = (schedule.start_scale(sigma_by_round[0]) / schedule.alpha(sigma_by_round[0])).float()
    states = torch.cat([scale * teacher.noise[:count] for scale in start])
    state = State(frame.enter(states))
    band = torch.zeros(math.prod(teacher.shape), dtype=torch.int32) if basis is None else basis.band
    table = np.zeros((rounds, int(band.max()) + 1, nodes, 1 + depth * nodes))

    def as_plan() -> TablePlan:
        columns = table[:, 0] if bands is None else table
        weights = columns[..., 1:].reshape(*columns.shape[:-1], depth, nodes)
        return TablePlan(sigmas, columns[..., 0], weights, DENOISED, bands=bands)

    def advanced(state: State, outputs: Tensor, weights: Tensor) -> State:
        """By each fold's own weights."""
        padded = F.pad(weights, (0, table.shape[-1] - weights.shape[-1], 0, nodes - weights.shape[-2]))
        carry, rest = padded[..., 0], padded[..., 1:].unflatten(-1, (depth, nodes))
        ones = torch.ones_like(carry)  # in the student's units, a step does not depend on its levels
        numbers = tabulate(
            Rounds(ones, ones, carry, rest, 0 * ones), ones[:, 0, 0], DENOISED, UNSCALED, "sample"
        )
        rows, fold = torch.empty_like(states), folds_of(count).repeat(nodes)
        for index, own in enumerate(numbers.float()):
            moved = step(frame.row(own), state, outputs)
            rows[fold == index] = frame.leave(moved.x, torch.float32)[fold == index]
        return State(frame.enter(rows), moved.history)

    outputs: list[Tensor] = []
    for index in range(rounds):
        denoised = denoise(states, sigma_by_round[index])
        outputs = [to_bands(denoised), *outputs[: depth - 1]]
        features = torch.cat([to_bands(states[:count]), *outputs])
        if not features.isfinite().all():
            return Fit(as_plan(), torch.full_like(features[0], torch.inf))
        # Only the noise prediction's rounding grows with σ.
        spread = torch.from_numpy(sigmas[index::-1][:depth].ravel())
        spread = spread if model.prediction in ("epsilon", "score") else spread.clamp(max=teacher.scale)
        wanted = [teacher.samples]
        if index < rounds - 1:
            wanted = [
                aimed_state(teacher, sigma, aim, index / max(1, rounds - 2)) for sigma in sigmas[index + 1]
            ]
        targets = to_bands(torch.stack([each[:count] for each in wanted]))
        weights = regress(features, targets, band, JITTER * torch.cat([spread.new_zeros(1), spread]))
        rounded = np.char.mod(f"%.{DIGITS}g", weights[0].numpy()).astype(float)
        table[index, :, : len(wanted), : len(features)] = rounded
        state = advanced(state, frame.enter(denoised), weights[1:])
        states = frame.leave(state.x, torch.float32)
    residuals = (model.decode(states[:count]) - teacher.samples[:count]).reshape(count, -1)
    return Fit(as_plan(), residuals, frame.trail(state))
