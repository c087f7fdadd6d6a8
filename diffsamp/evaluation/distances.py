"""Distances between the distributions that two sets of samples come from."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.evaluation.features import enough_side, features
from diffsamp.evaluation.metrics import resamples
from diffsamp.support.pictures import is_image
from diffsamp.support.seeds import randn

DIRECTIONS, RESAMPLES = 128, 200


def frechet(first: Tensor, second: Tensor) -> float:
    """The squared Wasserstein distance between Gaussians fitted to two sets of rows, as in FID.

    Singular values of the factors take the place of a matrix root, which fails with fewer rows than columns.
    """
    sets = first.double(), second.double()
    a, b = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in sets)
    if min(len(a), len(b)) > a.shape[1]:
        a, b = (torch.linalg.qr(factor, mode="r").R for factor in (a, b))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float((sets[0].mean(0) - sets[1].mean(0)).square().sum() + spread))


def wasserstein(first: Tensor, second: Tensor) -> float:
    """The RMS over columns of the Wasserstein-2 distance along each, for equally many rows."""
    # NumPy sorts whole rows ten times as quickly as PyTorch does columns.
    ours, theirs = (np.sort(rows.T.contiguous().numpy()) for rows in (first, second))
    return float(np.sqrt(np.square(ours - theirs).mean()))


def projections(samples: Tensor) -> Tensor:
    """On fixed random directions, which make `wasserstein` the sliced distance."""
    rows = samples.cpu().reshape(len(samples), -1)
    return rows @ torch.nn.functional.normalize(randn((DIRECTIONS, rows.shape[1]), 0)).T.to(rows)


class Measure(NamedTuple):
    name: str
    describe: Callable[[Tensor], Tensor]  # samples → rows
    distance: Callable[[Tensor, Tensor], float]

    def resampled(self, rows: Tensor, wanted: Tensor) -> Tensor:
        """The distance, and then the same on bootstrap draws. Rows are paired, and draws always the same."""
        found = [self.distance(rows[draw], wanted[draw]) for draw in resamples(len(rows), RESAMPLES)]
        return torch.tensor(found).clamp(min=1e-30)  # so that ratios are defined


def measure_for(reference: Tensor) -> Measure:
    """Fréchet on DINOv2 features for pictures, and sliced Wasserstein for all else."""
    shape = tuple(reference.shape[1:])
    if not is_image(shape):
        return Measure("sliced Wasserstein", projections, wasserstein)
    # Pictures such as galaxies' have a range of their own.
    values = reference.flatten().sort().values
    low, high = float(values[len(values) // 1000]), float(values[-1 - len(values) // 1000])
    seen = partial(features, side=enough_side(shape))
    return Measure("Fréchet", lambda samples: seen(2 * (samples - low) / (high - low or 1) - 1), frechet)


def interval(resampled: Tensor) -> Tensor:
    """The value and a 95% interval. Resampling inflates a distance, so only the draws' spread is used."""
    value, draws = resampled[0], resampled[1:]
    middle, low, high = draws.quantile(draws.new_tensor([0.5, 0.025, 0.975]))
    return value * torch.stack([middle, low, high]) / middle
