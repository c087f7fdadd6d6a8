"""A flow to a checkerboard in the plane, and its straightened reflow (Liu, Gong and Liu, 2023)."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from diffsamp.bench.suite.recipes import flow_loss, trained
from diffsamp.evaluation.reference import converged
from diffsamp.models.network import Network, wrap
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.seeds import randn

WIDTH, TRAINING_STEPS, BATCH, PAIRS = 192, 8000, 512, 50_000


class Velocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = (part for size in (3, WIDTH, WIDTH, WIDTH) for part in (nn.Linear(size, WIDTH), nn.SiLU()))
        self.layers = nn.Sequential(*hidden, nn.Linear(WIDTH, 2))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.layers(torch.cat([x, time[:, None]], 1))


def _checkerboard_loss(network: nn.Module) -> Tensor:
    column = torch.randint(4, (BATCH,))
    cells = torch.stack([column, column % 2 + 2 * torch.randint(2, (BATCH,))], 1)
    return flow_loss(network, cells + torch.rand(BATCH, 2) - 2, torch.randn(BATCH, 2))


def _reflow_loss(first: Network) -> Callable[[nn.Module], Tensor]:
    noise = randn((PAIRS, 2), 0)
    data = converged(first, noise)

    def loss(network: nn.Module) -> Tensor:
        rows = torch.randint(PAIRS, (BATCH,))
        return flow_loss(network, data[rows], noise[rows])

    return loss


def _wrapped(network: nn.Module) -> Network:
    return wrap(network, NoiseSchedule.flow(), "flow", shape=(2,))


def _first() -> nn.Module:
    return trained("flow", Velocity, lambda: _checkerboard_loss, TRAINING_STEPS, 5e-3)


def flow() -> Network:
    return _wrapped(_first())


def reflow() -> Network:
    first = _first()
    return _wrapped(
        trained(
            "reflow",
            lambda: deepcopy(first).requires_grad_(),
            lambda: _reflow_loss(_wrapped(first)),
            TRAINING_STEPS,
            2e-3,
        )
    )
