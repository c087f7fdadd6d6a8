"""Other people's solvers, run on any of our models: diffusers' own schedulers, and iPNDM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import diffsamp as ds
from diffsamp.models.base import Model
from diffsamp.schedules import DiscreteSchedule, NoiseSchedule

Solver = Callable[[Model, Tensor, int], Tensor]  # (model, unit noise, model calls) → samples

MULTISTEP = {
    "DPM-Solver++": "DPMSolverMultistepScheduler",
    "UniPC": "UniPCMultistepScheduler",
    "DEIS": "DEISMultistepScheduler",
}
SPACINGS: dict[str, dict[str, bool]] = {
    "time": {},
    "karras": {"use_karras_sigmas": True},
    "log": {"use_exponential_sigmas": True},
}


def training_levels(schedule: NoiseSchedule) -> np.ndarray:
    """The ascending table of σ from which diffusers' schedulers take their grids."""
    if isinstance(schedule, DiscreteSchedule):
        return schedule.sigmas.clip(max=4096)  # diffusers' stand-in for zero SNR
    if schedule.kind == "edm":  # it has no time of its own; quadratic spacing adds a grid to try
        return np.linspace(schedule.sigma_min**0.5, schedule.sigma_max**0.5, 1000) ** 2
    return schedule.uniform_in_time(1000, top=min(schedule.sigma_max, 1e4)).flip(0).numpy()


def make_scheduler(name: str, schedule: NoiseSchedule, **options: Any) -> Any:
    """A diffusers scheduler that takes noise predictions at `schedule`'s levels."""
    import diffusers

    levels = training_levels(schedule)
    scheduler = getattr(diffusers, name)(num_train_timesteps=len(levels), **options)
    # Through float32 betas, the smallest levels would be several percent off.
    scheduler.alphas_cumprod = torch.from_numpy(1 / (1 + levels**2))
    return scheduler


@torch.no_grad()
def run_scheduler(name: str, options: dict[str, Any], model: Model, noise: Tensor, steps: int) -> Tensor:
    """The loop of a diffusers pipeline.

    The model is told the scheduler's exact level. Pipelines tell it a rounded timestep, which adds
    an error that is no fault of the solver.
    """
    schedule = model.schedule
    scheduler = make_scheduler(name, schedule, **options)
    scheduler.set_timesteps(steps)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)  # repeated timesteps would mislead its search
        levels = scheduler.sigmas.tolist()
    else:
        levels = training_levels(schedule)[scheduler.timesteps.numpy()].tolist()
    x = noise * (levels[0] / (1 + levels[0] ** 2) ** 0.5 if schedule.kind == "edm" else 1)
    for timestep, sigma in zip(scheduler.timesteps, levels, strict=False):
        predicted_noise = -sigma * model.score(x * (1 + sigma**2) ** 0.5, sigma)
        x = scheduler.step(predicted_noise, timestep, x).prev_sample
    return x


def run_ipndm(order: int, grid: str, model: Model, noise: Tensor, steps: int) -> Tensor:
    return ds.sample(model, noise=noise, steps=steps, method="ipndm", order=order, grid=grid).samples


def peers() -> dict[str, Solver]:
    """Every peer at every sensible order and grid, by name."""
    solvers: dict[str, Solver] = {}
    for spacing in ("leading", "trailing"):
        options: dict[str, Any] = {"timestep_spacing": spacing, "clip_sample": False}
        solvers[f"DDIM {spacing}"] = partial(run_scheduler, "DDIMScheduler", options)
    for grid, spacing_options in SPACINGS.items():
        for label, name in MULTISTEP.items():
            for order in (2, 3):
                options = {"solver_order": order, **spacing_options}
                solvers[f"{label}-{order} {grid}"] = partial(run_scheduler, name, options)
        for order in (2, 3, 4):
            solvers[f"iPNDM-{order} {grid}"] = partial(run_ipndm, order, grid)
    return solvers
