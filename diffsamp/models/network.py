"""A user's network or function as a model, with conditioning and classifier-free guidance."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from diffsamp.errors import ModelOutputError, check_integer
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning, expand, join
from diffsamp.schedules import NoiseSchedule


def prediction_part(output: Any, x: Tensor) -> Tensor:
    """The prediction in a network's output, without any learned-variance channels."""
    output = getattr(output, "sample", output)
    if isinstance(output, tuple) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise ModelOutputError(f"the model must return a tensor, got {type(output).__name__}")
    if output.shape == x.shape:
        return output
    if x.ndim > 1 and output.shape == (len(x), 2 * x.shape[1], *x.shape[2:]):
        return output[:, : x.shape[1]]
    raise ModelOutputError(
        f"the model returned shape {tuple(output.shape)} for an input of shape {tuple(x.shape)}"
    )


class Network(Model):
    """What `wrap` and `load` return."""

    def __init__(
        self,
        fn: Callable[..., Any],
        schedule: NoiseSchedule,
        prediction: str,
        shape: Sequence[int] | None = None,
        integer_timesteps: bool = False,
    ):
        if not callable(fn):
            raise TypeError(f"the model must be callable as fn(x, t), got {type(fn).__name__}")
        super().__init__(schedule, prediction)
        self.fn = fn
        self.shape = None if shape is None else tuple(check_integer("each size in shape", n) for n in shape)
        self.integer_timesteps = integer_timesteps
        if integer_timesteps:
            self.schedule = schedule.rounded()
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

    @property
    def _parameter(self) -> Tensor | None:
        return next(self.fn.parameters(), None) if isinstance(self.fn, nn.Module) else None

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        parameter = self._parameter
        return None if parameter is None else parameter.device

    @property
    def input_dtype(self) -> torch.dtype | None:  # type: ignore[override]
        parameter = self._parameter
        return parameter.dtype if parameter is not None and parameter.is_floating_point() else None

    @property
    def graph_key(self) -> Hashable:
        # A graph reads the weights where they were at capture.
        weights = self.fn.parameters() if isinstance(self.fn, nn.Module) else ()
        return self.guidance, tuple(weight.data_ptr() for weight in weights)

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        rows = expand(conditioning, len(x))
        x = x.to(self.input_dtype or x.dtype)
        time = time.round().long() if self.integer_timesteps else time
        if self.guidance == 1:
            return prediction_part(self.fn(x, time, **rows["conditional"]), x)
        both = torch.cat([x, x])
        output = self.fn(both, time.repeat(2), **join(rows["conditional"], rows["unconditional"]))
        # Guidance magnifies rounding, so half-precision outputs are widened first.
        wide = prediction_part(output, both).to(torch.promote_types(x.dtype, torch.float32))
        conditional, unconditional = wide.chunk(2)
        return torch.lerp(unconditional, conditional, self.guidance)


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
) -> Network:
    """Make a model of `fn(x, t, **conditioning)`, where `t` has one entry a row, in the model's units.

    Args:
        prediction: what `fn` returns: epsilon, sample, v, score or flow (noise − data). Twice the
            input's channels are read as a prediction and a learned variance, which is dropped.
        shape: of one sample, so that `sample` needs only a count.
        conditioning: keyword arguments of `fn`. Tensors have one row a sample, or one row for all.
        unconditional, guidance: classifier-free guidance, computed in one call of twice the rows.
        integer_timesteps: evaluate at whole timesteps only, and pass `t` as int64.
    """
    network = Network(fn, schedule, prediction, shape, integer_timesteps)
    return network.conditioned(conditioning or {}, unconditional, guidance)
