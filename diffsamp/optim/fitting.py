"""Weights for chunks and steps that turn out other than their vector was drawn for."""

import torch
from torch import Tensor

from diffsamp.optim.places import Place
from diffsamp.optim.rows import PerRow, column


def factors_at(factors: Tensor, place: Place, size: int) -> Tensor:
    """A chunk's part of `factors`, which are n times the weights."""
    slot = factors.narrow(-1, place.start, place.width)
    if place.examples != place.width:
        slot = _spread(slot, place.examples)
    return slot.narrow(-1, place.first, size)


def _spread(slot: Tensor, examples: int) -> Tensor:
    """Each example takes an equal stretch of the slot. That keeps its sum, and about its noise."""
    width = slot.shape[-1]
    # Summing the deviations from 1 keeps the running sum small, and so its rounding.
    totals = torch.nn.functional.pad((slot - 1).cumsum(-1), (1, 1))
    ends = torch.arange(examples + 1, device=slot.device) * width
    whole, part = ends // examples, (ends % examples).to(slot.dtype) / examples
    return 1 + torch.lerp(totals[..., whole], totals[..., whole + 1], part).diff() * (examples / width)


def early_scale(weights: Tensor, used: int, m: PerRow) -> Tensor:
    """What to multiply a gradient by that took only `used` entries of `weights`, going round if need be.

    As a mean over those, its weights then sum to between 0 and 1, and are no noisier than batch m's.
    """
    n = weights.shape[-1]
    taken = weights[..., torch.arange(used, device=weights.device) % n] * (n / used)
    total = taken.sum(-1)
    noise = (taken.square().sum(-1) * column(m, total).clamp(max=used)).sqrt()
    return torch.where(total > 0, 1 / torch.maximum(total, noise), 0)
