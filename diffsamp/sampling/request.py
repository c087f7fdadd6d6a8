"""Which samples are asked for, and where their noise comes from."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diffsamp.engine.run import check_state
from diffsamp.models.base import Model
from diffsamp.models.conditioning import spread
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
        data: Tensor | None = None,
    ):
        sizes = batch_shape(model, shape, count, noise, data)
        self.data = None if data is None else model.encode(data).expand(sizes[0], *data.shape[1:])
        self.count, self.each, self.noise = sizes[0], sizes[1:], noise
        self.conditioning = spread(model.conditioning, self.count)
        self.first = check_integer("first", first, 0)
        self.seed = None if seed is None and noise is not None else resolve_seed(seed)
        self.parts = [range(self.count)] if parts is None else parts
        if any(part.step != 1 or part.start < 0 or part.stop > self.count for part in self.parts):
            raise ValueError(f"parts must be ranges of consecutive samples within range({self.count})")
        given = data if noise is None else noise
        self.device = device or (default_device() if given is None else given.device)

    def start(self, piece: range, stochastic: bool) -> tuple[Tensor, Tensor | None]:
        """The unit noise of these samples, and their keys where a seed gives them and the plan needs them."""
        keys = None
        if self.seed is not None and (self.noise is None or stochastic):
            keys = sample_keys(
                self.seed, range(self.first + piece.start, self.first + piece.stop), self.device
            )
        if self.noise is not None:
            return upload(self.noise[piece.start : piece.stop], self.device), keys
        assert keys is not None
        return start_noise(keys, self.each), keys


def pieces(parts: Iterable[range], size: int) -> Iterator[range]:
    """`parts`, cut to at most `size` samples each."""
    return (part[low : low + size] for part in parts for low in range(0, len(part), size))


def check_data(data: Tensor, name: str) -> Tensor:
    if not check_state(data, name).isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity")
    return data


def batch_shape(
    model: Model,
    shape: Sequence[int] | None,
    count: int | None,
    noise: Tensor | None,
    start: Tensor | None = None,
) -> tuple[int, ...]:
    if start is not None:  # one row of it may serve all samples
        rows = len(check_state(start, "start")) if count is None else count
        sizes = batch_shape(
            model, (rows, *start.shape[1:]) if shape is None and noise is None else shape, count, noise
        )
        if start.shape[1:] != sizes[1:] or len(start) not in (1, sizes[0]):
            raise ValueError(f"start has shape {tuple(start.shape)}, but the samples have {sizes}")
        return sizes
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


def shape_of_known(model: Model, known: Tensor, count: int | None) -> tuple[int, ...] | None:
    """The batch that `known` stands for, where nothing else gives one."""
    if model.shape is None:
        return (len(known) if count is None else count, *known.shape[1:]) if known.ndim else None
    return (len(known), *model.shape) if count is None and known.ndim > len(model.shape) else None


def checked_mask(known: Any, mask: Any, sizes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Both with a row for each sample, or one for all. Values outside the mask may be anything."""
    if known is None or mask is None:
        raise ValueError("known and mask go together: the values, and True where they hold")
    known, mask = torch.as_tensor(known), torch.as_tensor(mask)
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only True and False")
    for name, part in ("known", known), ("mask", mask):
        if part.ndim > len(sizes) or any(
            n not in (1, size) for n, size in zip(part.shape[::-1], sizes[::-1], strict=False)
        ):
            raise ValueError(
                f"{name} has shape {tuple(part.shape)}, which does not broadcast to the samples' {sizes}"
            )
    known, mask, _ = torch.broadcast_tensors(
        known, mask.to(known.device).bool(), known.new_empty(1, *sizes[1:])
    )
    known = known.where(mask, 0).to(torch.promote_types(known.dtype, torch.float32))
    return check_data(known, "known"), mask
