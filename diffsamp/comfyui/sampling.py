"""Our samplers and grid, in ComfyUI's conventions."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.k_diffusion import plain_schedule, sample_diffsamp
from diffsamp.methods import drop_in_method, make_plan
from diffsamp.methods.midway import grid_from
from diffsamp.plans import Plan
from diffsamp.schedules import DiscreteSchedule, NoiseSchedule
from diffsamp.support.seeds import randn


def trained_schedule(sampling: Any) -> NoiseSchedule:
    """The noise schedule that a `model_sampling` object describes."""
    from comfy.model_sampling import CONST

    for kind in type(sampling).__mro__:
        if kind.__name__.startswith("IMG_TO_IMG"):
            raise ValueError(f"this model's sampling is {kind.__name__}, which does not start from noise")
    table = sampling.sigmas.detach().cpu().double()
    if isinstance(sampling, CONST):
        middle = float(table[len(table) // 2 - 1])  # time ½, after the shift
        return NoiseSchedule.flow(middle / (1 - middle))
    if not sampling.timestep(sampling.sigmas[-1:]).is_floating_point():
        return DiscreteSchedule(table.numpy()).rounded()
    return NoiseSchedule.edm(float(table[0]), float(table[-1]), getattr(sampling, "sigma_data", 1.0) / 2)


def _nearest(table: Tensor, sigma: Tensor) -> Tensor:
    nearest = table[torch.bucketize(sigma.contiguous(), (table[1:] * table[:-1]).sqrt())]
    return torch.where(sigma > 0, nearest, sigma)


def _rounding_schedule(trained: DiscreteSchedule, sigmas: Tensor) -> NoiseSchedule:
    """For a denoiser that rounds σ to a training timestep."""
    given = sigmas.cpu().double()
    # The ends stay, since other nodes add and expect noise at exactly those levels.
    kept = (given > trained.sigma_max) | (given < trained.sigma_min)
    kept[[0, -1]] = True
    table = torch.cat([torch.from_numpy(trained.sigmas), given[kept & (given > 0)]]).unique()
    return plain_schedule(float(table[0]), float(table[-1])).rounded(partial(_nearest, table))


def comfy_sigmas(levels: np.ndarray, schedule: NoiseSchedule) -> Tensor:
    sigmas = torch.from_numpy(levels)
    return (schedule.time(sigmas) if schedule.kind == "flow" else sigmas).float()


def sample(
    model: Any,
    x: Tensor,
    sigmas: Tensor,
    extra_args: dict[str, Any],
    plan: Plan | None = None,
    midway: bool = False,
    **options: Any,
) -> Tensor:
    """The function of a `KSAMPLER`."""
    if len(sigmas) < 2:
        return x
    sampling = model.inner_model.inner_model.model_sampling
    trained = trained_schedule(sampling)
    if plan is not None:
        _check_fits(plan, trained, tuple(x.shape[1:]), getattr(model.inner_model, "cfg", 1))
    if plan is not None and not midway:
        # A plan starts from unit noise, which ComfyUI only provides at the model's highest level.
        x = sampling.noise_scaling(sigmas[0], model.noise, model.latent_image, True)
    seed, draws = extra_args.get("seed") or 0, itertools.count(len(x), len(x))

    def noise(sigma: Tensor, next_sigma: Tensor) -> Tensor:
        return randn(x.shape, seed, first=next(draws), device=x.device)

    schedule = trained if trained.kind == "flow" else None
    is_euler = (
        options.get("method") is None and sigmas[0] > sigmas[-1] and drop_in_method(len(sigmas) - 1) == "ddim"
    )
    if plan is None and isinstance(trained, DiscreteSchedule) and not is_euler:
        schedule = _rounding_schedule(trained, sigmas)
    options["noise_sampler"] = noise if options.get("segments") else None
    options["s_noise"] = getattr(sampling, "noise_scale", 1.0)
    return sample_diffsamp(model, x, sigmas, extra_args, plan=plan, schedule=schedule, **options)


def _check_fits(plan: Plan, schedule: NoiseSchedule, shape: tuple[int, ...], cfg: float) -> None:
    fitted = shape if plan.fitted_for is None else plan.fitted_for.shape
    packed = len(fitted) == 2 and math.prod(fitted) == math.prod(shape)  # diffusers keeps Flux's as tokens
    # At cfg 1, any guidance is an input of the network, which a sampler cannot see.
    plan.check_fits(schedule, None if packed else shape, None if cfg == 1 else cfg)


def auto_sigmas(sampling: Any, steps: int, denoise: float = 1.0) -> Tensor:
    schedule = trained_schedule(sampling)
    levels = make_plan(schedule, "auto", steps).levels()
    if denoise < 1:
        levels = grid_from(levels, schedule, level_at(sampling, denoise), steps)
    return comfy_sigmas(levels, schedule)


def level_at(sampling: Any, denoise: float) -> float:
    """Where ComfyUI's "simple" scheduler starts."""
    schedule = trained_schedule(sampling)
    start = sampling.sigmas[max(0, round(denoise * len(sampling.sigmas)) - 1)].cpu().double()
    return float(schedule.sigma(start) if schedule.kind == "flow" else start)
