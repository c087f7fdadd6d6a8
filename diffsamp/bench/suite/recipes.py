"""Seeded training of the suite's own networks, whose weights are kept in the cache."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import trange

from diffsamp.models.base import per_row
from diffsamp.support.files import cache_folder, replacing


def trained(
    name: str,
    build: Callable[[], nn.Module],
    make_loss: Callable[[], Callable[[nn.Module], Tensor]],
    steps: int,
    rate: float,
) -> nn.Module:
    """The network after `steps` of AdamW on the CPU. Give a changed recipe a new `name`."""
    path = cache_folder() / "suite" / f"{name}-{steps}.safetensors"
    loss = None if path.exists() else make_loss()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = build().eval()  # recipes drop labels themselves
        if loss is not None:
            optimizer = torch.optim.AdamW(network.parameters(), rate, betas=(0.9, 0.99), fused=True)
            rates = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, rate, steps, pct_start=0.05, cycle_momentum=False
            )
            for _ in trange(steps, desc=f"Training {name}", leave=False, disable=None):
                optimizer.zero_grad()
                loss(network).backward()
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
                rates.step()
            with replacing(path) as temporary:
                save_file(network.state_dict(), temporary)
    network.load_state_dict(load_file(path))
    return network.requires_grad_(False)


def flow_loss(network: nn.Module, data: Tensor, noise: Tensor, **conditioning: Tensor) -> Tensor:
    time = torch.rand(len(data))
    velocity = network(torch.lerp(data, noise, per_row(time, data)), time, **conditioning)
    return nn.functional.mse_loss(velocity, noise - data)
