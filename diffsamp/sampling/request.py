"""Which samples are asked for, and where their noise comes from."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from diffsamp.engine.run import check_state
from diffsamp.models.base import Model
from diffsamp.models.conditioning import check_rows
from diffsamp.support.devices import default_device, upload
from diffsamp.support.errors import check_integer
from diffsamp.support.seeds import resolve_seed, sample_keys, start_noise


class Request:
    """The checked arguments of `Sampler.chunks`."""

    def __init__(
        self,
        model: Model,
        shape: Sequence[int] | None,
        count: int | None,
        noise: Tensor | None,
        seed: int | None,
        first: int,
        parts: Sequence[range] | None,
        device: torch.device | None,
    ):
        sizes = batch_shape(model, shape, count, noise)
        self.count, self.each, self.noise = sizes[0], sizes[1:], noise
        check_rows(model.conditioning, self.count)
        self.first = check_integer("first", first, 0)
        self.seed = None if seed is None and noise is not None else resolve_seed(seed)
        self.parts = [range(self.count)] if parts is None else parts
        if any(part.step != 1 or part.start < 0 or part.stop > self.count for part in self.parts):
            raise ValueError(f"parts must be ranges of consecutive samples within range({self.count})")
        self.device = device or (default_device() if noise is None else noise.device)

    def start(self, piece: range, stochastic: bool) -> tuple[Tensor, Tensor | None]:
        """The unit noise of these samples, and their keys where a seed gives them and the plan needs them."""
        keys = None
        if self.seed is not None and (self.noise is None or stochastic):
            keys = sample_keys(
                self.seed, range(self.first + piece.start, self.first + piece.stop), self.device
            )
        if self.noise is not None:
            return upload(self.noise[piece.start : piece.stop].detach(), self.device), keys
        assert keys is not None
        return start_noise(keys, self.each), keys


def pieces(parts: Iterable[range], size: int) -> Iterator[range]:
    """`parts`, cut to at most `size` samples each."""
    return (part[low : low + size] for part in parts for low in range(0, len(part), size))


def batch_shape(
    model: Model, shape: Sequence[int] | None, count: int | None, noise: Tensor | None
) -> tuple[int, ...]:
    if shape is not None and not isinstance(shape, Sequence):
        raise ValueError(f"shape must be (count, ...), got {shape!r}")
    if noise is not None:
        check_state(noise, "noise")
        if shape is not None and tuple(shape) != noise.shape:
            raise ValueError(f"shape {tuple(shape)} differs from the noise's, {tuple(noise.shape)}")
        shape = noise.shape
    elif shape is None:
        if count is None or model.shape is None:
            raise ValueError("give shape=(count, ...), noise, or count for a model that knows its shape")
        shape = (check_integer("count", count), *model.shape)
    sizes = tuple(check_integer("each size in shape", size) for size in shape)
    if not sizes or count not in (None, sizes[0]):
        raise ValueError(f"shape must start with the number of samples, got {sizes}")
    check_shape(model, sizes)
    return sizes


def check_room(sizes: Sequence[int], device: torch.device) -> None:
    """Before any work. Memory that is never written to costs nothing, so the allocator can be asked."""
    if math.prod(sizes) > 2**28:
        try:
            torch.empty(sizes, device=device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"samples of shape {tuple(sizes)} do not fit in the memory of {device}; Sampler.chunks "
                "gives them a part at a time"
            ) from error


def check_shape(model: Model, sizes: Sequence[int]) -> None:
    if model.shape is not None and tuple(sizes[1:]) != model.shape:
        expected = ", ".join(map(str, ("count", *model.shape)))
        raise ValueError(f"shape {tuple(sizes)} does not fit this model, which needs ({expected})")
