"""Where a network computes, and in which dtype. Offloaded or compressed weights are stored otherwise."""

from typing import Any

import torch
from torch import Tensor, nn

COMPUTING_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _first_weight(module: nn.Module, hooks: list[Any]) -> Tensor | None:
    """Adds to `hooks` those of accelerate and diffusers that move or cast it just before its use."""
    found: Tensor | None = None
    for found in module._parameters.values():
        if found is not None:
            break
    for child in module._modules.values():
        if found is not None:
            break
        found = None if child is None else _first_weight(child, hooks)
    if found is not None and "_hf_hook" in module.__dict__:
        hooks += getattr(module._hf_hook, "hooks", [module._hf_hook])
    if found is not None and "_diffusers_hook" in module.__dict__:
        hooks += module.__dict__["_diffusers_hook"].hooks.values()
    return found


def execution_device(network: nn.Module) -> torch.device | None:
    hooks: list[Any] = []
    weight = _first_weight(network, hooks)
    for hook in hooks:
        onload = getattr(getattr(hook, "config", None), "onload_device", None)
        if (device := getattr(hook, "execution_device", onload)) is not None:
            return torch.device(device)
    return None if weight is None else weight.device


def compute_dtype(network: nn.Module) -> torch.dtype | None:
    hooks: list[Any] = []
    weight = _first_weight(network, hooks)
    for hook in hooks:
        if hasattr(hook, "compute_dtype"):
            return hook.compute_dtype
    return weight.dtype if weight is not None and weight.dtype in COMPUTING_DTYPES else None
