"""Least squares for one round's weights, band by band, guarded by cross-validation."""

import torch
from torch import Tensor

FOLDS = 12
REWEIGHTINGS = 2
TRUST = torch.linspace(0, 1, 6, dtype=torch.float64)  # in a band's own weights over the pooled ones


def folds_of(samples: int) -> Tensor:
    return torch.arange(samples) % FOLDS


def regress(features: Tensor, targets: Tensor, band: Tensor, jitter: Tensor) -> Tensor:
    """Weights (fit, band, target, feature). The first fit is to all samples; the rest leave out a fold.

    Features and targets are shaped (count, sample, coefficient). Each feature is taken to carry
    independent noise of size `jitter`, so that the weights do not lean on its last digits.
    """
    count, size = len(features), features.shape[-1]
    grams = []
    for index in range(int(band.max()) + 1):
        inside = (band == index).nonzero()[:, 0]
        columns = torch.cat([features[..., inside], targets[..., inside]]).transpose(0, 1).double()
        gram = columns @ columns.mT
        gram.diagonal(0, 1, 2)[:, :count] += len(inside) * jitter**2
        grams.append(gram)
    gram = torch.stack(grams, 1)  # (sample, band, ·, ·)
    inputs, cross = gram[..., :count, :count], gram[..., :count, count:]
    energy = gram[..., count:, count:].diagonal(0, -2, -1)

    def squared_error(weights: Tensor) -> Tensor:
        return energy + (weights * (inputs @ weights - 2 * cross)).sum(-2)

    importance, fold = torch.ones(len(gram), dtype=torch.float64), folds_of(len(gram))
    for _ in range(1 + REWEIGHTINGS):
        sums = torch.zeros_like(gram[:FOLDS]).index_add(0, fold, gram * importance[:, None, None, None])
        total = sums.sum(0, keepdim=True)
        folds = torch.cat([total, total - sums])
        own, pooled = _solve(folds, count), _solve(folds.sum(1, keepdim=True), count)
        # A low band has few coefficients to learn from, so it leans on the others.
        losses = [torch.tensordot(importance, squared_error(pooled.lerp(own, t)[1 + fold]), 1) for t in TRUST]
        weights = pooled.lerp(own, TRUST[torch.stack(losses).argmin(0)][:, None])
        errors = (squared_error(weights[1 + fold]).sum(1).mean(-1) / size).clamp(min=1e-30).sqrt()
        # Error is a mean of RMS distances, in which the rare sample that changes mode counts for less.
        importance = errors.median() / errors.clamp(min=0.1 * float(errors.median()))
    return weights.mT


def _solve(gram: Tensor, count: int) -> Tensor:
    scale = gram.diagonal(0, -2, -1)[..., :count, None].clamp(min=1e-30).rsqrt()
    inputs = scale * gram[..., :count, :count] * scale.mT + 1e-12 * torch.eye(count, dtype=gram.dtype)
    return scale * torch.linalg.solve(inputs, scale * gram[..., :count, count:])
