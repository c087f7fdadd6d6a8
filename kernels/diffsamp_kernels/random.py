"""Counter-based random numbers: a value is a function of (key, counter) and of nothing else.

The generator is SplitMix64. It takes a dozen integer operations a word, so the PyTorch form is
quick on any device, and a Triton kernel can make the same numbers in registers.
"""

import math
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Words = TypeVar("Words", np.ndarray, Tensor)


def signed(word: int) -> int:
    """The int64 with the same low 64 bits."""
    return (word + 2**63) % 2**64 - 2**63


GAMMA = signed(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = signed(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = signed(0x94D049BB133111EB)
CPU_WORDS = 2**15  # made at a time, so that the many passes over them stay in cache
FEW_WORDS = 2**12  # for more, a CPU interleaves the pairs sooner by two copies than by `stack`


def mix(words: Words) -> Words:
    """Scramble int64 words in place. Shifts bring the sign in, and the masks take it out."""
    for shift, multiplier in ((30, FIRST_MULTIPLIER), (27, SECOND_MULTIPLIER)):
        words ^= (words >> shift) & (2 ** (64 - shift) - 1)
        words *= multiplier
    words ^= (words >> 31) & (2**33 - 1)
    return words


def split(keys: Tensor, counters: Tensor | int) -> Tensor:
    """Word number `counters` of each key's sequence, itself usable as a key. Arguments broadcast."""
    return mix(
        keys + (signed((counters + 1) * GAMMA) if isinstance(counters, int) else (counters + 1) * GAMMA)
    )


def uniform(keys: Tensor, counters: Tensor | int) -> Tensor:
    """float32 draws strictly inside (0, 1)."""
    return split(keys, counters).bitwise_and_(2**23 - 1).float().add_(0.5).mul_(2.0**-23)


def normal(keys: Tensor, size: int) -> Tensor:
    """`size` float32 unit Gaussians for each key. Each word gives a Box–Muller pair."""
    column, counters = keys.reshape(-1, 1), torch.arange((size + 1) // 2, device=keys.device)
    if not keys.is_cpu or torch.compiler.is_compiling() or column.numel() * len(counters) <= FEW_WORDS:
        pairs = torch.stack(_box_muller(split(column, counters)), dim=-1)
    else:
        pairs = column.new_empty(len(column), len(counters), 2, dtype=torch.float32)
        rows = max(1, CPU_WORDS // len(counters))
        for top, left in product(range(0, len(column), rows), range(0, len(counters), CPU_WORDS)):
            down, across = slice(top, top + rows), slice(left, left + CPU_WORDS)
            pairs[down, across, 0], pairs[down, across, 1] = _box_muller(
                split(column[down], counters[across])
            )
    return pairs.view(*keys.shape, 2 * len(counters))[..., :size]


def _box_muller(words: Tensor) -> tuple[Tensor, Tensor]:
    radius = (words & (2**32 - 1)).float().add_(0.5).mul_(2.0**-32).log_().mul_(-2).sqrt_()
    angle = (words >> 32).float().mul_(2 * math.pi * 2.0**-32)
    return angle.cos().mul_(radius), angle.sin_().mul_(radius)
