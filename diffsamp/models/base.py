"""The interface between the engine and anything that can be sampled."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.models.conditioning import Conditioning, map_tensors, placed
from diffsamp.models.modes import evaluating
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import check_prediction, conversions
from diffsamp.support.devices import default_device, free_bytes, upload
from diffsamp.support.memo import Memo

Call = Callable[[Tensor, Tensor], Tensor]  # a model whose conditioning is settled: (x, time) → prediction

SMALL_CALL_BYTES = 2**28  # below this, it is not worth asking the device what it has free


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def levels_for(sigma: Tensor | float, x: Tensor) -> Tensor:
    """σ for each row of `x`."""
    if isinstance(sigma, (int, float)):
        return x.new_full(x.shape[:1], sigma)
    return upload(torch.as_tensor(sigma), x.device, x.dtype).expand(x.shape[0])


class Model(ABC):
    """A predictor with its noise schedule. Calls take the model's own input scale and time."""

    name: str | None = None  # on the hub, for a model loaded from there
    shape: tuple[int, ...] | None = None  # of one sample, where known
    device: torch.device | None = None  # None follows the input
    input_dtype: torch.dtype | None = None  # None takes the state's
    units: tuple[Tensor, Tensor] | None = None  # (offset, scale) from the network's scale to the data's
    guidance = 1.0
    guidance_rescale = 0.0
    rows_per_sample = 1
    replayable = False  # free of Python side effects, and so safe in a CUDA graph
    most_default_rows = 2**16
    bytes_an_element = (
        2048  # that a call takes for each element of its input; a float32 UNet needs about 1,700
    )

    def __init__(self, schedule: NoiseSchedule, prediction: str):
        if not isinstance(schedule, NoiseSchedule):
            raise TypeError(f"schedule must be a NoiseSchedule, got {type(schedule).__name__}")
        check_prediction(prediction, schedule)
        self.schedule = schedule
        self.prediction = prediction
        self.conditioning: Conditioning = {}
        self.kept = Memo()  # what is worth keeping between calls; copies under other conditioning share it

    def sources(self) -> list[Any]:
        """The networks, functions and tensors that its outputs come from."""
        return [value for value in vars(self).values() if callable(value) or isinstance(value, Tensor)]

    @abstractmethod
    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """The prediction, shaped like `x`. `conditioning` holds this call's rows of `self.conditioning`."""

    def caller(self, conditioning: Conditioning, rows: int) -> Call:
        """This model for many calls of `rows` rows, with whatever they share done once."""
        return partial(self, conditioning=conditioning)

    def argument_names(self) -> list[str]:
        """The keywords that its network is known to take."""
        return []

    def conditioning_with(self, arguments: Conditioning) -> Conditioning:
        """Its conditioning, with these keyword arguments of its network added or replaced."""
        if arguments:
            raise TypeError(f"this model takes no conditioning, but got {', '.join(arguments)}")
        return self.conditioning

    def on(self, device: torch.device | str | None) -> Self:
        """This model, to be run on `device` if it has none of its own."""
        model = copy.copy(self)
        if self.device is None and device is not None:
            model.device = torch.device(device)
        return model

    def apart(self) -> Self:
        """This model, sharing no graphs or measurements with it."""
        model = copy.copy(self)
        model.kept = Memo()
        return model

    def for_rows(self, rows: Tensor) -> Self:
        """This model for the samples `rows`, going round its rows of conditioning as often as needed."""
        model = copy.copy(self)
        model.conditioning = map_tensors(
            lambda part: part if len(part) == 1 else part[rows % len(part)], self.conditioning
        )
        return model

    def decode(self, samples: Tensor) -> Tensor:
        """Samples in the units of the model's data."""
        if self.units is None:
            return samples
        offset, scale = (upload(part, samples.device, samples.dtype) for part in self.units)
        return offset + scale * samples

    def encode(self, data: Tensor) -> Tensor:
        """The inverse of `decode`. A constant column has no scale."""
        if self.units is None:
            return data
        offset, scale = (upload(part, data.device) for part in self.units)
        return ((data - offset) / scale.where(scale > 0, 1)).float()

    def undecoded(self) -> Self:
        """This model with its samples left on the network's scale, as its states are."""
        model = copy.copy(self)
        model.units = None
        return model

    def unclipped(self) -> Self:
        """This model with its network's outputs as they are."""
        return self

    def stock_levels(self, steps: int) -> Tensor:
        """σ at each call of the sampler that such a model comes with."""
        return self.schedule.uniform_in_time(steps + 1)[:-1]

    def stock_scheduler(self) -> Any:
        """The diffusers scheduler that it came with, if any."""
        return None

    def with_timesteps(self, scheduler: Any, steps: int) -> Any:
        """A copy of a diffusers scheduler, set for that many steps of this model."""
        scheduler = copy.deepcopy(scheduler)
        scheduler.set_timesteps(steps)
        return scheduler

    def with_guidance(self, guidance: float) -> Self:
        raise ValueError("this model has no guidance")

    def tapped(self, layer: int) -> Self:
        """This model, with the input of one of its network's layers after each row's flat prediction."""
        raise TypeError("heads need a network, from diffsamp.wrap or diffsamp.load")

    def default_rows(
        self, shape: tuple[int, ...], device: torch.device | None = None, wanted: float = math.inf
    ) -> int:
        """Rows a call when the user sets no limit: 256, more for small samples, fewer if memory is short.

        `wanted` is how many the job could use.
        """
        size = math.prod(shape)
        rows, each = min(max(256, 2**19 // size), self.most_default_rows), size * self.bytes_an_element
        if min(rows, wanted) * each <= SMALL_CALL_BYTES:
            return rows
        affordable = max(1, free_bytes(device or self.device or default_device()) // (2 * each))
        # A power of two, so that small changes in the free memory do not change the shapes.
        return max(self.rows_per_sample, min(rows, 1 << (affordable.bit_length() - 1)))

    def denoise(self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None = None) -> Tensor:
        """E[data | data + σ·noise = x]."""
        return self._estimate(x, sigma, conditioning)[0]

    def score(self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None = None) -> Tensor:
        """∇ log p(x) for x = data + σ·noise."""
        return self._estimate(x, sigma, conditioning)[1]

    def _estimate(
        self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None
    ) -> tuple[Tensor, Tensor]:
        level = per_row(levels_for(sigma, x), x)
        alpha = self.schedule.alpha(level)
        scaled = alpha * x
        time = self.schedule.seen_time(level.flatten())
        inputs = placed(self.conditioning if conditioning is None else conditioning, x.device)
        with evaluating(self.sources()):
            output = self(scaled.clone(), time, inputs).to(x.dtype)
        data, noise = (a * scaled + b * output for a, b in conversions(self.prediction, level, alpha))
        return data, -noise / level


def check_model(model: Model) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"expected a diffsamp model, got {type(model).__name__}; use diffsamp.load for a checkpoint "
            "or diffsamp.wrap for a network"
        )
    return model
