"""Frequency bands of image-like samples, for plans whose weights differ from band to band.

A sample (channel, ..., height, width) is turned to its principal colour axes and to the 2-D cosine
basis. Coefficients are grouped by axis and by distance from zero frequency, both on a log scale.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.plans.sealed import Sealed
from diffsamp.support.devices import upload, without_autocast
from diffsamp.support.memo import Memo

RINGS = 16
MOST_CHANNELS = 256


class Transform(NamedTuple):
    """The orthogonal change of basis, on one device. It takes and gives flat samples, (..., elements)."""

    axes: Tensor
    down: Tensor
    across: Tensor
    band: Tensor  # of each coefficient

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x.device):
            lines = x.to(self.axes.dtype).reshape(-1, self.across.shape[0]) @ self.across.T
            return _turn(lines, self.axes, self.down, x.shape[-1], 1, lines.shape[1]).view(x.shape)

    def inverse(self, x: Tensor) -> Tensor:
        with without_autocast(x.device):
            lines = x.reshape(-1, self.across.shape[0]) @ self.across
            return _turn(lines, self.axes.T, self.down.T, x.shape[-1], 1, lines.shape[1]).view(x.shape)

    def forward_to_columns(self, x: Tensor) -> Tensor:
        """`forward(x).T` for (sample, element), transposed by a product that is needed anyway."""
        count, size = x.shape
        with without_autocast(x.device):
            lines = _left(self.across, x.view(count, -1, self.across.shape[0]).permute(1, 2, 0))
            return _turn(lines, self.axes, self.down, size, count, self.across.shape[0]).view(size, count)

    def inverse_of_columns(self, x: Tensor) -> Tensor:
        size, count = x.shape
        with without_autocast(x.device):
            lines = _turn(x, self.axes.T, self.down.T, size, count, self.across.shape[0]).view(
                -1, self.across.shape[0], count
            )
            rows = torch.bmm(lines.mT, self.across.expand(lines.shape[0], -1, -1))
            return rows.transpose(0, 1).reshape(count, size)


def _left(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(batch.shape[0], -1, -1), batch)


def _turn(x: Tensor, axes: Tensor, down: Tensor, size: int, columns: int, width: int) -> Tensor:
    """Along the colours and the height of (·, channel, ..., height, width, column)."""
    planes = _left(down, x.reshape(-1, down.shape[0], width * columns))
    return _left(axes, planes.view(-1, axes.shape[0], size // axes.shape[0] * columns))


def _cosine_basis(size: int) -> np.ndarray:
    basis = np.cos(np.pi / size * np.outer(np.arange(size), np.arange(size) + 0.5))
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Bands:
    shape: tuple[int, ...]
    axes: Sealed = Sealed()  # orthonormal rows, strongest first
    rings: int = RINGS
    fitted: "Bands | None" = None  # on samples of another size: those whose frequencies and numbers it takes
    _placed: Memo = field(default_factory=Memo, init=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.shape) < 3 or self.axes.shape != (self.shape[0],) * 2:
            raise ValueError(
                f"band axes of shape {tuple(self.axes.shape)} do not suit samples of shape {self.shape}"
            )
        if not torch.allclose(self.axes @ self.axes.T, torch.eye(len(self.axes)).double(), atol=1e-6):
            raise ValueError("the band axes are not orthonormal")

    @classmethod
    def of(cls, samples: Tensor) -> Self | None:
        """Bands for these samples, or None if they are not image-like."""
        if samples.ndim < 4 or samples.shape[1] > MOST_CHANNELS:
            return None
        moments = sum(colours @ colours.T for each in samples for colours in [each.flatten(1).cpu().double()])
        return cls(tuple(samples.shape[1:]), np.linalg.eigh(np.asarray(moments))[1].T[::-1].copy())

    def on(self, shape: Sequence[int]) -> "Bands":
        """The same bands of frequency, in cycles a pixel, for samples of another size."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        return self._placed.get(shape, lambda: Bands(shape, self.axes, self.rings, self))

    def _labels(self) -> np.ndarray:
        """Of each (channel, height, width): its colour group, and its ring."""
        (channels, *_, height, width), longest = self.shape, max((self.fitted or self).shape[-2:])
        radius = longest * np.hypot(np.arange(height)[:, None] / height, np.arange(width) / width)
        # The offset keeps radii off the boundaries, where rounding could decide.
        ring = (self.rings * np.log1p(radius) / math.log(2 + 1.5 * longest) + 1e-6).astype(np.int64)
        group = np.array([(axis + 1).bit_length() - 1 for axis in range(channels)])
        return group[:, None, None] * self.rings + ring

    @cached_property
    def _known_labels(self) -> np.ndarray:
        return np.unique((self.fitted or self)._labels())

    @property
    def band(self) -> np.ndarray:
        """The band of each coefficient. Stored plans depend on this numbering."""
        # A ring that is empty at the fitted size joins the one below it.
        band = np.searchsorted(self._known_labels, self._labels(), "right") - 1
        middle = tuple(range(1, len(self.shape) - 2))
        return np.broadcast_to(np.expand_dims(band, middle), self.shape).flatten()

    @property
    def count(self) -> int:
        return len(self._known_labels)

    def transform(self, device: torch.device, dtype: torch.dtype) -> Transform:
        def make() -> Transform:
            matrices = self.axes.clone(), _cosine_basis(self.shape[-2]), _cosine_basis(self.shape[-1])
            axes, down, across = (upload(matrix, device, dtype) for matrix in matrices)
            return Transform(axes, down, across, upload(self.band, device, torch.int32))

        return self._placed.get((device, dtype), make)
