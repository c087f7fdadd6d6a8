"""Random streams that are a pure function of (seed, draw, position), by SplitMix64.

Having no state, they are the same on every rank and after a resume, and many seeds cost one batched pass.
"""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from diffsamp.optim.rows import Seeds

Words = TypeVar("Words", np.ndarray, Tensor)

# SplitMix64's constants as signed words, since torch has no arithmetic on unsigned ones.
_INCREMENT, _FIRST, _SECOND = (
    word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def _mix(words: Words) -> Words:
    """Scramble int64 words in place. The masks make the shifts logical."""
    for shift, multiplier in ((30, _FIRST), (27, _SECOND)):
        words ^= (words >> shift) & (2 ** (64 - shift) - 1)
        words *= multiplier
    words ^= (words >> 31) & (2**33 - 1)
    return words


def as_seeds(seed: Seeds) -> np.ndarray:
    seeds = np.asarray(seed.tolist() if isinstance(seed, Tensor) else seed)
    if seeds.dtype.kind not in "iu" or seeds.ndim > 1:
        raise ValueError(f"seed must be a 64-bit integer or a list of them, but is {seed!r}")
    return seeds.astype(np.int64)


def signed_uniform(count: int, seed: Seeds, draw: int | np.ndarray, device: torch.device) -> Tensor:
    """`count` values for each seed, uniform on (−1, 1) and never 0, in the device's widest float."""
    seeds = as_seeds(seed)
    keys = torch.from_numpy(_mix(_mix(seeds[..., None] + _INCREMENT) + np.asarray(draw)[..., None]))
    words = _mix(keys.to(device, non_blocking=True) + torch.arange(1, count + 1, device=device) * _INCREMENT)
    dtype, digits = (torch.float32, 24) if device.type == "mps" else (torch.float64, 53)
    return ((words >> (63 - digits)) | 1).to(dtype).mul_(2.0**-digits)


def to_normal(uniform: Tensor) -> Tensor:
    return uniform.erfinv().mul_(math.sqrt(2))
