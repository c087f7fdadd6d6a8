"""Stochastic descent on a matrix, in the manner of Shampoo (Gupta, Koren and Singer, 2018).

A plan's bands tend to move together, and a later round undoes much of an earlier one's change. Whitening
the gradient along both axes follows those valleys, and gains about half as much again as Adam does.
"""

import math
from collections import deque
from statistics import median

import torch
from torch import Tensor

MOST_COLUMNS = 512  # that are whitened together; the time grows with the cube of this
MEMORY, MOMENTUM, DAMPING, WARM_UP = 0.98, 0.5, 0.05, 5
LARGEST = 1.5  # over the median; a sample near a fork has a gradient that drowns all others


class Usual:
    """Puts tensors in units of their recent median norm, and limits them."""

    def __init__(self, length: int):
        self._norms = deque[float](maxlen=length)

    def __call__(self, values: Tensor) -> Tensor:
        self._norms.append(float(values.norm()))
        return values / max(median(self._norms), self._norms[-1] / LARGEST, 1e-30)


class Whitening:
    """By the moments of earlier gradients' rows and columns."""

    def __init__(self, like: Tensor):
        self._widths = [part.shape[1] for part in like.chunk(math.ceil(like.shape[1] / MOST_COLUMNS), 1)]
        self._rows, *self._columns = (like.new_zeros(size, size) for size in (len(like), *self._widths))
        self._seen = 0

    def _inverse_root(self, moments: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(moments)
        values = values.clamp(min=0) / values.mean().clamp(min=1e-300)
        # Early moments rest on few gradients.
        return vectors * (values + DAMPING + 2 / max(1, self._seen)).rsqrt() @ vectors.T

    def __call__(self, gradient: Tensor) -> Tensor:
        pairs = list(zip(gradient.split(self._widths, 1), self._columns, strict=True))
        direction = torch.cat([part @ self._inverse_root(moments) for part, moments in pairs], 1)
        direction = self._inverse_root(self._rows) @ direction
        self._rows.addmm_(gradient, gradient.T, beta=MEMORY)
        for part, moments in pairs:
            moments.addmm_(part.T, part, beta=MEMORY)
        self._seen += 1
        return direction


class Descent:
    """Gives `steps` moves, whose norms fall from `length` to zero."""

    def __init__(self, like: Tensor, steps: int, length: float, whitens: bool):
        self._steps, self._length, self._taken = steps, length, 0
        self._whitening = Whitening(like) if whitens else None
        self._gradients, self._directions, self._velocity = Usual(30), Usual(10), torch.zeros_like(like)

    def slow_down(self) -> None:
        self._length /= 2
        self._velocity.zero_()

    def move(self, gradient: Tensor) -> Tensor:
        direction = self._gradients(gradient.nan_to_num(0, 0, 0))
        if self._whitening is not None:
            direction = self._directions(self._whitening(direction))
        self._velocity.lerp_(direction, 1 - MOMENTUM)
        share = min(1, (self._taken + 1) / WARM_UP) * (1 - self._taken / self._steps)
        self._taken += 1
        return -self._length * share * self._velocity
