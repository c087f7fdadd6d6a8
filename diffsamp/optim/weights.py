"""The five laws of weights w with Σw = 1, E w = 1/n and the covariance of an m-example minibatch."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from diffsamp.optim.rows import PerRow, Seeds, column, on_host
from diffsamp.optim.streams import as_seeds, signed_uniform, to_normal

# Each turns a uniform on (−1, 1) into a variable of mean 0 and variance 1.
_STANDARDISED: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": to_normal,
    "rademacher": torch.sign,
    "uniform": lambda uniform: uniform * math.sqrt(3),
}
LAWS = (*_STANDARDISED, "minibatch", "dirichlet")

# A loop until acceptance would stall the host. All six tries fail with probability below 2e-8.
_GAMMA_TRIES = 6


def checked_m(m: PerRow, law: str) -> np.ndarray:
    """`m` on the host, provided that `law` can imitate that batch size."""
    if law not in LAWS:
        raise ValueError(f"law must be one of {', '.join(LAWS)}, but is {law!r}")
    sizes = on_host(m)
    if sizes.ndim > 1 or not sizes.size or not (sizes > 0).all():
        raise ValueError(f"m must be a positive number or a list of them, but is {m}")
    if law == "minibatch" and (sizes != np.floor(sizes)).any():
        raise ValueError(f"the minibatch law needs a whole m, but m is {m}; round it or use law='gaussian'")
    if law == "dirichlet" and (sizes < 1).any():
        raise ValueError(f"the dirichlet law needs m ≥ 1, but m is {m}; law='gaussian' goes lower")
    return sizes


def sample_weights(
    n: int,
    m: PerRow,
    law: str = "gaussian",
    *,
    seed: Seeds | None = None,
    draw: int | np.ndarray = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Weights for n examples that imitate batch size m, drawn in O(n) without waiting for the device.

    The shape is `(n,)`, or `(R, n)` if `m` or `seed` has R entries; one seed s then stands for s, s + 1, ….
    The result is what an optimizer with that seed uses at that `draw` (one number, or one for each seed).
    Without a seed, one is taken from torch's global generator.
    """
    sizes = checked_m(m, law)
    if (sizes > n).any():
        raise ValueError(f"m must be at most n = {n}, but is {m}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"weights need float32 or float64 to sum to 1, but dtype is {dtype}")
    seeds = seeds_for(sizes, torch.randint(2**62, (), device="cpu") if seed is None else seed)
    device = torch.device(device)
    if n == 1 or (sizes == n).all():
        return torch.full((*seeds.shape, n), 1 / n, device=device, dtype=dtype)
    if law == "dirichlet":
        uniform = signed_uniform(n * (1 + 2 * _GAMMA_TRIES), seeds, draw, device)
        return _dirichlet(uniform.unflatten(-1, (-1, n)), sizes).to(dtype)
    uniform = signed_uniform(n, seeds, draw, device)
    if law == "minibatch":
        return _minibatch(uniform, sizes).to(dtype)
    x = _STANDARDISED[law](uniform)
    spread = column(np.sqrt((n - sizes) / (sizes * n * (n - 1))), x)
    return x.sub_(x.mean(-1, keepdim=True)).mul_(spread).add_(1 / n).to(dtype)


def seeds_for(sizes: np.ndarray, seed: Seeds) -> np.ndarray:
    """A seed for every weight vector."""
    seeds = as_seeds(seed)
    if sizes.ndim and not seeds.ndim:
        return seeds + np.arange(sizes.size)
    if sizes.ndim and seeds.shape != sizes.shape:
        raise ValueError(f"m has {sizes.size} entries, but seed has {seeds.size}")
    return seeds


def _minibatch(uniform: Tensor, sizes: np.ndarray) -> Tensor:
    most = int(sizes.max())
    # Order matters only to rows that keep fewer than the rest.
    chosen = uniform.topk(most, sorted=bool(sizes.min() < most)).indices
    m = column(sizes, uniform)
    shares = (torch.arange(most, device=uniform.device) < m) / m
    return torch.zeros_like(uniform).scatter_(-1, chosen, shares.expand_as(chosen))


def _dirichlet(uniform: Tensor, sizes: np.ndarray) -> Tensor:
    """Normalised Gamma(α) = Gamma(α + 1)·U^(1/α), in logarithms: near m = 1 the gammas underflow."""
    n = uniform.shape[-1]
    # At these limits the result is exactly one-hot (m = 1) or flat (m = n).
    alpha = np.clip((sizes - 1) / np.maximum(n - sizes, 1e-36), 1e-36, 1e36)
    boost, proposals, tests = uniform.split([1, _GAMMA_TRIES, _GAMMA_TRIES], dim=-2)
    # Marsaglia and Tsang: Gamma(α + 1) is d·v for an accepted v = (1 + x/√(9d))³. The softmax cancels d.
    x = to_normal(proposals)
    d = column(alpha + 2 / 3, x)
    log_v = 3 * torch.log1p(x / (3 * d.sqrt()))
    accepted = tests.abs().log() < x.square() / 2 + d * (log_v - log_v.expm1())
    first = accepted & (accepted.cumsum(-2) == 1)
    log_gamma = log_v.where(first, 0).sum(-2, keepdim=True) + boost.abs().log() / column(alpha, x)
    return log_gamma.squeeze(-2).softmax(-1)
