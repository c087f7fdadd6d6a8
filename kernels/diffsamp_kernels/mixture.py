"""The denoiser or score of a mixture of isotropic Gaussians, by an online softmax over its components.

The general form is matrix products on tiles of bounded size. `mixture_triton` keeps its tiles in registers.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from typing_extensions import Self

from diffsamp_kernels import uses_triton

MOST_FUSED_ELEMENTS = 128  # of a sample; a larger one leaves no room for a tile in registers
MOST_FUSED_WORK = 2**28  # samples × components × elements; beyond it, matrix products are quicker
CPU_TILE, DEVICE_TILE = 2**17, 2**24  # samples × components; the first stays in a core's cache
FEW_ELEMENTS = 16  # below this, loops along a sample are too short to vectorise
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

        def placed(part: Tensor, dtype: torch.dtype = like.dtype) -> Tensor:
            return part.to(dtype).contiguous().to(like.device)

        squares, has_float64 = (
            torch.linalg.vector_norm(means, dim=1).square(),
            like.device.type in ("cpu", "cuda"),
        )
        wide = [placed(part, torch.float64) if has_float64 else placed(part[:0]) for part in (means, squares)]
        return cls(placed(weights.log()), placed(means), placed(variances), wide[0], wide[1])


def mixture_estimate(x: Tensor, sigma: Tensor, components: Components, score: bool) -> Tensor:
    """∇ log p(x) or E[data | x], for x (B, E) and σ (B,)."""
    if torch.compiler.is_compiling() or any(map(_differentiated, (x, sigma))):
        return tiled_estimate(x, sigma, components, score)
    small = x.shape[1] <= MOST_FUSED_ELEMENTS and len(x) * components.means.numel() <= MOST_FUSED_WORK
    if small and uses_triton(x.device, x.dtype):
        from diffsamp_kernels.mixture_triton import fused_estimate

        return fused_estimate(x, sigma, components, score)
    return tiled_estimate(x, sigma, components, score)


def _differentiated(tensor: Tensor) -> bool:
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or tensor.requires_grad or unpack_dual(tensor).tangent is not None


def tiled_estimate(x: Tensor, sigma: Tensor, components: Components, score: bool) -> Tensor:
    tile = CPU_TILE if x.is_cpu else DEVICE_TILE
    rows = max(tile // max(components.means.shape), int(tile**0.5))
    if torch.compiler.is_exporting():  # the batch may have any size
        return _estimate_rows(x, sigma, components, score, tile // rows).contiguous()
    rows = min(len(x), rows)
    if rows == len(x):
        return _estimate_rows(x, sigma, components, score, tile // rows).contiguous()
    parts = [
        _estimate_rows(part, level, components, score, tile // rows)
        for part, level in zip(x.split(rows), sigma.split(rows), strict=True)
    ]
    return torch.cat(parts)


def _estimate_rows(x: Tensor, sigma: Tensor, components: Components, score: bool, width: int) -> Tensor:
    # Samples lie along the last dimension, so that loops stay long with few components.
    log_weights, means, variances, wide_means, wide_squares = components
    shared, few = len(variances) == 1, x.shape[1] < FEW_ELEMENTS
    columns = x.T.contiguous() if few else x.T
    wide = columns.to(wide_means.dtype)
    noise, squares = sigma.to(wide.dtype).square(), None if shared else wide.square().sum(0)
    lowest = torch.finfo(wide.dtype).min  # a finite peak, since a whole tile may have no weight
    peak = sums = earlier = centre = sigma  # unread in the first tile
    for first in range(0, len(means), width):
        part = slice(first, first + width)
        if len(wide_means):
            distances = torch.addmm(wide_squares[part, None], wide_means[part], wide, alpha=-2)
            if squares is not None:  # with one variance, it shifts all logits alike
                distances.add_(squares)
        else:
            distances = torch.cdist(means[part], x, compute_mode="donot_use_mm_for_euclid_dist").square()
        spread = (variances if shared else variances[part, None]) + noise
        logits = torch.addcdiv(log_weights[part, None].to(wide.dtype), distances, spread, value=-0.5)
        if not shared:
            logits.sub_(spread.log(), alpha=x.shape[1] / 2)
        highest = logits.detach().amax(0)
        old_peak, peak = peak, peak.maximum(highest) if first else highest.clamp_(min=lowest)
        posterior, spread = _exp(logits.sub_(peak).to(x.dtype)), spread.to(x.dtype)
        pull = posterior if shared else posterior / spread
        terms = [pull.sum(0)] if shared else [pull.sum(0), posterior.sum(0), variances[part] @ pull]
        if first:
            earlier = sums * _exp((old_peak - peak).to(x.dtype))
        sums = torch.stack(terms) + earlier if first else torch.stack(terms)
        # A running mean, unlike a sum divided at the end, returns a lone component's mean exactly.
        divisor = sums[0].clamp(min=torch.finfo(x.dtype).tiny)
        newer = means[part].T @ (pull / divisor) if few else ((pull / divisor).T @ means[part]).T
        centre = newer.addcmul_(centre, earlier[0] / divisor) if first else newer

    if score:
        return ((centre - columns) * (1 / spread if shared else sums[0] / sums[1])).T
    return torch.lerp(centre, columns, variances / spread if shared else sums[2] / sums[1]).T


def _exp(logits: Tensor) -> Tensor:
    """Zero where negligible, since underflow and denormals are slow."""
    return torch.threshold(logits.clamp_(min=NEGLIGIBLE - 1).exp_(), math.exp(NEGLIGIBLE), 0)
