"""A diffusion policy: a 1-D UNet that passes an obstacle on either side, with LeRobot's default config."""

import torch
from torch import Tensor, nn

from diffsamp.bench.suite.recipes import trained
from diffsamp.models.base import per_row
from diffsamp.models.network import Network, wrap
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.seeds import randn

CONFIG = {"num_train_timesteps": 100, "beta_schedule": "squaredcos_cap_v2", "clip_sample": True}
SCHEDULE = NoiseSchedule.from_config(CONFIG)
HORIZON, WIDTH, TRAINING_STEPS, BATCH, OBSERVATIONS = 16, 32, 4000, 64, 2048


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


def observations(unit_noise: Tensor) -> Tensor:
    """Uniform heights."""
    return 0.4 * torch.erf(unit_noise / 2**0.5)


def _loss(network: nn.Module) -> Tensor:
    obs, time = observations(torch.randn(BATCH, 2)), torch.randint(100, (BATCH,))
    data = paths(obs, torch.randn(BATCH, 1).sign())
    noise, sigma = torch.randn_like(data), per_row(SCHEDULE.sigma(time), data)
    return nn.functional.mse_loss(network(SCHEDULE.alpha(sigma) * (data + sigma * noise), time, obs), noise)


def policy() -> Network:
    network = trained("policy", UNet, lambda: _loss, TRAINING_STEPS, 3e-3)
    conditioning = {"obs": observations(randn((OBSERVATIONS, 2), 1))}
    return wrap(
        network, SCHEDULE, shape=(2, HORIZON), conditioning=conditioning, integer_timesteps=True, clip=1.0
    )
