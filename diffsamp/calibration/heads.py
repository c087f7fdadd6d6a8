"""Ridge regression from a last layer's input, in this round and the one before, to what the weights miss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.regression import FOLDS, importance_of
from diffsamp.calibration.site import Site
from diffsamp.plans.refinement import Heads

RIDGES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)  # over the features' mean variance
BLOCK = 2**24  # numbers in the patches that are made at once
LEAST_GAIN = 0.99  # of the error, out of fold, for a head to be kept


class HeadFitter:
    """Fits round after round. A sample's correction comes from the head fitted without its fold."""

    def __init__(self, site: Site, rounds: int, fold: Tensor):
        self.site, self._fold, self._before = site, fold, list[Tensor]()
        self._weights = torch.zeros(rounds, 2, site.outputs, site.readout.features[0], *site.window)
        self._bias, self._round = torch.zeros(rounds, 2, site.outputs), 0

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

        def solve(moments: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
            gram = moments[:count, :count].clone()
            gram.diagonal()[:-1] += ridge * variance + 1e-30
            factor, failed = torch.linalg.cholesky_ex(gram)
            found = torch.cholesky_solve(moments[:count, count:], factor).float() * (
                math.nan if failed else 1
            )
            weights = found[:-1].T.reshape(self.site.outputs, len(ages), *self._weights.shape[3:])
            return weights.transpose(0, 1), found[-1] - centre @ found[:-1]

        best, chosen, least = torch.zeros_like(missed), None, LEAST_GAIN * missed.norm(dim=1).mean()
        before = torch.tensor(math.inf)
        for ridge in RIDGES:
            found = torch.zeros_like(missed)
            for fold in self._fold.unique().tolist():
                rows = self._fold == fold
                found[rows] = self._predict(*solve(total - sums[fold], ridge), [age[rows] for age in ages])
            if not (error := (missed - found).norm(dim=1).mean()) < before:
                break
            before = error
            if error < least:
                best, chosen, least = found, ridge, LEAST_GAIN * error
        if chosen is not None:
            weights, bias = solve(total, chosen)
            self._bias[index, 0] = scale * bias
            for age, own in enumerate(weights):
                self._weights[index - age, age] = scale * own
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
            columns = columns.double() if columns.numel() * width < 2**31 else columns
            total += columns.T @ columns
        return total

    def _predict(self, weights: Tensor, bias: Tensor, ages: list[Tensor]) -> Tensor:
        both = F.pad(weights, [0, 0] * (weights.ndim - 1) + [0, 2 - len(ages)]).flatten(0, 1)
        biases = F.pad(bias, (0, len(bias)))
        return torch.stack(
            [self.site.readout(both, biases, own)[:, age] for age, own in enumerate(ages)]
        ).sum(0)
