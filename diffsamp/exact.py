"""Exact output distributions on Gaussian targets, from a plan's own weights."""

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine import Binding, State, step
from diffsamp.engine.frame import Frame
from diffsamp.engine.step import Row
from diffsamp.models.analytic import Gaussian
from diffsamp.plans import Plan
from diffsamp.plans.path import Blend
from diffsamp.support.devices import HOST
from diffsamp.support.seeds import sample_keys
from diffsamp_kernels.layout import SIGMA

BLOCK = 256


def _stepped(row: Row, gain: Tensor, terms: Tensor) -> Tensor:
    """The state and the stored outputs, along the first dimension, after a round without noise."""
    state = step(row, State(terms[0], tuple(terms[1:])), gain * terms[0])
    return torch.stack([state.x, *state.history])


def exact_variances(plan: Plan, target: Gaussian, schedules: int = 1, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The variances of a sequential plan's output, and those of the target at the plan's final level.

    Both are shaped (schedule, principal axis). Schedule i is the one that sample i gets from `seed`.
    Given the schedule, the run is linear, so it is enough to follow one covariance along each axis:
    that of the state, the stored outputs, and the pieces of noise that a later round weighs again.
    """
    if plan.processors != 1 or plan.bands or target.mean.any():
        raise ValueError("exact variances need a sequential plan without bands, and a Gaussian of mean zero")
    keys, schedule = sample_keys(seed, range(schedules)), target.schedule
    variances, axis = target.variances.unique(return_inverse=True)
    binding = Binding(plan, schedule, "sample", BLOCK)
    frame, done = Frame(variances.shape, 1, None, torch.float64), 0
    covariance = variances.new_zeros(plan.depth, plan.depth, schedules, len(variances))
    shared: dict[int, Tensor] = {}  # by piece, its covariance with the state and the stored outputs
    while done < plan.rounds:
        table, start_scale = binding.block(done, keys, HOST, torch.float64)
        if not done:
            covariance[0, 0] = start_scale.T**2
        for numbers in table:
            row, sigma = frame.row(numbers), numbers[0, :, SIGMA, None]
            gain = variances / (variances + sigma**2) / schedule.alpha(sigma)
            for _ in range(2):  # the step acts on the rows, and then on the columns
                covariance = _stepped(row, gain, covariance).transpose(0, 1)
            earlier, shared = shared, {}
            blend = Blend(done) if plan.path is None else plan.path.blends[done]
            for piece, weight in zip(blend.pieces, blend.weights, strict=True):
                shared[piece] = torch.zeros_like(covariance[0])
                if piece in earlier:
                    shared[piece] = _stepped(row, gain, earlier[piece])
                    covariance[0] += row.noise * weight * shared[piece]
                    covariance[:, 0] += row.noise * weight * shared[piece]
                shared[piece][0] += row.noise * weight
            covariance[0, 0] += row.noise**2
            done += 1
    output, final = covariance[0, 0], plan.at(np.array([[plan.rounds - 1]]), keys).next_sigma[0]
    wanted = (variances + final**2) * plan.output_alpha(schedule, final) ** 2
    return output[:, axis], wanted.expand_as(output)[:, axis]


def gaussian_kl(wanted: Tensor, output: Tensor) -> Tensor:
    """KL(N(0, wanted) ‖ N(0, output)) for diagonal variances along the last dimension."""
    excess = wanted / output - 1
    return 0.5 * (excess - excess.log1p()).sum(-1)


def exact_kl(plan: Plan, target: Gaussian, schedules: int = 256, seed: int = 0) -> Tensor:
    """KL(target at the final level ‖ output) for each schedule."""
    output, wanted = exact_variances(plan, target, schedules, seed)
    return gaussian_kl(wanted, output)
