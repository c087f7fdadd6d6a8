"""The interface between the engine and anything that can be sampled."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import Tensor

from diffsamp.models.conditioning import Conditioning, map_tensors
from diffsamp.predictions import check_prediction, conversions
from diffsamp.schedules import NoiseSchedule


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


class Model(ABC):
    """A predictor with its noise schedule. Calls take the model's own input scale and time."""

    name: str | None = None  # on the hub, for a model loaded from there
    shape: tuple[int, ...] | None = None  # of one sample, where known
    device: torch.device | None = None  # None follows the input
    input_dtype: torch.dtype | None = None  # None takes the state's
    units: tuple[Tensor, Tensor] | None = None  # (offset, scale) from the network's scale to the data's
    guidance = 1.0
    rows_per_sample = 1
    replayable = False  # free of Python side effects, and so safe in a CUDA graph
    most_default_rows = 2**16

    def __init__(self, schedule: NoiseSchedule, prediction: str):
        if not isinstance(schedule, NoiseSchedule):
            raise TypeError(f"schedule must be a NoiseSchedule, got {type(schedule).__name__}")
        check_prediction(prediction, schedule)
        self.schedule = schedule
        self.prediction = prediction
        self.conditioning: Conditioning = {}
        self.graphs: dict[Hashable, Any] = {}  # captured rounds, which live as long as the model

    @property
    def graph_key(self) -> Hashable:
        """Whatever about the model a captured graph has fixed."""
        return None

    @abstractmethod
    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """The prediction, shaped like `x`. `conditioning` holds this call's rows of `self.conditioning`."""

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
        offset, scale = (part.to(samples) for part in self.units)
        return offset + scale * samples

    def undecoded(self) -> Self:
        """This model with its samples left on the network's scale, as its states are."""
        model = copy.copy(self)
        model.units = None
        return model

    def default_rows(self, shape: tuple[int, ...]) -> int:
        """Rows a call when the user sets no limit: 256, and more for small samples."""
        return min(max(256, 2**19 // math.prod(shape)), self.most_default_rows)

    def denoise(self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None = None) -> Tensor:
        """E[data | data + σ·noise = x]."""
        return self._estimate(x, sigma, conditioning)[0]

    def score(self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None = None) -> Tensor:
        """∇ log p(x) for x = data + σ·noise."""
        return self._estimate(x, sigma, conditioning)[1]

    def _estimate(
        self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None
    ) -> tuple[Tensor, Tensor]:
        level = per_row(torch.as_tensor(sigma, dtype=x.dtype, device=x.device).expand(len(x)), x)
        alpha = self.schedule.alpha(level)
        scaled = alpha * x
        time = self.schedule.seen_time(level.flatten())
        output = self(scaled, time, self.conditioning if conditioning is None else conditioning).to(x.dtype)
        data, noise = (a * scaled + b * output for a, b in conversions(self.prediction, level, alpha))
        return data, -noise / level
