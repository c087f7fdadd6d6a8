"""The converged solution that every error is measured from."""

import numpy as np
from torch import Tensor

from diffsamp.methods.auto import auto_grid
from diffsamp.methods.sde import second_order
from diffsamp.models.analytic import Analytic
from diffsamp.models.base import Model
from diffsamp.sampling import sample
from diffsamp.schedules import DiscreteSchedule
from diffsamp.support.devices import true_float32

NETWORK_STEPS = 120
EXACT_STEPS = 600


def reference_steps(model: Model) -> int:
    schedule = model.schedule
    if isinstance(schedule, DiscreteSchedule) and schedule.rounding is not None:
        return min(NETWORK_STEPS, len(schedule.sigmas))  # repeated timesteps would make it first order
    return EXACT_STEPS if isinstance(model, Analytic) else NETWORK_STEPS


def converged(model: Model, noise: Tensor, steps: int | None = None) -> Tensor:
    """The unclipped probability-flow solution, denoised at the model's lowest level."""
    steps = steps or reference_steps(model)
    with true_float32():
        return sample(model, noise=noise, method="unipc", order=3, grid="log", steps=steps).samples


def converged_with_noise(model: Model, noise: Tensor) -> Tensor:
    """The solution of the SDE with η = 1 on the path that `noise` selects, by an integrator with no fit."""
    levels = np.unique(auto_grid(model.schedule, reference_steps(model)))[::-1].copy()
    with true_float32():
        return sample(model, noise=noise, plan=second_order(levels, 1.0)).samples
