"""What a plan gains from the very network that it was fitted on: a free first step, and heads."""

import base64
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.plans.sealed import Sealed
from diffsamp.support.devices import upload, without_autocast
from diffsamp.support.memo import Memo


class Readout(NamedTuple):
    """Maps the input of a network's last layer to corrections of a sample."""

    features: tuple[int, ...]  # (channel, *positions), of one sample
    places: Tensor  # of each element of a sample, among the layer's (output, *positions)

    def __call__(self, weights: Tensor, bias: Tensor, features: Tensor) -> Tensor:
        """(sample, 2, element): the corrections to the next state, and to the one after."""
        features, window = features.reshape(-1, *self.features), weights.shape[2:]
        with without_autocast(features.device):
            if math.prod(window) == 1:
                found = weights.flatten(1) @ features.flatten(2) + bias[:, None]
            else:
                ones, padding = [1] * len(window), [size // 2 for size in window]
                found = torch.convolution(
                    features, weights, bias, ones, padding, ones, False, [0] * len(ones), 1
                )
        return found.reshape(features.shape[0], 2, -1).index_select(2, self.places)


@dataclass(frozen=True, eq=False)
class Heads:
    """A refit of the last layer for each round."""

    layer: int  # its place among the network's linear and convolutional layers
    features: tuple[int, ...]
    index: Sealed = Sealed()
    weights: Sealed = Sealed()  # (round, 2·output, channel, *window)
    bias: Sealed = Sealed()  # (round, 2·output)

    def __post_init__(self) -> None:
        index, weights = self.index, self.weights
        if not (
            weights.ndim == 2 + len(self.features) > 3
            and weights.shape[:3] == (*self.bias.shape, self.features[0])
            and weights.shape[1] % 2 == 0
            and all(size % 2 for size in weights.shape[3:])
            and index.ndim == 1
            and ((index >= 0) & (index < weights.shape[1] // 2 * math.prod(self.features[1:]))).all()
        ):
            raise ValueError(f"heads of shape {tuple(weights.shape)} do not suit their layer")

    @property
    def readout(self) -> Readout:
        return Readout(self.features, self.index.long())


class Placed(NamedTuple):
    mean: Tensor
    heads: tuple[Readout, Tensor, Tensor] | None  # with each round's weights and bias


@dataclass(frozen=True, eq=False)
class Refinement:
    """`table` is a `TablePlan` with one round more than it has calls: `mean` is its first output."""

    table: Any
    mean: Sealed = Sealed()
    weights: str = ""  # the `fingerprint` of the only weights that it runs on
    heads: Heads | None = None
    _placed: Memo = field(default_factory=Memo, init=False, repr=False)

    def __post_init__(self) -> None:
        heads, table = self.heads, self.table
        if heads and (len(heads.weights), len(heads.index), 1) != (
            table.rounds - 1,
            self.mean.numel(),
            table.processors,
        ):
            raise ValueError("the heads do not match the plan's rounds and samples")

    def placed(self, device: torch.device, dtype: torch.dtype) -> Placed:
        def make() -> Placed:
            mean, heads = upload(self.mean.clone(), device, dtype), self.heads
            if heads is None:
                return Placed(mean, None)
            readout = Readout(heads.features, upload(heads.index.long(), device))
            weights, bias = (upload(part.clone(), device, dtype) for part in (heads.weights, heads.bias))
            return Placed(mean, (readout, weights, bias))

        return self._placed.get((device, dtype), make)

    def to_record(self) -> dict[str, Any]:
        tensors, heads = {"mean": self.mean.float()}, self.heads
        if heads is not None:
            tensors |= {
                "index": heads.index.int(),
                "weights": heads.weights.float(),
                "bias": heads.bias.float(),
            }
        return {
            "table": self.table.to_record(),
            "weights": self.weights,
            "heads": heads and {"layer": heads.layer, "features": heads.features},
            "tensors": base64.b64encode(safetensors.torch.save(tensors)).decode(),
        }

    @classmethod
    def from_record(cls, table: Any, record: Any) -> Self:
        try:
            tensors = safetensors.torch.load(base64.b64decode(record.tensors, validate=True))
            if not all(part.isfinite().all() for part in tensors.values()):
                raise ValueError("they are not finite")
            parts = (tensors[name] for name in ("index", "weights", "bias"))
            heads = record.heads and Heads(record.heads.layer, record.heads.features, *parts)
            return cls(table, tensors["mean"], record.weights, heads)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"the tensors of its refinement are damaged: {error}") from error
