"""A small class-conditional DiT, trained as a flow on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diffsamp.bench.suite.recipes import flow_loss, trained
from diffsamp.models.network import Network, wrap
from diffsamp.schedules import NoiseSchedule

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SHAPE, CLASSES, GUIDANCE = (1, 28, 28), 10, 3.0
TRAINING_STEPS, BATCH, UNLABELLED = 4000, 48, 0.15


class Transformer(nn.Module):
    def __init__(self, layers: int = 6):
        from diffusers import DiTTransformer2DModel

        super().__init__()
        self.dit = DiTTransformer2DModel(
            num_attention_heads=3,
            attention_head_dim=32,
            in_channels=1,
            num_layers=layers,
            sample_size=SHAPE[1],
            patch_size=4,
            num_embeds_ada_norm=CLASSES,
        )
        # As in the DiT paper, every block starts as the identity.
        gates = (block.norm1.linear for block in self.dit.transformer_blocks)
        for layer in *gates, self.dit.proj_out_1, self.dit.proj_out_2:
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, time: Tensor, label: Tensor) -> Tensor:
        return self.dit(x, 1000 * time, label).sample


def _read(path: Path, header: int) -> Tensor:
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))


def read_set(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """The pixels and labels of "train" or "t10k"."""
    pixels = _read(folder / f"{part}-images-idx3-ubyte.gz", 16).view(-1, *SHAPE)
    return pixels, _read(folder / f"{part}-labels-idx1-ubyte.gz", 8).long()


def _loss(folder: Path) -> Callable[[nn.Module], Tensor]:
    pixels, labels = read_set(folder, "train")

    def loss(network: nn.Module) -> Tensor:
        rows = torch.randint(len(pixels), (BATCH,))
        data, label = pixels[rows] / 127.5 - 1, labels[rows].where(torch.rand(BATCH) > UNLABELLED, CLASSES)
        return flow_loss(network, data, torch.randn_like(data), label=label)

    return loss


def guided(network: nn.Module) -> Network:
    on, off = {"label": torch.arange(CLASSES)}, {"label": torch.tensor([CLASSES])}
    return wrap(
        network,
        NoiseSchedule.flow(),
        "flow",
        shape=SHAPE,
        conditioning=on,
        unconditional=off,
        guidance=GUIDANCE,
    )


def transformer(folder: Path = DEBIAN_FOLDER) -> Network:
    return guided(trained("transformer", Transformer, partial(_loss, folder), TRAINING_STEPS, 2e-3))
