"""The models, data and commands behind the files in this folder, which earlier releases wrote."""

from pathlib import Path

import numpy as np
import torch

import diffsamp as ds
from diffsamp.optim import MSGD, msgd_mean
from diffsamp.training import from_array

SCHEDULE = ds.NoiseSchedule.from_config({})
JOB = ["sample", "mixture-2", "--count", "12", "--max-rows", "4", "--device", "cpu"]
TRAINING = {"width": 8, "batch": 4, "m": 2, "device": "cpu", "progress": False}


def ripples(x, t):
    """A noise prediction that is neither linear nor the same at all frequencies."""
    sigma = SCHEDULE.sigma(t).reshape(-1, 1, 1, 1)
    plain = x * (1 + sigma**2).sqrt()
    return (
        (plain - 0.5 * (0.5 * (plain + plain.roll(1, -1)) / (1 + sigma)).tanh()) * sigma / (sigma**2 + 0.01)
    )


def planned_samples(plan, shape):
    model = ds.wrap(ripples, SCHEDULE, shape=shape)
    return ds.sample(model, count=1, seed=0, plan=plan, device="cpu").samples


def scheduled_samples(scheduler):
    x = ds.randn((1, 2, 3, 3), 0)
    scheduler.set_timesteps(3)
    for t in scheduler.timesteps:
        x = scheduler.step(ripples(x, t), t, x).prev_sample
    return x


def optimizer_for(weights):
    return MSGD([weights], lr=0.05, m=4, momentum=0.9, seed=3)


def descend(weights, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        msgd_mean((ds.randn((16, 3), 0).double() - weights).square().sum(1), optimizer).backward()
        optimizer.step()


def table():
    return from_array(ds.randn((20, 3), 0).numpy().round(2), np.arange(20) % 2)


def trained_samples(folder):
    plan = ds.Plan.load(
        Path(__file__).parent / "version-1" / "flow-plan.json"
    )  # that release's 3 steps of auto
    return ds.sample(ds.load(folder, device="cpu"), count=2, plan=plan, seed=0).samples


def new_weights(values=(0.0, 0.0, 0.0)):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)
