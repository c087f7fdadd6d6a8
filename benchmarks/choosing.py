"""Where random nodes and injected noise help: distances between distributions, for docs/samplers.md.

Every cell is a mean over seeds. The floor is what exact draws from the target get.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import diffsamp as ds
from diffsamp.models.targets import ring
from diffsamp.support.tables import markdown_table

COUNT, SEEDS = 20_000, 2
TARGET = ring()
SAMPLERS: dict[str, dict[str, Any]] = {
    "auto": {},
    "unipc": {"method": "unipc"},
    "ddim": {"method": "ddim"},
    "sde": {"method": "sde"},
    "midpoint": {"method": "midpoint"},
    "midpoint, 5 segments": {"method": "midpoint", "segments": 5},
    "paper": {"method": "paper"},
}


def exact_draws(seed: int) -> Tensor:
    modes = torch.multinomial(TARGET.weights, COUNT, True, generator=torch.Generator().manual_seed(seed))
    return (TARGET.means[modes] + TARGET.variances[modes, None].sqrt() * ds.randn((COUNT, 2), seed)).float()


def distances(samples: Tensor, truth: Tensor) -> Tensor:
    """Total variation of the mode weights, and Wasserstein-1 of the distance from the nearest mode."""
    (radius, mode), (true_radius, _) = (torch.cdist(x, TARGET.means.float()).min(1) for x in (samples, truth))
    weights = 0.5 * (mode.bincount(minlength=8) / COUNT - TARGET.weights).abs().sum()
    return torch.stack([weights.float(), (radius.sort().values - true_radius.sort().values).abs().mean()])


def with_error(error: Callable[[Tensor, Tensor], Tensor]) -> ds.Model:
    """The target, with `error(x, σ)` added to its noise prediction."""
    return ds.wrap(
        lambda x, t: TARGET.denoise(x, t) - t[:, None] * error(x, t[:, None]),
        TARGET.schedule,
        "sample",
        shape=(2,),
    )


MODELS = {
    "exact": TARGET,
    "rough in time": with_error(
        lambda x, sigma: 0.2 * torch.sin(torch.tensor([37.0, 61]) * sigma.log()) / (1 + sigma)
    ),
    "wrong at high noise": with_error(lambda x, sigma: 0.3 * torch.exp(-((sigma / 3).log() ** 2))),
    "wrong at low noise": with_error(lambda x, sigma: 0.5 * torch.exp(-((sigma / 0.1).log() ** 2))),
}


def cell(draw: Callable[[int], Tensor]) -> str:
    found = torch.stack([distances(draw(seed).cpu(), exact_draws(100 + seed)) for seed in range(SEEDS)])
    return "{:.3f} / {:.4f}".format(*found.mean(0))


def row(model: ds.Model, steps: int) -> list[str]:
    def sampler(settings: dict[str, Any]) -> Callable[[int], Tensor]:
        return lambda seed: (
            ds.sample(model, count=COUNT, seed=seed, steps=steps, device="cpu", **settings).samples
        )

    return [cell(sampler(settings)) for settings in SAMPLERS.values()]


if __name__ == "__main__":
    rows = [[name, steps, *row(model, steps)] for name, model in MODELS.items() for steps in (20, 60, 200)]
    print(markdown_table(["Score", "Calls", *SAMPLERS], rows))
    print(f"\nFloor: {cell(exact_draws)}")
