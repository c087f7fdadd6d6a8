"""What sampling gives back."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Result:
    samples: Tensor
    rounds: int  # model calls that had to wait for each other, for the sample that needed the most
    evaluations: int  # model evaluations of that sample; guidance's two count as one
    converged: bool  # False only if a fixed number of `sweeps` ended above the tolerance
    seed: int | None  # None if noise came without a seed
    processors: int = 1  # noise levels in each model call


@dataclass(frozen=True)
class Preview:
    """What a callback sees after each model call."""

    first: int  # index of this chunk's first sample
    round: int  # counted from 0 in each chunk
    sigma: Tensor  # noise level of each sample
    x: Tensor  # the model's input there
    denoised: Tensor  # its estimate of the final samples


def joined(chunks: Iterable[Result]) -> Result:
    parts = list(chunks)
    if len(parts) == 1:
        return parts[0]
    return Result(
        torch.cat([part.samples for part in parts]),
        max(part.rounds for part in parts),
        max(part.evaluations for part in parts),
        all(part.converged for part in parts),
        parts[0].seed,
        max(part.processors for part in parts),
    )
