"""The denoiser or score of a mixture of isotropic Gaussians, by an online softmax over its components.

This form is matrix products on tiles of bounded size. `mixture_triton` keeps its tiles in registers.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from diffsamp_kernels import uses_triton

MOST_FUSED_ELEMENTS = 128  # of a sample; a larger one leaves no room for a tile in registers
CPU_TILE, DEVICE_TILE = 2**17, 2**24  # samples × components; the first stays in a core's cache
NEGLIGIBLE = -60.0  # a log ratio of posteriors


class Components(NamedTuple):
    log_weights: Tensor  # (H,)
    means: Tensor  # (H, E)
    variances: Tensor  # (H,), or (1,) for all
    # |x − mean|² as a matrix product cancels at small σ. In float64 it keeps all that a float32 x holds.
    wide_means: Tensor
    wide_squares: Tensor  # (H,)

    @classmethod
    def of(cls, weights: Tensor, means: Tensor, variances: Tensor, like: Tensor) -> Self:
        """From float64 tensors, for inputs with the device and dtype of `like`."""
        variances = variances[:1] if (variances == variances[0]).all() else variances
        narrow = [part.to(like.dtype) for part in (weights.log(), means, variances)]
        wide = [means, torch.linalg.vector_norm(means, dim=1).square()]
        if like.device.type not in ("cpu", "cuda"):  # which may have no float64
            wide = [narrow[1][:0]] * 2
        return cls(*(part.contiguous().to(like.device, non_blocking=True) for part in narrow + wide))


def mixture_estimate(x: Tensor, sigma: Tensor, components: Components, score: bool) -> Tensor:
    """∇ log p(x) or E[data | x], for x (B, E) and σ (B,)."""
    traced = torch.compiler.is_compiling() or x.requires_grad or sigma.requires_grad
    if not traced and x.shape[1] <= MOST_FUSED_ELEMENTS and uses_triton(x.device, x.dtype):
        from diffsamp_kernels.mixture_triton import fused_estimate

        return fused_estimate(x, sigma, components, score)
    return tiled_estimate(x, sigma, components, score)


def tiled_estimate(x: Tensor, sigma: Tensor, components: Components, score: bool) -> Tensor:
    tile = CPU_TILE if x.is_cpu else DEVICE_TILE
    rows = min(len(x), max(tile // max(components.means.shape), int(tile**0.5)))
    parts = [
        _estimate_rows(part, level, components, score, tile // rows)
        for part, level in zip(x.split(rows), sigma.split(rows), strict=True)
    ]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _estimate_rows(x: Tensor, sigma: Tensor, components: Components, score: bool, width: int) -> Tensor:
    # Samples lie along the last dimension, so that loops stay long with few components or elements.
    log_weights, means, variances, wide_means, wide_squares = components
    shared, columns = len(variances) == 1, x.T.contiguous()
    wide = columns.to(wide_means.dtype)
    noise, squares = sigma.to(wide.dtype).square(), wide.square().sum(0)
    peak = torch.full_like(noise, torch.finfo(wide.dtype).min)
    mass = strength = kept = centre = torch.zeros_like(sigma)
    for first in range(0, len(means), width):
        part = slice(first, first + width)
        if len(wide_means):
            distances = torch.mm(wide_means[part], wide).mul_(-2).add_(wide_squares[part, None]).add_(squares)
        else:
            distances = torch.cdist(means[part], x, compute_mode="donot_use_mm_for_euclid_dist").square()
        spread = (variances if shared else variances[part, None]) + noise
        logits = torch.addcdiv(log_weights[part, None].to(wide.dtype), distances, spread, value=-0.5)
        if not shared:
            logits.sub_(spread.log(), alpha=x.shape[1] / 2)
        old_peak, peak = peak, peak.maximum(logits.detach().amax(0))
        posterior = _exp(logits.sub_(peak).to(x.dtype))
        fade, spread = _exp((old_peak - peak).to(x.dtype)), spread.to(x.dtype)
        mass = mass * fade + posterior.sum(0)
        pull, earlier = posterior if shared else posterior / spread, strength * fade
        strength = mass if shared else earlier + pull.sum(0)
        if not shared:
            kept = kept * fade + variances[part] @ pull
        # A running mean, unlike a sum divided at the end, returns a lone component's mean exactly.
        divisor = strength.clamp(min=torch.finfo(x.dtype).tiny)
        newer = means[part].T @ (pull / divisor)
        centre = newer.addcmul_(centre, earlier / divisor) if first else newer

    strength, kept = (1 / spread, variances / spread) if shared else (strength / mass, kept / mass)
    return (strength * (centre - columns) if score else torch.lerp(centre, columns, kept)).T


def _exp(logits: Tensor) -> Tensor:
    """Zero where negligible, since underflow and denormals are slow."""
    return torch.threshold(logits.clamp_(min=NEGLIGIBLE - 1).exp_(), math.exp(NEGLIGIBLE), 0)
