"""Conditioning: nested dictionaries whose tensors have one row a sample, or one row for all."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from diffsamp.support.devices import upload

Conditioning = Mapping[str, Any]


def map_tensors(function: Callable[[Tensor], Any], tree: Any, least_dimensions: int = 1) -> Any:
    """Apply `function` to each tensor that has rows, and keep everything else."""
    if isinstance(tree, Tensor):
        return function(tree) if tree.ndim >= least_dimensions else tree
    # pytree does not know every mapping, such as a tokenizer's output, and is slow for the usual small dict.
    if isinstance(tree, (dict, Mapping)):  # the compiler of torch 2.9 cannot read a union
        return {name: map_tensors(function, value, least_dimensions) for name, value in tree.items()}
    if tree_flatten(tree)[1].is_leaf():
        return tree
    visit = partial(map_tensors, function, least_dimensions=least_dimensions)
    return tree_map(visit, tree, is_leaf=lambda part: isinstance(part, Mapping))


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def placed(conditioning: Conditioning, device: torch.device) -> Any:
    moved: dict[int, Tensor] = {}  # a tensor that guidance's two halves share must stay one tensor
    return map_tensors(
        lambda each: each if each.device == device else moved.setdefault(id(each), upload(each, device)),
        conditioning,
        0,
    )


def check_rows(conditioning: Conditioning, count: int) -> None:
    for name, value in conditioning.items():
        if isinstance(value, dict):
            check_rows(value, count)
            continue
        for tensor in [value] if isinstance(value, Tensor) and value.ndim else tensors(value):
            if tensor.shape[0] != count and tensor.shape[0] != 1:
                raise ValueError(
                    f"conditioning {name!r} has {tensor.shape[0]} rows, but there are {count} samples; "
                    "give one row for all, or one for each sample or for each of equal groups of them"
                )


def select(conditioning: Conditioning, rows: Tensor | slice) -> Any:
    """The conditioning of the samples `rows`."""
    return map_tensors(lambda tensor: tensor if len(tensor) == 1 else tensor[rows], conditioning)


def tiled(conditioning: Conditioning, nodes: int) -> Conditioning:
    """For a call that holds each sample at `nodes` noise levels."""
    if nodes == 1:
        return conditioning
    return map_tensors(
        lambda tensor: tensor if tensor.shape[0] == 1 else torch.cat([tensor] * nodes), conditioning
    )


def expand(conditioning: Conditioning, count: int) -> Any:
    return map_tensors(
        lambda tensor: tensor if tensor.shape[0] == count else tensor.expand(count, *tensor.shape[1:]),
        conditioning,
    )


def join(first: Conditioning, second: Conditioning) -> Any:
    """The rows of `first`, then those of `second`, for one batched call. Missing names are shared."""
    if extra := [name for name in second if name not in first]:
        raise _unjoinable(min(extra))
    return {name: _joined(name, value, second.get(name, value)) for name, value in first.items()}


def _joined(name: str, first: Any, second: Any) -> Any:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return join(first, second)
    (ours, structure), (theirs, other_structure) = tree_flatten(first), tree_flatten(second)
    if structure != other_structure:
        raise _unjoinable(name)
    leaves = []
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim and a.shape == b.shape:
            leaves.append(torch.cat([a, b]))
        elif a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b):
            leaves.append(a)
        else:
            raise _unjoinable(name)
    return structure.unflatten(leaves)


def _unjoinable(name: str) -> ValueError:
    return ValueError(
        f"conditional and unconditional {name!r} cannot share one call: they must have the same names, "
        "and whatever differs must be tensors of one shape with a row a sample"
    )


def spread(conditioning: Conditioning, count: int) -> Any:
    """For `count` samples: each of fewer rows is repeated, for consecutive samples."""
    sizes = [
        tensor.shape[0]
        for tensor in tensors(conditioning)
        if tensor.shape[0] != count and tensor.shape[0] != 1
    ]
    if not sizes:
        return conditioning
    rows = sizes[0]
    if not rows or count % rows or any(tensor.shape[0] not in (1, rows) for tensor in tensors(conditioning)):
        check_rows(conditioning, count)
    repeated: dict[int, Tensor] = {}  # as in `placed`
    return map_tensors(
        lambda each: (
            each
            if each.shape[0] == 1
            else repeated.setdefault(id(each), each.repeat_interleave(count // rows, 0))
        ),
        conditioning,
    )
