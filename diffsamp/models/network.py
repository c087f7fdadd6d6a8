"""A user's network or function as a model, with conditioning and classifier-free guidance."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffsamp.models.base import Call, Model, per_row
from diffsamp.models.conditioning import Conditioning, expand, join
from diffsamp.models.last_layer import layers_of, with_features
from diffsamp.models.placement import compute_dtype, execution_device
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import to_denoised
from diffsamp.support.errors import ModelOutputError, check_integer, check_positive


def prediction_part(output: Any, x: Tensor) -> Tensor:
    """The prediction in a network's output, without any learned-variance channels."""
    if not isinstance(output, Tensor):
        output = getattr(output, "sample", output)
        output = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(output, Tensor):
        raise ModelOutputError(f"the model must return a tensor, got {type(output).__name__}")
    if output.shape == x.shape:
        return output
    if x.ndim > 1 and output.shape == (x.shape[0], 2 * x.shape[1], *x.shape[2:]):
        return output[:, : x.shape[1]]
    raise ModelOutputError(
        f"the model returned shape {tuple(output.shape)} for an input of shape {tuple(x.shape)}"
    )


class Network(Model):
    """What `wrap` and `load` return."""

    _device: torch.device | None = None
    _input_dtype: torch.dtype | None = None
    _tap: tuple[nn.Module, ...] = ()  # in a tuple, since it is no further source

    def __init__(
        self,
        fn: Callable[..., Any],
        schedule: NoiseSchedule,
        prediction: str,
        shape: Sequence[int] | None = None,
        integer_timesteps: bool = False,
        clip: float | None = None,
    ):
        if not callable(fn):
            raise TypeError(f"the model must be callable as fn(x, t), got {type(fn).__name__}")
        super().__init__(schedule, prediction)
        self.fn, self._predicts = fn, prediction
        self.clip = None if clip is None else check_positive("clip", clip)
        self.prediction = prediction if clip is None else "sample"
        self.shape = None if shape is None else tuple(check_integer("each size in shape", n) for n in shape)
        self.integer_timesteps = integer_timesteps
        if integer_timesteps:
            self.schedule = schedule.rounded()
        if clip is not None:
            self.schedule = self.schedule.clipped()
        self.conditioning = {"conditional": {}}

    def conditioned(
        self, conditioning: Conditioning, unconditional: Conditioning | None = None, guidance: float = 1.0
    ) -> Self:
        """The same network under other conditioning. Names missing from `unconditional` are shared."""
        if not math.isfinite(guidance):
            raise ValueError(f"guidance must be finite, got {guidance}")
        if guidance != 1 and not unconditional:
            raise ValueError("guidance needs `unconditional`, the inputs that stand for no condition")
        model = copy.copy(self)
        model.guidance = float(guidance)
        model.rows_per_sample = 1 if guidance == 1 else 2
        model.conditioning = {"conditional": conditioning}
        if guidance != 1:
            model.conditioning["unconditional"] = unconditional
        return model

    def with_guidance(self, guidance: float) -> Self:
        return self.conditioned(
            self.conditioning["conditional"], self.conditioning.get("unconditional"), guidance
        )

    def argument_names(self) -> list[str]:
        names = list(self.conditioning["conditional"])
        with suppress(TypeError, ValueError):  # scripted and built-in functions may have no signature
            parameters = inspect.signature(getattr(self.fn, "forward", self.fn)).parameters.values()
            names += [each.name for each in list(parameters)[2:] if each.kind is not each.VAR_KEYWORD]
        return list(dict.fromkeys(names))

    def conditioning_with(self, arguments: Conditioning) -> Conditioning:
        return {**self.conditioning, "conditional": {**self.conditioning["conditional"], **arguments}}

    @property
    def device(self) -> torch.device | None:
        return self._device or (execution_device(self.fn) if isinstance(self.fn, nn.Module) else None)

    @device.setter
    def device(self, device: torch.device | None) -> None:
        self._device = device

    @property
    def input_dtype(self) -> torch.dtype | None:
        return self._input_dtype or (compute_dtype(self.fn) if isinstance(self.fn, nn.Module) else None)

    @input_dtype.setter
    def input_dtype(self, dtype: torch.dtype | None) -> None:
        self._input_dtype = dtype

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        return self.caller(conditioning, x.shape[0])(x, time)

    def caller(self, conditioning: Conditioning, rows: int) -> Call:
        fn, dtype, whole, guidance = self.fn, self.input_dtype, self.integer_timesteps, self.guidance
        arguments = expand(conditioning["conditional"], rows) if conditioning["conditional"] else {}
        if guidance != 1:
            arguments = join(arguments, expand(conditioning["unconditional"], rows))

        def call(x: Tensor, time: Tensor) -> Tensor:
            x = x if dtype is None or x.dtype == dtype else x.to(dtype)
            time = time.round().long() if whole else time
            if guidance == 1:
                return prediction_part(fn(x, time, **arguments), x)
            both = torch.cat([x, x])
            output = prediction_part(fn(both, torch.cat([time, time]), **arguments), both)
            # Guidance magnifies rounding, so half-precision outputs are widened first.
            wide = output.to(torch.promote_types(x.dtype, torch.float32)).unflatten(0, (2, -1))
            return torch.lerp(wide[1], wide[0], guidance)

        turned = self._predicts == "flow" and not self.schedule.noise_at
        signed: Call = (lambda x, time: -call(x, time)) if turned else call
        limited = signed if self.clip is None else partial(self._clipped, signed, self.clip)
        return partial(with_features, limited, self._tap[0], guidance) if self._tap else limited

    def tapped(self, layer: int) -> Self:
        model = copy.copy(self)
        model._tap = (layers_of(self.fn)[layer][1],)
        return model

    def _clipped(self, call: Call, bound: float, x: Tensor, time: Tensor) -> Tensor:
        sigma = per_row(self.schedule.sigma(time), x)
        output = call(x.clone(), time.clone())
        return to_denoised(self._predicts, x, output, sigma, self.schedule.alpha(sigma)).clamp(-bound, bound)

    def unclipped(self) -> Self:
        model = copy.copy(self)
        model.clip, model.prediction = None, self._predicts
        return model

    def decode(self, samples: Tensor) -> Tensor:
        return super().decode(samples if self.clip is None else samples.clamp(-self.clip, self.clip))


def wrap(
    fn: Callable[..., Any],
    schedule: NoiseSchedule,
    prediction: str = "epsilon",
    *,
    shape: Sequence[int] | None = None,
    conditioning: Conditioning | None = None,
    unconditional: Conditioning | None = None,
    guidance: float = 1.0,
    integer_timesteps: bool = False,
    clip: float | None = None,
) -> Network:
    """Make a model of `fn(x, t, **conditioning)`, where `t` has one entry a row, in the model's units.

    Args:
        prediction: what `fn` returns: epsilon, sample, v, score or flow (noise − data). Twice the
            input's channels are read as a prediction and a learned variance, which is dropped.
        shape: of one sample, so that `sample` needs only a count.
        conditioning: keyword arguments of `fn`. Tensors have one row a sample, or one row for all.
        unconditional, guidance: classifier-free guidance, computed in one call of twice the rows.
        integer_timesteps: evaluate at whole timesteps only, and pass `t` as int64.
        clip: the data's range, for a model that was sampled with clipping. Each estimate of the data, and
            the result, is kept within ±`clip`.
    """
    network = Network(fn, schedule, prediction, shape, integer_timesteps, clip)
    return network.conditioned(conditioning or {}, unconditional, guidance)
