"""Calling a float32 network in half precision, without casting its weights at every call."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from diffsamp.models.base import Model
from diffsamp.models.network import Network
from diffsamp.models.snapshot import Snapshot

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Layers whose weights autocast always lowers.
LOWERED = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class LoweredCopy:
    """A network that shares all with its source but the weights that autocast would cast."""

    def __init__(self, source: nn.Module, dtype: torch.dtype):
        self._dtype = dtype
        self._wide: list[Tensor] = []
        self._narrow: list[Tensor] = []
        self.snapshot, self.edition = Snapshot([source]), object()
        self.network = self._copy(source)

    def _copy(self, module: nn.Module) -> nn.Module:
        twin = copy.copy(module)
        twin.training = False
        vars(twin)["_modules"] = {
            name: None if part is None else self._copy(part) for name, part in module._modules.items()
        }
        if type(module) in LOWERED:
            vars(twin)["_parameters"] = {name: self._lower(part) for name, part in module._parameters.items()}
        return twin

    def _lower(self, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is None or weight.dtype != torch.float32:
            return weight
        self._wide.append(weight)
        self._narrow.append(narrow := nn.Parameter(torch.empty_like(weight, dtype=self._dtype), False))
        return narrow

    def refresh(self) -> None:
        """The source's weights may have been edited in place."""
        if self._wide:
            torch._foreach_copy_(self._narrow, self._wide)


def lowered(model: Model, dtype: torch.dtype) -> Model:
    """`model` for a run under autocast. Its network's side effects, if any, would be lost."""
    if not (isinstance(model, Network) and isinstance(model.fn, nn.Module)):
        return model
    copies: dict[torch.dtype, LoweredCopy] = model.kept.get("lowered", dict)
    with torch.inference_mode(False), torch.no_grad():
        if dtype not in copies or not copies[dtype].snapshot.holds([model.fn]):
            copies[dtype] = LoweredCopy(model.fn, dtype)
        copies[dtype].refresh()
    twin = copy.copy(model)
    twin.fn, twin.input_dtype = copies[dtype].network, model.input_dtype
    # The source has just been checked, and the copy is new whenever that changes.
    vars(twin)["sources"] = partial(list, [copies[dtype].edition])
    return twin
