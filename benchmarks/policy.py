"""The suite's diffusion policy, in LeRobot's loop: python benchmarks/policy.py.

The task is to pass an obstacle on either side. The score is the RMS distance from the nearer valid path.
"""

from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from torch import Tensor, nn

import diffsamp as ds
from diffsamp.bench.suite.policy import CONFIG, paths, policy
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.evaluation.testbed import SEED
from diffsamp.support.tables import markdown_table

COUNT, CALLS = 2048, (3, 5, 10, 20)


def lerobot_loop(network: nn.Module, scheduler: Any, calls: int, x: Tensor, obs: Tensor) -> Tensor:
    scheduler.set_timesteps(calls)
    generator = torch.Generator().manual_seed(2)
    for t in scheduler.timesteps:
        output = network(x, torch.full(x.shape[:1], t, dtype=torch.long), obs)
        x = scheduler.step(output, t, x, generator=generator).prev_sample
    return x


def distance(actions: Tensor, obs: Tensor) -> float:
    gaps = torch.stack([actions - paths(obs, side) for side in (-1.0, 1.0)])
    return float(gaps.square().mean((2, 3)).sqrt().amin(0).mean())


def main() -> None:
    model: Any = policy()
    network, obs = model.fn, model.conditioning["conditional"]["obs"][:COUNT]
    noise = ds.randn((COUNT, *model.shape), SEED)
    ddpm, ddim = DDPMScheduler(**CONFIG), DDIMScheduler(**CONFIG)
    schedulers = {
        "Stock DDIM": ddim,
        "Stock DDPM": ddpm,
        "The scheduler, in place of DDIM": DiffsampScheduler.from_config(ddim.config),
        "The scheduler, in place of DDPM": DiffsampScheduler.from_config(ddpm.config),
    }
    samples = {
        name: [lerobot_loop(network, scheduler, calls, noise, obs) for calls in CALLS]
        for name, scheduler in schedulers.items()
    }
    samples["`ds.sample`"] = [ds.sample(model, noise=noise, steps=calls).samples for calls in CALLS]
    rows = [[name, *(f"{distance(each, obs):.4f}" for each in found)] for name, found in samples.items()]
    print(markdown_table(["Calls", *map(str, CALLS)], rows))


if __name__ == "__main__":
    main()
