"""Random streams that are a pure function of (seed, draw, position), by SplitMix64.

Having no state, they are the same on every rank and after a resume, and many seeds cost one batched pass.
"""

import math

import numpy as np
import torch
from torch import Tensor

from diffsamp.optim.rows import Seeds
from diffsamp.support.devices import upload
from diffsamp_kernels.random import GAMMA, mix


def as_seeds(seed: Seeds) -> np.ndarray:
    seeds = np.asarray(seed.tolist() if isinstance(seed, Tensor) else seed)
    if seeds.dtype.kind not in "iu" or seeds.ndim > 1:
        raise ValueError(f"seed must be a 64-bit integer or a list of them, but is {seed!r}")
    return seeds.astype(np.int64)


def signed_uniform(count: int, seed: Seeds, draw: int | np.ndarray, device: torch.device) -> Tensor:
    """`count` values for each seed, uniform on (−1, 1) and never 0, in the device's widest float."""
    seeds = as_seeds(seed)
    keys = torch.from_numpy(mix(mix(seeds[..., None] + GAMMA) + np.asarray(draw)[..., None]))
    words = mix(upload(keys, device) + torch.arange(1, count + 1, device=device) * GAMMA)
    dtype, digits = (torch.float32, 24) if device.type == "mps" else (torch.float64, 53)
    return ((words >> (63 - digits)) | 1).to(dtype).mul_(2.0**-digits)


def to_normal(uniform: Tensor) -> Tensor:
    return uniform.erfinv().mul_(math.sqrt(2))
