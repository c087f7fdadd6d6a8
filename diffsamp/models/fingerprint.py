"""Recognises a model's weights from a few of their numbers, cheaply enough to ask before every job."""

import hashlib
import math

import torch
from torch import Tensor

from diffsamp.models.base import Model
from diffsamp.models.modes import outermost_modules

TENSORS, NUMBERS = 64, 16  # that are read, and of each; training and merging an adapter change whole tensors


def _is_readable(weight: Tensor) -> bool:
    """Sharded, quantised, sparse and offloaded weights are not."""
    return (
        type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided and not weight.is_meta
    )


def fingerprint(model: Model) -> str | None:
    """None for a model whose weights cannot be seen, such as a plain function."""
    sources = model.sources()
    weights = [source for source in sources if isinstance(source, Tensor)]
    weights += [weight for module in outermost_modules(sources) for weight in module.parameters()]
    plain = [each for each in weights if _is_readable(each)]
    if not plain:
        return None
    by_device: dict[torch.device, list[Tensor]] = {}
    for weight in plain[:: math.ceil(len(plain) / TENSORS)]:
        # An odd stride does not stay in one column of a matrix.
        numbers = weight.detach().reshape(-1)[:: weight.numel() // NUMBERS | 1]
        by_device.setdefault(weight.device, []).append(numbers.float())
    read = torch.cat([torch.cat(parts).cpu() for parts in by_device.values()])
    return f"{len(weights)}:{hashlib.sha256(read.numpy().tobytes()).hexdigest()[:16]}"
