"""One key for each sample, from which all its randomness follows."""

import math
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diffsamp.support.devices import upload
from diffsamp.support.errors import check_integer
from diffsamp_kernels.random import GAMMA, mix, normal, signed, split

# Counters of a sample's key. The noise injected after round n uses counter n ≥ 0.
START_STREAM = -2
SCHEDULE_STREAM = -3


def resolve_seed(seed: int | None) -> int:
    """The given seed, or a fresh one that leaves the global generator alone."""
    return secrets.randbits(32) if seed is None else check_integer("seed", seed, -(2**63), 2**64 - 1)


def sample_keys(seed: int, indices: range, device: torch.device | str = "cpu") -> Tensor:
    # NumPy needs a tenth of PyTorch's time for so few numbers.
    root = mix(np.array([signed(seed + GAMMA)]))
    counters = np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return upload(mix(root + (counters + 1) * GAMMA), torch.device(device))


def keys_from_noise(noise: Tensor) -> Tensor:
    """Keys for samples that came without a seed: a hash of each one's first values."""
    bits = noise.detach().reshape(noise.shape[0], -1)[:, :16].float().contiguous().view(torch.int32).long()
    return split(bits, torch.arange(bits.shape[1], device=noise.device)).sum(1)


def start_noise(keys: Tensor, shape: Sequence[int]) -> Tensor:
    return normal(split(keys, START_STREAM), math.prod(shape)).reshape(keys.shape[0], *shape)


def randn(shape: Sequence[int], seed: int, *, first: int = 0, device: torch.device | str = "cpu") -> Tensor:
    """The unit Gaussian noise from which `sample(shape=shape, seed=seed, first=first)` starts."""
    return start_noise(sample_keys(resolve_seed(seed), range(first, first + shape[0]), device), shape[1:])


def run_key(seed: int) -> Tensor:
    """The key of a schedule that all of a run's samples share."""
    return sample_keys(seed, range(-2, -1))
