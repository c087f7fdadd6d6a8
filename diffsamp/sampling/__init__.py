"""`sample`: from a model and a request to samples."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from diffsamp.methods import MethodOptions
from diffsamp.models.base import Model, check_model
from diffsamp.models.conditioning import spread
from diffsamp.models.masked import Masked
from diffsamp.plans import Plan
from diffsamp.sampling.request import batch_shape, check_room, checked_mask, shape_of_known
from diffsamp.sampling.results import Preview, Result, joined
from diffsamp.sampling.sampler import Sampler
from diffsamp.support.devices import default_device

__all__ = ["Preview", "Result", "Sampler", "sample"]


def sample(
    model: Model,
    shape: Sequence[int] | None = None,
    *,
    count: int | None = None,
    noise: Tensor | None = None,
    seed: int | None = None,
    first: int = 0,
    start: Tensor | None = None,
    known: Tensor | None = None,
    mask: Tensor | None = None,
    progress: bool = False,
    callback: Callable[[Preview], None] | None = None,
    steps: int | None = None,
    method: str | None = None,
    plan: Plan | None = None,
    processors: int | Literal["auto"] | None = None,
    tolerance: float | None = None,
    sweeps: int | None = None,
    max_rows: int | None = None,
    device: torch.device | str | None = None,
    precision: str = "fp32",
    compile: bool = False,
    graph: bool | None = None,
    check_finite: bool = True,
    strength: float | None = None,
    differentiable: bool = False,
    **options: Unpack[MethodOptions],
) -> Result:
    """Draw samples from `model`.

    Args:
        shape: (count, ...). `count` alone does for a model that knows its shape.
        noise: unit Gaussians to start from, in place of `shape`. With float64 the whole run is float64.
        seed, first: sample i depends on `seed` and `first` + i, and on nothing else. Without a seed,
            one is drawn, or given `noise` decides any further randomness.
        start: data to add noise to, as far as `strength` says, and to sample from there.
        known, mask: values that the samples must have where `mask` is True. Both broadcast.
        progress: show a progress bar.
        callback: gets a `Preview` after each model call. An exception from it ends the run.

    The arguments from `steps` on are `Sampler`'s.
    """
    if known is not None or mask is not None:
        if shape is None and noise is None and start is None and isinstance(known, Tensor):
            shape = shape_of_known(check_model(model), known, count)
        known, mask = checked_mask(
            known, mask, sizes := batch_shape(check_model(model), shape, count, noise, start)
        )
        spread_out = copy.copy(model)
        spread_out.conditioning = spread(model.conditioning, sizes[0])
        model = Masked(spread_out, known, mask)
    sampler = Sampler(
        model,
        steps=steps,
        method=method,
        plan=plan,
        processors=processors,
        tolerance=tolerance,
        sweeps=sweeps,
        max_rows=max_rows,
        device=device,
        precision=precision,
        compile=compile,
        graph=graph,
        check_finite=check_finite,
        strength=strength,
        differentiable=differentiable,
        **options,
    )
    if noise is None:
        check_room(batch_shape(model, shape, count, None, start), sampler.device or default_device())
    chunks = sampler.chunks(
        shape,
        count=count,
        noise=noise,
        seed=seed,
        first=first,
        start=start,
        progress=progress,
        callback=callback,
    )
    result = joined(chunks)
    if known is None or mask is None:
        return result
    samples = result.samples
    return replace(result, samples=known.to(samples).where(mask.to(samples.device), samples))
