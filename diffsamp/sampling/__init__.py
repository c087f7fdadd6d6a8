"""`sample`: from a model and a request to samples."""

from collections.abc import Callable, Sequence
from typing import Literal, Unpack

import torch
from torch import Tensor

from diffsamp.methods import MethodOptions
from diffsamp.models.base import Model
from diffsamp.plans import Plan
from diffsamp.sampling.request import batch_shape, check_room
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
    **options: Unpack[MethodOptions],
) -> Result:
    """Draw samples from `model`.

    Args:
        shape: (count, ...). `count` alone does for a model that knows its shape.
        noise: unit Gaussians to start from, in place of `shape`. With float64 the whole run is float64.
        seed, first: sample i depends on `seed` and `first` + i, and on nothing else. Without a seed,
            one is drawn, or given `noise` decides any further randomness.
        progress: show a progress bar.
        callback: gets a `Preview` after each model call. An exception from it ends the run.

    The arguments from `steps` on are `Sampler`'s.
    """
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
        **options,
    )
    if noise is None:
        check_room(batch_shape(model, shape, count, None), sampler.device or default_device())
    return joined(
        sampler.chunks(
            shape, count=count, noise=noise, seed=seed, first=first, progress=progress, callback=callback
        )
    )
