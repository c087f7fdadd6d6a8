"""Damped Gauss–Newton over the logarithms of the constants, with real model calls in the loop.

Samples move nearly linearly with the constants. So one run for each constant gives a model of every
sample's error, in which a step is found at no further cost. A step is kept if real runs confirm it.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffsamp.methods.constants import Constants, Tuning, relative_length

from .cases import Case

NAMES = Constants._fields
NUDGE = 0.08  # large enough to see past a network's jitter in time
PULL = 0.003  # toward the start, so that constants which no case feels stay put
DAMPINGS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
MANY_SAMPLES, SMOOTH_SHARE = 64, 0.93
# Exponents and floors need no power of the length.
FIXED = ("end_power", "mean", "sharp_power", "forgetting", "roughness_tilt", "smoothness", "jitter")


def tuning_at(point: Tensor) -> Tuning:
    """A point has a row for each constant: its logarithm, and its power of the length."""
    return {name: (math.exp(log), power) for name, (log, power) in zip(NAMES, point.tolist(), strict=True)}


def _slopes(case: Case, point: Tensor, residuals: Tensor, nudge: float) -> Tensor:
    """(sample, constant, element)."""
    moves = nudge * torch.eye(len(NAMES))[..., None] * torch.tensor([1, 0])
    return torch.stack([case.residuals(tuning_at(point + move)) - residuals for move in moves], 1) / nudge


def _linear_model(residuals: Tensor, slopes: Tensor) -> Tensor:
    """Each sample's Gram matrix, from which its error after any move follows."""
    terms = torch.cat([residuals[:, None], slopes], 1)
    if len(terms) >= MANY_SAMPLES:  # a sample that changes mode has no slope worth following
        largest = terms.norm(dim=2).amax(1)
        terms = terms[largest <= largest.quantile(SMOOTH_SHARE)]
        terms *= residuals.norm(dim=1).mean() / terms[:, 0].norm(dim=1).mean()
    return terms @ terms.mT


def _best_move(models: dict[Case, Tensor], travelled: Tensor, damping: float) -> Tensor:
    def effect(steps: int) -> Tensor:
        lengths = [0 if name in FIXED else math.log(relative_length(name, steps)) for name in NAMES]
        return torch.cat([move.new_ones(1), move[:, 0] + move[:, 1] * move.new_tensor(lengths)])

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = PULL * (travelled + move).square().sum() + damping * move.square().sum()
        effects = {steps: effect(steps) for steps in {case.steps for case in models}}
        for case, grams in models.items():
            total = total + case.loss((grams @ effects[case.steps] @ effects[case.steps]).sqrt().mean())
        total.backward()
        return total

    move = torch.zeros_like(travelled, requires_grad=True)
    optimizer = torch.optim.LBFGS([move], max_iter=30, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    return move.detach()


def search(
    cases: Sequence[Case], tuning: Tuning, iterations: int
) -> Iterator[tuple[Tuning, dict[Case, float]]]:
    """The best constants and each case's error, at the start and after each iteration."""

    def measure(point: Tensor) -> tuple[float, dict[Case, Tensor]]:
        found = {case: case.residuals(tuning_at(point)) for case in cases}
        loss = sum(float(case.loss(rows.norm(dim=1).mean())) for case, rows in found.items())
        return loss + PULL * float((point - start).square().sum()), found

    start = point = torch.tensor([[math.log(tuning[n][0]), tuning[n][1]] for n in NAMES], dtype=torch.float64)
    (loss, residuals), slopes = measure(point), {}
    for iteration in range(iterations + 1):
        yield tuning_at(point), {case: float(rows.norm(dim=1).mean()) for case, rows in residuals.items()}
        if iteration == iterations:
            return
        for case in cases:
            if iteration % case.refresh == 0:
                slopes[case] = _slopes(case, point, residuals[case], NUDGE * (-1) ** iteration)
        models = {case: _linear_model(residuals[case], slopes[case]) for case in cases}
        for damping in DAMPINGS:
            tried = point + _best_move(models, point - start, damping)
            if (found := measure(tried))[0] < loss:
                point, (loss, residuals) = tried, found
                break
