"""Where a network computes, and in which dtype. Offloaded or compressed weights are stored otherwise."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

COMPUTING_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _weights(
    module: nn.Module, owners: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[Tensor, tuple[nn.Module, ...]]]:
    """Each weight, with the modules that lead to it."""
    owners = (*owners, module)
    for weight in module._parameters.values():
        if weight is not None:
            yield weight, owners
    for child in module._modules.values():
        if child is not None:
            yield from _weights(child, owners)


def _hooks(modules: tuple[nn.Module, ...]) -> Iterator[Any]:
    """Those of accelerate and diffusers, which move or cast weights just before they are used."""
    for module in modules:
        if "_hf_hook" in module.__dict__:
            yield from getattr(module._hf_hook, "hooks", [module._hf_hook])
        if "_diffusers_hook" in module.__dict__:
            yield from module.__dict__["_diffusers_hook"].hooks.values()


def execution_device(network: nn.Module) -> torch.device | None:
    for weight, owners in _weights(network):
        for hook in _hooks(owners):
            for device in (
                getattr(hook, "execution_device", None),
                getattr(getattr(hook, "config", None), "onload_device", None),
            ):
                if device is not None:
                    return torch.device(device)
        return weight.device
    return None


def compute_dtype(network: nn.Module) -> torch.dtype | None:
    for weight, owners in _weights(network):
        for hook in _hooks(owners):
            if hasattr(hook, "compute_dtype"):
                return hook.compute_dtype
        if weight.dtype in COMPUTING_DTYPES:
            return weight.dtype
    return None
