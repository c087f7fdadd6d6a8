"""Models to time. Those with random weights cost what the real ones do, and need no download."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from diffsamp.loading import load
from diffsamp.models.analytic import GaussianMixture
from diffsamp.models.base import Model
from diffsamp.models.checkpoints import from_unet
from diffsamp.models.conditioning import placed
from diffsamp.models.network import wrap
from diffsamp.models.targets import TARGETS, paper_gaussian
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.seeds import randn


class Transformer(nn.Module):
    """Attention over the 2×2 patches of a latent, with time added to each."""

    def __init__(self, channels: int, side: int, width: int, depth: int, heads: int):
        super().__init__()
        self.patches = nn.Conv2d(channels, width, 2, stride=2)
        self.places = nn.Parameter(torch.randn((side // 2) ** 2, width))
        self.time = nn.Linear(1, width)
        options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(depth))
        self.blocks = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 4 * channels))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(2).mT + self.places + self.time(time[:, None, None] / 1000)
        return nn.functional.fold(self.blocks(tokens).mT, x.shape[2:], 2, stride=2)


class Policy(nn.Module):
    """A robot's next actions from its observation: an MLP with a sinusoidal embedding of time."""

    frequencies: Tensor

    def __init__(self, actions: int, observed: int, width: int, depth: int):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -4, 16))
        sizes = [actions + 32 + observed, *[width] * depth]
        hidden = (layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Mish()))
        self.layers = nn.Sequential(*hidden, nn.Linear(width, actions))

    def forward(self, x: Tensor, time: Tensor, obs: Tensor) -> Tensor:
        angles = time[:, None] * self.frequencies
        return self.layers(torch.cat([x.flatten(1), angles.sin(), angles.cos(), obs], 1)).view_as(x)


def _pure(fn: Callable[..., Tensor], prediction: str, shape: Sequence[int]) -> Model:
    model = wrap(fn, NoiseSchedule.from_config({}), prediction, shape=shape)
    model.replayable = True
    return model


def free(shape: Sequence[int] = (4, 64, 64)) -> Model:
    """It returns its input, so all the time is the sampler's."""
    return _pure(lambda x, time: x, "epsilon", shape)


def dit(channels: int = 4, side: int = 32, width: int = 1152, depth: int = 28, heads: int = 16) -> Model:
    """By default, DiT-XL/2's tokens and blocks."""
    return _pure(Transformer(channels, side, width, depth, heads).eval(), "v", (channels, side, side))


def policy(horizon: int = 16, joints: int = 7, observed: int = 32, width: int = 256, depth: int = 3) -> Model:
    network, schedule = Policy(horizon * joints, observed, width, depth).eval(), NoiseSchedule.from_config({})
    return wrap(network, schedule, shape=(horizon, joints), conditioning={"obs": randn((1, observed), 0)})


def cifar10_unet(width: int = 128, layers: int = 2) -> Model:
    """By default, the architecture of google/ddpm-cifar10-32."""
    from diffusers import UNet2DModel

    unet = UNet2DModel(
        sample_size=32,
        block_out_channels=(width, 2 * width, 2 * width, 2 * width),
        layers_per_block=layers,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    return from_unet(unet, {})


def mixture(components: int = 16, dimensions: int = 2, variance: float = 0.01) -> Model:
    return GaussianMixture(
        torch.full((components,), 1 / components), randn((components, dimensions), 0), variance
    )


WORKLOADS: dict[str, Callable[..., Model]] = {
    **TARGETS,
    "free": free,
    "mixture": mixture,
    "paper-gaussian": paper_gaussian,
    "policy-random": policy,
    "dit-random": dit,
    "cifar10-random": cifar10_unet,
}


def open_workload(name: str, size: dict[str, Any], device: torch.device) -> Model:
    """One of `WORKLOADS`, with `size` as its arguments, or a checkpoint."""
    if name not in WORKLOADS:
        return load(name, device=device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = WORKLOADS[name](**size)
    if isinstance(network := getattr(model, "fn", None), nn.Module):
        network.requires_grad_(False).to(device)
    model.conditioning = placed(model.conditioning, device)
    return model
