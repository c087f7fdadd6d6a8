"""A fit's weights in the coordinates that suit descent: a unit changes a state by as much as it is missed.

Successive outputs are nearly parallel, so the weights themselves would make a very narrow valley.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.fitting import Fit
from diffsamp.calibration.heads import add_head

FLOORS = 1e-10, 1e-6, 1e-3, 1.0  # moments that were summed in float32 need more than the first
HEAD_RIDGE = 1e-6  # over the features' mean variance


def _whitening(gram: Tensor) -> Tensor:
    """Rows of weights whose changes of the state are orthonormal."""
    scale = gram.diagonal(0, -2, -1).clamp(min=1e-30).rsqrt()[..., None]
    unit = torch.eye(gram.shape[-1], dtype=gram.dtype)
    for floor in FLOORS:
        factor, failed = torch.linalg.cholesky_ex(scale * gram * scale.mT + floor * unit)
        if not failed.any():
            break
    return torch.linalg.solve_triangular(factor, unit.expand_as(factor), upper=False) * scale.mT


class TableCoordinates:
    """A place is (each band and then all bands, ·)."""

    def __init__(self, fit: Fit):
        plan = fit.plan
        table = torch.cat([plan.carry[..., None], plan.weights.flatten(-2)], -1)
        self._table = table[:, None] if plan.bands is None else table
        self._axes = [
            (
                _whitening(torch.cat([gram, gram.sum(0, True)])),
                torch.cat([missed, missed.sum(0, True)]).sqrt(),
            )
            for gram, missed in fit.moments
        ]
        self._widths = [axes.shape[-1] * sizes.shape[1] for axes, sizes in self._axes]
        self.origin = table.new_zeros(self._table.shape[1] + 1, sum(self._widths))
        self.states = sum(sizes.numel() for _, sizes in self._axes)

    def __call__(self, place: Tensor) -> Tensor:
        """(round, band, node, column)."""
        (*_, nodes, columns), changes = self._table.shape, []
        for part, (axes, sizes) in zip(place.split(self._widths, 1), self._axes, strict=True):
            change = sizes[..., None] * (part.unflatten(1, (sizes.shape[1], -1)) @ axes)
            change = change[:-1] + change[-1]
            changes.append(F.pad(change, (0, columns - change.shape[2], 0, nodes - change.shape[1])))
        return self._table + torch.stack(changes)


class HeadCoordinates:
    """A place is (output, ·), and may be empty."""

    def __init__(self, fit: Fit):
        heads = fit.heads
        self._weights, self._bias = (
            (torch.zeros(0, 2),) * 2 if heads is None else (heads.weights.float(), heads.bias.float())
        )
        self._axes = {}
        for index, (gram, centre, missed) in fit.head_moments.items() if heads else ():
            ridge = HEAD_RIDGE * gram.diagonal()[:-1].mean() * torch.eye(len(gram))
            self._axes[index] = missed * _whitening(gram + ridge).float(), centre
        self._widths, outputs = [len(axes) for axes, _ in self._axes.values()], self._bias.shape[1] // 2
        self.origin, self.states = torch.zeros(outputs, sum(self._widths)), outputs * len(self._axes)

    def __call__(self, place: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the bias, as `Heads` holds them."""
        weights, bias = (part.unflatten(1, (2, -1)).clone() for part in (self._weights, self._bias))
        for part, (index, (axes, centre)) in zip(
            place.split(self._widths, 1), self._axes.items(), strict=True
        ):
            add_head(weights, bias, index, (part @ axes).T, centre)
        return weights.flatten(1, 2), bias.flatten(1)
