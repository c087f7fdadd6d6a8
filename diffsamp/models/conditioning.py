"""Conditioning: nested dictionaries whose tensors have one row a sample, or one row for all."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Conditioning = Mapping[str, Any]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor that has rows, and keep everything else."""
    if isinstance(tree, Mapping):
        return {name: map_tensors(function, value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_tensors(function, value) for value in tree)
    return function(tree) if isinstance(tree, Tensor) and tree.ndim else tree


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def check_rows(conditioning: Conditioning, count: int) -> None:
    for name, value in conditioning.items():
        if isinstance(value, Mapping):
            check_rows(value, count)
        for tensor in tensors(value):
            if len(tensor) not in (1, count):
                raise ValueError(
                    f"conditioning {name!r} has {len(tensor)} rows, but there are {count} samples; "
                    "give one row a sample, or one row for all"
                )


def select(conditioning: Conditioning, rows: Tensor | slice, device: torch.device | None = None) -> Any:
    """The conditioning of the samples `rows`."""
    return map_tensors(
        lambda tensor: (tensor if len(tensor) == 1 else tensor[rows]).to(device, non_blocking=tensor.is_cpu),
        conditioning,
    )


def expand(conditioning: Conditioning, count: int) -> Any:
    return map_tensors(lambda tensor: tensor.expand(count, *tensor.shape[1:]), conditioning)


def join(first: Any, second: Any, name: str = "conditioning") -> Any:
    """The rows of `first`, then those of `second`, for one batched call."""
    if isinstance(first, Mapping) and isinstance(second, Mapping) and second.keys() <= first.keys():
        return {key: join(value, second.get(key, value), key) for key, value in first.items()}
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        return type(first)(join(a, b, name) for a, b in zip(first, second, strict=True))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.ndim and first.shape == second.shape:
            return torch.cat([first, second])
    elif not isinstance(first, Tensor) and not isinstance(second, Tensor) and first == second:
        return first
    if first is second:
        return first
    raise ValueError(
        f"conditional and unconditional {name!r} cannot share one call: they must have the same names, "
        "and whatever differs must be tensors of one shape with a row a sample"
    )
