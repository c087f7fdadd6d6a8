"""Counter-based random numbers: a value is a function of (key, counter) and of nothing else.

The generator is SplitMix64. It takes a dozen integer operations a word, so the PyTorch form is
quick on any device, and a Triton kernel can make the same numbers in registers.
"""

import math
from itertools import product

import torch
from torch import Tensor


def signed(word: int) -> int:
    """The int64 with the same low 64 bits."""
    return (word + 2**63) % 2**64 - 2**63


GAMMA = signed(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = signed(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = signed(0x94D049BB133111EB)
CPU_WORDS = 2**15  # made at a time, so that the many passes over them stay in cache


def _fold_(words: Tensor, shift: int) -> Tensor:
    # PyTorch shifts the sign in; the mask makes it a logical shift.
    return words.bitwise_xor_((words >> shift).bitwise_and_((1 << (64 - shift)) - 1))


def split(keys: Tensor, counters: Tensor | int) -> Tensor:
    """Word number `counters` of each key's sequence, itself usable as a key. Arguments broadcast."""
    offsets = signed((counters + 1) * GAMMA) if isinstance(counters, int) else (counters + 1) * GAMMA
    words = _fold_(keys + offsets, 30).mul_(FIRST_MULTIPLIER)
    return _fold_(_fold_(words, 27).mul_(SECOND_MULTIPLIER), 31)


def uniform(keys: Tensor, counters: Tensor | int) -> Tensor:
    """float32 draws strictly inside (0, 1)."""
    return split(keys, counters).bitwise_and_(2**23 - 1).float().add_(0.5).mul_(2.0**-23)


def normal(keys: Tensor, size: int) -> Tensor:
    """`size` float32 unit Gaussians for each key. Each word gives a Box–Muller pair."""
    column, counters = keys.reshape(-1, 1), torch.arange((size + 1) // 2, device=keys.device)
    pairs = torch.empty(len(column), len(counters), 2, dtype=torch.float32, device=keys.device)
    words = CPU_WORDS if keys.is_cpu else max(1, pairs.numel())
    rows = max(1, words // max(1, len(counters)))
    for top, left in product(range(0, len(column), rows), range(0, len(counters), words)):
        down, across = slice(top, top + rows), slice(left, left + words)
        _box_muller(split(column[down], counters[across]), pairs[down, across])
    return pairs.view(*keys.shape, 2 * len(counters))[..., :size]


def _box_muller(words: Tensor, pairs: Tensor) -> None:
    radius = (words & (2**32 - 1)).float().add_(0.5).mul_(2.0**-32).log_().mul_(-2).sqrt_()
    angle = (words >> 32).float().mul_(2 * math.pi * 2.0**-32)
    torch.stack([angle.cos().mul_(radius), angle.sin_().mul_(radius)], dim=-1, out=pairs)
