"""Other people's samplers with fresh noise: diffusers' own, on each sample's Brownian path."""

import sys
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from diffsamp.evaluation.peers import SPACINGS, NoisePredictor, Solver, make_scheduler
from diffsamp.methods.grids import named_grid
from diffsamp.models.base import Model
from diffsamp.models.modes import evaluating
from diffsamp.plans.path import Path, mixed_noise
from diffsamp.sampling import sample
from diffsamp.support.seeds import keys_from_noise


def _ancestral(grid: str, model: Model, noise: Tensor, steps: int) -> Tensor:
    """On our engine, since diffusers' takes only one kind of grid. The tests show that they agree."""
    return sample(
        model, noise=noise, method="ddim", eta=1.0, sigmas=named_grid(grid, model.schedule, steps)
    ).samples


@torch.no_grad()
def _scheduler_run(name: str, options: dict[str, Any], model: Model, noise: Tensor, steps: int) -> Tensor:
    scheduler = make_scheduler(name, model.schedule, **options)
    scheduler.set_timesteps(steps)
    scheduler.set_begin_index(0)
    levels, keys = scheduler.sigmas.double().numpy(), keys_from_noise(noise)
    predict, top = NoisePredictor(model, scheduler.sigmas, noise, {"graph": False}), float(levels[0])
    x = noise * (top / (1 + top**2) ** 0.5) if model.schedule.kind == "edm" else noise
    terms = (part.to(noise.device) for part in Path(np.minimum.accumulate(levels), 1.0).table)
    with evaluating(model.sources()):
        for index, (timestep, counters, weights) in enumerate(zip(scheduler.timesteps, *terms, strict=True)):
            fresh = mixed_noise(keys, counters, weights, noise[0].numel()).view_as(noise)
            with patch.object(sys.modules[type(scheduler).__module__], "randn_tensor", return_value=fresh):
                x = scheduler.step(predict(x[None], index)[0], timestep, x, return_dict=False)[0]
    return model.undecoded().decode(x)


def noisy_peers() -> dict[str, Solver]:
    """All solve the SDE of η = 1, except SA-Solver as it comes, which adds noise at some timesteps only."""
    solvers: dict[str, Solver] = {}
    for grid, spacing in SPACINGS.items():
        solvers[f"Euler ancestral {grid}"] = partial(_ancestral, grid)
        for kind in "midpoint", "heun":
            options = {"algorithm_type": "sde-dpmsolver++", "solver_type": kind, **spacing}
            solvers[f"DPM++ 2M SDE {kind} {grid}"] = partial(
                _scheduler_run, "DPMSolverMultistepScheduler", options
            )
        for kind, tau in ("stock", None), ("τ=1", lambda time: 1):
            solvers[f"SA-Solver {kind} {grid}"] = partial(
                _scheduler_run, "SASolverScheduler", {"tau_func": tau, **spacing}
            )
    return solvers
