"""Ridge regression from a last layer's input, in this round and the one before, to what the weights miss."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.regression import FOLDS, importance_of
from diffsamp.calibration.site import Site
from diffsamp.plans.refinement import Heads

RIDGES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)  # over the features' mean variance
BLOCK = 2**24  # numbers in the patches that are made at once
LEAST_GAIN = 0.99  # of the error, out of fold, for a head to be kept
SMALL_SAMPLE = 256  # numbers; such samples gain most from heads, which have few numbers to learn from there


class HeadMoments(NamedTuple):
    """Of one round."""

    gram: Tensor  # of a typical position's (features, 1)
    centre: Tensor  # which was taken from the features
    missed: float  # RMS, in the stored head's units


def _unpacked(solution: Tensor, centre: Tensor, each: torch.Size) -> tuple[Tensor, Tensor]:
    """Weights (age, output, *`each`) and a bias, from (centred features and 1, output)."""
    weights = solution[:-1].T.reshape(solution.shape[1], -1, *each)
    return weights.transpose(0, 1), solution[-1] - centre @ solution[:-1]


def add_head(weights: Tensor, bias: Tensor, index: int, solution: Tensor, centre: Tensor) -> None:
    """To that round of (round, age, output, ...), where a head is stored with the features that it reads."""
    by_age, own_bias = _unpacked(solution, centre, weights.shape[3:])
    bias[index, 0] += own_bias
    for age, own in enumerate(by_age):
        weights[index - age, age] += own


class HeadFitter:
    """Fits round after round. A sample's correction comes from the head fitted without its fold."""

    def __init__(self, site: Site, rounds: int, fold: Tensor):
        self.site, self._fold, self._before = site, fold, list[Tensor]()
        self._weights = torch.zeros(rounds, 2, site.outputs, site.readout.features[0], *site.window)
        self._bias, self._round = torch.zeros(rounds, 2, site.outputs), 0
        # By round. None are kept for large samples, where a polish only adds noise to heads.
        self.moments: dict[int, HeadMoments] = {}

    def result(self) -> Heads | None:
        readout, weights, bias = self.site.readout, self._weights.flatten(1, 2), self._bias.flatten(1)
        return (
            Heads(self.site.layer, readout.features, readout.places, weights, bias) if weights.any() else None
        )

    def fit(self, features: Tensor, missed: Tensor, scale: float) -> Tensor:
        """The corrections for `missed`, both (sample, element). The stored head gives `scale` times these."""
        ages, index = [features, *self._before], self._round
        self._before, self._round = [features], index + 1
        if not missed.any():
            return missed
        importance = importance_of(missed.norm(dim=1))
        centre = torch.stack(
            [age.unflatten(1, (self.site.readout.features[0], -1)).mean((0, 2)) for age in ages]
        )
        centre = centre.repeat_interleave(math.prod(self.site.window), 1).flatten()
        sums = torch.stack([self._moments(ages, centre, missed, importance, fold) for fold in range(FOLDS)])
        total, count = sums.sum(0), len(centre) + 1
        variance = total.diagonal()[: count - 1].mean()

        def solve(moments: Tensor, ridge: float) -> Tensor:
            gram = moments[:count, :count].clone()
            gram.diagonal()[:-1] += ridge * variance + 1e-30
            factor, failed = torch.linalg.cholesky_ex(gram)
            return torch.cholesky_solve(moments[:count, count:], factor).float() * (math.nan if failed else 1)

        best, chosen, least = torch.zeros_like(missed), None, LEAST_GAIN * missed.norm(dim=1).mean()
        before = torch.tensor(math.inf)
        for ridge in RIDGES:
            found = torch.zeros_like(missed)
            for fold in self._fold.unique().tolist():
                rows = self._fold == fold
                found[rows] = self._predict(
                    *_unpacked(solve(total - sums[fold], ridge), centre, self._weights.shape[3:]),
                    [age[rows] for age in ages],
                )
            if not (error := (missed - found).norm(dim=1).mean()) < before:
                break
            before = error
            if error < least:
                best, chosen, least = found, ridge, LEAST_GAIN * error
        if chosen is not None:
            add_head(self._weights, self._bias, index, scale * solve(total, chosen), centre)
        if missed.shape[1] <= SMALL_SAMPLE:
            left = float((missed - best).square().mean(1) @ importance / importance.sum()) ** 0.5
            gram = total[:count, :count] / total[count - 1, count - 1]
            self.moments[index] = HeadMoments(gram, centre, scale * left)
        return best

    def _moments(
        self, ages: list[Tensor], centre: Tensor, missed: Tensor, importance: Tensor, fold: int
    ) -> Tensor:
        """Of (features, 1, targets), over one fold's positions."""
        site, width = self.site, len(centre) + 1 + self.site.outputs
        positions, total = (
            math.prod(site.readout.features[1:]),
            torch.zeros(width, width, dtype=torch.float64),
        )
        for rows in (self._fold == fold).nonzero()[:, 0].split(max(1, BLOCK // (positions * width))):
            cells = missed.new_zeros(len(rows), site.outputs * positions)
            cells[:, site.readout.places] = missed[rows]
            inputs = F.pad(
                torch.cat([site.patches(age[rows]) for age in ages], 2) - centre, (0, 1), value=1.0
            )
            columns = torch.cat([inputs, cells.unflatten(1, (site.outputs, positions)).mT], 2)
            columns = (columns * importance[rows, None, None].sqrt()).flatten(0, 1)
            # Few positions need the least ridge, which is below float32's rounding.
            block = (columns.double() if columns.numel() * width < 2**31 else columns).numpy()
            total += torch.from_numpy(block.T @ block)  # NumPy computes only one triangle
        return total

    def _predict(self, weights: Tensor, bias: Tensor, ages: list[Tensor]) -> Tensor:
        both = F.pad(weights, [0, 0] * (weights.ndim - 1) + [0, 2 - len(ages)]).flatten(0, 1)
        biases = F.pad(bias, (0, len(bias)))
        return torch.stack(
            [self.site.readout(both, biases, own)[:, age] for age, own in enumerate(ages)]
        ).sum(0)
