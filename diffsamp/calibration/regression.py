"""Least squares for one round's weights, band by band, guarded by cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FOLDS = 12
REWEIGHTINGS = 2
TRUST = torch.linspace(0, 1, 6, dtype=torch.float64)  # in a band's own weights over the pooled ones


def folds_of(samples: int) -> Tensor:
    return torch.arange(samples) % FOLDS


def importance_of(errors: Tensor) -> Tensor:
    """Error is a mean of RMS distances, in which the rare sample that changes mode counts for less."""
    errors = errors.clamp(min=1e-15)
    return errors.median() / errors.clamp(min=0.1 * float(errors.median()))


def grams_of(columns: Sequence[Tensor], members: Sequence[Tensor], jitter: Tensor) -> Tensor:
    """(sample, band, column, column), from columns (sample, coefficient) and each band's `members`.

    The first columns are taken to carry independent noise of size `jitter`, so that the weights do not lean
    on their last digits.
    """
    grams = []
    for inside in members:
        block = torch.stack([column[:, inside] for column in columns], 1).double()
        gram = block @ block.mT
        gram.diagonal(0, 1, 2)[:, : len(jitter)] += len(inside) * jitter**2
        grams.append(gram)
    return torch.stack(grams, 1) / columns[0].shape[1]


class Moments(NamedTuple):
    """Of a typical sample, in one round."""

    features: Tensor  # (band, feature, feature)
    missed: Tensor  # (band, target): the squared error that is left


def regress(gram: Tensor, count: int, fold: Tensor) -> tuple[Tensor, Moments]:
    """Weights (fit, band, target, feature), where the first `count` columns of `gram` are features.

    The first fit is to all samples; the rest leave out a fold.
    """
    inputs, cross = gram[..., :count, :count], gram[..., :count, count:]
    energy = gram[..., count:, count:].diagonal(0, -2, -1)

    def squared_error(weights: Tensor) -> Tensor:
        return energy + (weights * (inputs @ weights - 2 * cross)).sum(-2)

    importance = torch.ones(len(gram), dtype=torch.float64)
    for _ in range(1 + REWEIGHTINGS):
        sums = gram.new_zeros(FOLDS, *gram.shape[1:]).index_add(
            0, fold, gram * importance[:, None, None, None]
        )
        total = sums.sum(0, keepdim=True)
        folds = torch.cat([total, total - sums])
        own, pooled = _solve(folds, count), _solve(folds.sum(1, keepdim=True), count)
        # A low band has few coefficients to learn from, so it leans on the others.
        losses = [torch.tensordot(importance, squared_error(pooled.lerp(own, t)[1 + fold]), 1) for t in TRUST]
        weights = pooled.lerp(own, TRUST[torch.stack(losses).argmin(0)][:, None])
        missed = squared_error(weights[1 + fold]).clamp(min=0)
        importance = importance_of(missed.sum(1).mean(-1).sqrt())
    shares = importance / importance.sum()
    return weights.mT, Moments(torch.tensordot(shares, inputs, 1), torch.tensordot(shares, missed, 1))


def _solve(gram: Tensor, count: int) -> Tensor:
    scale = gram.diagonal(0, -2, -1)[..., :count, None].clamp(min=1e-30).rsqrt()
    inputs = scale * gram[..., :count, :count] * scale.mT + 1e-12 * torch.eye(count, dtype=gram.dtype)
    return scale * torch.linalg.solve(inputs, scale * gram[..., :count, count:])
