"""Train a small diffusion policy, and sample it in LeRobot's loop: python benchmarks/policy.py [WEIGHTS].

The task is to pass an obstacle on either side. The score is the RMS distance from the nearer valid path.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.support.tables import markdown_table

# LeRobot's defaults for its diffusion policy.
CONFIG = {"num_train_timesteps": 100, "beta_schedule": "squaredcos_cap_v2", "clip_sample": True}
HORIZON, WIDTH, TRAINING_STEPS, COUNT = 16, 32, 4000, 2048
CALLS = (3, 5, 10, 20)


def paths(obs: Tensor, side: Tensor | float) -> Tensor:
    """From height obs[:, 0] to height obs[:, 1], bulging to one side: (count, 2, horizon)."""
    along = torch.linspace(0, 1, HORIZON)
    height = torch.lerp(obs[:, :1], obs[:, 1:], along) + 0.6 * side * (torch.pi * along).sin()
    return torch.stack([(2 * along - 1).expand_as(height), height], 1)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv1d(size, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish())
            for size in (inputs, outputs)
        )
        self.film, self.skip = nn.Linear(2 * WIDTH, 2 * outputs), nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.film(context)[..., None].chunk(2, 1)
        return self.second(self.first(x) * (1 + scale) + shift) + self.skip(x)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.context = nn.Sequential(
            nn.Linear(34, 2 * WIDTH), nn.Mish(), nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Mish()
        )
        sizes = (2, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, 2 * WIDTH), (3 * WIDTH, WIDTH)
        self.blocks, self.last = nn.ModuleList(Block(*size) for size in sizes), nn.Conv1d(WIDTH, 2, 1)

    def forward(self, x: Tensor, time: Tensor, obs: Tensor) -> Tensor:
        angles = time[:, None] * torch.logspace(0, -4, 16)
        context = self.context(torch.cat([angles.sin(), angles.cos(), obs], 1))
        down, deep, deeper, up = self.blocks
        fine = down(x, context)
        coarse = deeper(deep(nn.functional.avg_pool1d(fine, 2), context), context)
        return self.last(up(torch.cat([fine, coarse.repeat_interleave(2, -1)], 1), context))


def observations(count: int) -> Tensor:
    return 0.8 * torch.rand(count, 2) - 0.4


def train(network: nn.Module) -> None:
    optimizer, scheduler = torch.optim.AdamW(network.parameters(), 3e-3, fused=True), DDPMScheduler(**CONFIG)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        obs, time = observations(64), torch.randint(100, (64,))
        data = paths(obs, torch.randn(64, 1).sign())
        noise = torch.randn_like(data)
        optimizer.zero_grad()
        (network(scheduler.add_noise(data, noise, time), time, obs) - noise).square().mean().backward()
        optimizer.step()
        decay.step()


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


def trained(weights: Path) -> nn.Module:
    torch.manual_seed(0)
    network = UNet()
    if not weights.exists():
        train(network)
        weights.parent.mkdir(parents=True, exist_ok=True)
        save_file(network.state_dict(), weights)
    network.load_state_dict(load_file(weights))
    return network.eval().requires_grad_(False)


def main(weights: str = "out/policy.safetensors") -> None:
    network = trained(Path(weights))
    torch.manual_seed(1)
    noise, obs = torch.randn(COUNT, 2, HORIZON), observations(COUNT)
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
    model = ds.wrap(network, ds.NoiseSchedule.from_config(CONFIG), conditioning={"obs": obs}, clip=1.0)
    samples["`ds.sample`"] = [ds.sample(model, noise=noise, steps=calls).samples for calls in CALLS]
    rows = [[name, *(f"{distance(each, obs):.4f}" for each in found)] for name, found in samples.items()]
    print(markdown_table(["Calls", *map(str, CALLS)], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
