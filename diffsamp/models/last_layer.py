"""Reading the input of a network's last layer, which heads are fitted to."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffsamp.models.base import Call
from diffsamp.models.modes import outermost_modules
from diffsamp.support.errors import UnsuitedPlanError

LAYERS = nn.Linear, nn.modules.conv._ConvNd


def layers_of(fn: Callable[..., Any]) -> list[tuple[str, nn.Module]]:
    """The linear and convolutional layers that `fn` refers to, with their names. None, if it is compiled."""
    modules = [pair for root in outermost_modules([fn]) for pair in root.named_modules()]
    if any(hasattr(module, "_orig_mod") or module._compiled_call_impl for _, module in modules):
        return []  # compiled code does not notice a new hook
    return [(name, module) for name, module in modules if isinstance(module, LAYERS)]


def channels_first(layer: nn.Module, values: Tensor) -> Tensor:
    """A layer's input or output as (row, channel, *positions)."""
    if isinstance(layer, nn.Linear):
        return values.reshape(values.shape[0], -1, values.shape[-1]).mT
    return values


def with_features(call: Call, layer: nn.Module, guidance: float, x: Tensor, time: Tensor) -> Tensor:
    """Each row's flat prediction, and then the layer's input, both guided."""
    tracing, seen = torch.compiler.is_compiling(), []
    owner = 0 if tracing else threading.get_ident()

    def keep(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if tracing or threading.get_ident() == owner:  # other threads may share the network
            seen.append(inputs[0])

    if tracing:  # a compiler cannot follow `register_forward_pre_hook`
        hooks: Any = layer._forward_pre_hooks
        layer._forward_pre_hooks = {**hooks, -1: keep}
        output = call(x, time)
        layer._forward_pre_hooks = OrderedDict(hooks)  # it would write a plain dict back
    else:
        with layer.register_forward_pre_hook(keep):
            output = call(x, time)
    if sum(part.shape[0] for part in seen) != x.shape[0] * (1 if guidance == 1 else 2):
        raise UnsuitedPlanError("heads need a last layer that sees each row once; use plan.without_heads()")
    wide = torch.promote_types(output.dtype, torch.float32)
    features = channels_first(layer, torch.cat(seen)).flatten(1).to(wide)
    if guidance != 1:
        features = torch.lerp(features[x.shape[0] :], features[: x.shape[0]], guidance)
    return torch.cat([output.reshape(x.shape[0], -1).to(wide), features], 1)
