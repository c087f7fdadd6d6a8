"""How far samples are from where they should be."""

from collections.abc import Iterable

import torch
from torch import Tensor


def errors(samples: Tensor, reference: Tensor) -> Tensor:
    """Each sample's RMS distance from its reference."""
    return (samples - reference).reshape(len(samples), -1).square().mean(1).sqrt()


def resamples(count: int, draws: int) -> Tensor:
    """Rows of indices: all the samples, and then bootstrap draws, which are always the same."""
    drawn = torch.randint(count, (draws, count), generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.arange(count)[None], drawn])


def mean_interval(values: Tensor, over: Tensor | None = None, least: float = 0) -> tuple[float, float, float]:
    """The mean, or its ratio to that of the paired values `over`, with a 95% bootstrap interval.

    In a ratio, means under `least` count as equal.
    """
    draws = resamples(len(values), 1000)
    means = values.cpu().double()[draws].mean(1)
    if over is not None:
        means = means.clamp(min=least) / over.cpu().double()[draws].mean(1).clamp(min=least)
    low, high = means[1:].quantile(means.new_tensor([0.025, 0.975])).tolist()
    return float(means[0]), low, high


def rounded(numbers: Iterable[float | Tensor]) -> list[float]:
    """For a record."""
    return [float(f"{float(number):.4g}") for number in numbers]
