"""The processes that M-SGD is compared with, for an objective g and gradient covariance σσᵀ.

`start` is `(R, p)`, one independent path a row, and `gradient` maps such a batch to ∇g. `lr` (γ) and `m` are
one number or one a row. Each process returns its state after `steps` steps, at time t = steps·γ, or with
`path=True` the states at every step, `(steps + 1, R, p)`.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from diffsamp.optim.rows import PerRow, checked, column
from diffsamp.optim.streams import signed_uniform, to_normal
from diffsamp.optim.weights import checked_m

Field = Callable[[Tensor], Tensor]
# A number, or a function of the state that gives a diagonal (R, p) or a matrix (R, p, q).
Sigma = float | Field


def gradient_descent(gradient: Field, start: Tensor, *, lr: PerRow, steps: int, path: bool = False) -> Tensor:
    """x ← x − γ∇g."""
    gamma = _rate(lr, start)
    return _iterate(lambda x: x - gamma * gradient(x), start, steps, 1, path)


def gradient_flow(
    gradient: Field, start: Tensor, *, lr: PerRow, steps: int, substeps: int = 4, path: bool = False
) -> Tensor:
    """dX = −∇g dt, by `substeps` fourth-order Runge–Kutta steps for each γ."""
    h = _rate(lr, start) / substeps
    return _iterate(lambda x: _flow(gradient, x, h), start, steps, substeps, path)


def gaussian_sgd(
    gradient: Field,
    sigma: Sigma,
    start: Tensor,
    *,
    lr: PerRow,
    m: PerRow,
    steps: int,
    seed: int = 0,
    path: bool = False,
) -> Tensor:
    """x ← x − γ∇g + (γ/√m) σξ, with ξ ~ N(0, I)."""
    gamma, noise = _rate(lr, start), _noise(sigma, m, start, seed)
    return _iterate(lambda x: x + gamma * (noise(x) - gradient(x)), start, steps, 1, path)


def sde(
    gradient: Field,
    sigma: Sigma,
    start: Tensor,
    *,
    lr: PerRow,
    m: PerRow,
    steps: int,
    substeps: int = 4,
    seed: int = 0,
    path: bool = False,
) -> Tensor:
    """The Itô equation dX = −∇g dt + √(γ/m) σ dB, by `substeps` steps of Strang splitting for each γ.

    The weak order is 2 for constant σ, and 1 otherwise.
    """
    gamma, noise = _rate(lr, start), _noise(sigma, m, start, seed)
    h = gamma / substeps

    def advance(x: Tensor) -> Tensor:
        x = _flow(gradient, x, h / 2)
        return _flow(gradient, x + (gamma * h).sqrt() * noise(x), h / 2)

    return _iterate(advance, start, steps, substeps, path)


def _rate(lr: PerRow, start: Tensor) -> Tensor:
    if start.ndim != 2 or not start.is_floating_point():
        raise ValueError(f"start must be floats shaped (paths, p), but is {start.dtype} {tuple(start.shape)}")
    return column(checked("lr", lr, len(start)), start)


def _noise(sigma: Sigma, m: PerRow, start: Tensor, seed: int) -> Field:
    """x ↦ σ(x)ξ/√m, with a new ξ at each call. A row's ξ does not depend on the number of rows."""
    if not callable(sigma) and np.ndim(sigma):
        raise ValueError("sigma must be a number or a function; for a constant matrix S, lambda x: S[None]")
    scale = column(checked("m", checked_m(m, "gaussian"), len(start)) ** -0.5, start)
    draws = itertools.count()

    def normal(width: int) -> Tensor:
        uniform = signed_uniform(len(start) * width, seed, next(draws), start.device)
        return scale * to_normal(uniform).view(-1, width).to(start.dtype)

    def noise(x: Tensor) -> Tensor:
        root = sigma(x) if callable(sigma) else sigma
        if isinstance(root, Tensor) and root.ndim == 3:
            return (root @ normal(root.shape[2])[..., None])[..., 0]
        return root * normal(x.shape[1])

    return noise


def _flow(gradient: Field, x: Tensor, h: Tensor) -> Tensor:
    k1 = gradient(x)
    k2 = gradient(x - h / 2 * k1)
    k3 = gradient(x - h / 2 * k2)
    k4 = gradient(x - h * k3)
    return x - h / 6 * (k1 + 2 * (k2 + k3) + k4)


def _iterate(advance: Field, x: Tensor, steps: int, substeps: int, path: bool) -> Tensor:
    if steps < 0 or substeps < 1:
        raise ValueError(f"need steps ≥ 0 and substeps ≥ 1, but got {steps} and {substeps}")
    earlier = []
    for _ in range(steps):
        if path:
            earlier.append(x)
        for _ in range(substeps):
            x = advance(x)
    return torch.stack([*earlier, x]) if path else x
