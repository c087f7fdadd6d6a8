"""Exact output distributions on Gaussian targets, from a plan's own weights."""

import numpy as np
import torch
from torch import Tensor

from diffsamp.models.analytic import Gaussian
from diffsamp.plans import Plan
from diffsamp.seeds import sample_keys

BLOCK = 256


def exact_variances(plan: Plan, target: Gaussian, schedules: int = 1, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The variances of a sequential plan's output, and those of the target at the plan's final level.

    Both are shaped (schedule, principal axis). Schedule i is the one that sample i gets from `seed`.
    Given the schedule, the run is linear, so it is enough to follow one covariance along each axis:
    that of the state and the stored outputs.
    """
    if plan.processors != 1 or target.mean.any():
        raise ValueError("exact variances need a sequential plan and a Gaussian of mean zero")
    keys, schedule = sample_keys(seed, range(schedules)), target.schedule
    variances, axis = target.variances.unique(return_inverse=True)
    first = plan.at(np.zeros((1, 1), dtype=np.int64), keys).sigma[0]
    covariance = variances.new_zeros(plan.depth, plan.depth, schedules, len(variances))
    covariance[0, 0] = (plan.start_scale(schedule, first) / schedule.alpha(first)) ** 2
    for low in range(0, plan.rounds, BLOCK):
        rounds = plan.at(np.arange(low, min(low + BLOCK, plan.rounds))[:, None], keys)
        for sigma, _, carry, weights, noise in zip(*rounds, strict=True):
            stored = (plan.basis[0] * variances + plan.basis[1] * sigma) / (variances + sigma**2)
            by_age = weights[:, 0].transpose(0, 1)
            for _ in range(2):  # the update acts on the rows, and then on the columns
                state = (carry + by_age[0] * stored) * covariance[0] + (
                    by_age[1:, None] * covariance[1:]
                ).sum(0)
                rows = [state[None], stored * covariance[:1], covariance[1:]]
                covariance = torch.cat(rows)[: plan.depth].transpose(0, 1)
            covariance[0, 0] += noise**2
    final = rounds.next_sigma[-1]
    output = covariance[0, 0] * schedule.alpha(final) ** 2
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
