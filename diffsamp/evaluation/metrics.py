"""How far samples are from where they should be."""

import torch
from torch import Tensor


def errors(samples: Tensor, reference: Tensor) -> Tensor:
    """Each sample's RMS distance from its reference."""
    return (samples - reference).reshape(len(samples), -1).square().mean(1).sqrt()


def mean_interval(values: Tensor, over: Tensor | None = None) -> tuple[float, float, float]:
    """The mean, or its ratio to that of the paired values `over`, with a 95% bootstrap interval."""
    draws = torch.randint(len(values), (1000, len(values)), generator=torch.Generator().manual_seed(0))
    values = values.cpu().double()
    over = torch.ones_like(values) if over is None else over.cpu().double()
    low, high = (
        (values[draws].mean(1) / over[draws].mean(1)).quantile(values.new_tensor([0.025, 0.975])).tolist()
    )
    return float(values.mean() / over.mean()), low, high
