"""The score networks of the galaxygrad package: MLP-Mixers on 4×4 patches of galaxy images."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diffsamp.models.base import per_row
from diffsamp.models.network import Network, wrap
from diffsamp.schedules import NoiseSchedule

PATCH, BLOCKS = 4, 4
SCHEDULE = NoiseSchedule.vp(10, 10)  # they were trained with a rate of 1, up to time 10


def _holding(layer: nn.Module, arrays: Iterator[Tensor]) -> nn.Module:
    """`layer`, with the next two arrays as its weight and bias."""
    layer.load_state_dict({"weight": next(arrays), "bias": next(arrays).view_as(layer.get_parameter("bias"))})
    return layer


def _perceptron(arrays: list[Tensor]) -> nn.Module:
    (hidden, size), source = arrays[0].shape, iter(arrays)
    return nn.Sequential(
        _holding(nn.Linear(size, hidden), source), nn.ReLU(), _holding(nn.Linear(hidden, size), source)
    )


def _norm(arrays: list[Tensor]) -> nn.Module:
    return _holding(nn.LayerNorm(arrays[0].shape), iter(arrays))


class Mixer(nn.Module):
    """From the leaves of its Equinox module, in the order in which they were saved."""

    def __init__(self, leaves: list[Tensor]):
        super().__init__()
        width, patches = leaves[-1].shape
        self.side = PATCH * math.isqrt(patches)
        self.embed = _holding(nn.Conv2d(2, width, PATCH, PATCH), iter(leaves))
        # Equinox's transposed convolution has its kernel the other way round.
        kernel = leaves[2].transpose(0, 1).flip(2, 3)
        self.unembed = _holding(nn.ConvTranspose2d(width, 1, PATCH, PATCH), iter([kernel, leaves[3]]))
        self.halves = nn.ModuleList()  # they mix patches and channels in turn
        for block in range(BLOCKS):
            own = leaves[4 + 12 * block :]
            self.halves += (nn.Sequential(_norm(own[8 + 2 * i :]), _perceptron(own[4 * i :])) for i in (0, 1))
        self.norm = _norm(leaves[-2:])

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        patches = self.embed(torch.cat([x, per_row(time, x).expand_as(x)], 1))
        hidden = patches.flatten(2)
        for half in self.halves:
            hidden = (hidden + half(hidden)).mT
        return self.unembed(self.norm(hidden).reshape_as(patches))


def galaxies(path: Path) -> Network:
    """From an `eqx_NAME.eqx` file, which is NumPy arrays end to end."""
    arrays = []
    with path.open("rb") as file:
        while file.peek(1):
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    leaves = [torch.tensor(array) for array in arrays if array.ndim]
    if len(leaves) != 6 + 12 * BLOCKS:
        raise ValueError(f"{path} is not one of galaxygrad's mixers: it holds {len(leaves)} arrays")
    network = Mixer(leaves).requires_grad_(False)
    return wrap(network, SCHEDULE, "score", shape=(1, network.side, network.side))
