"""Targets with exact scores that stand for the kinds of model that people sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffsamp.models.analytic import Gaussian, GaussianMixture
from diffsamp.models.base import Model, per_row
from diffsamp.models.network import wrap
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.seeds import randn


def latent_schedule() -> NoiseSchedule:
    """Stable Diffusion's: σ from 14.6 to 0.029."""
    return NoiseSchedule.from_config(
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    )


def ring(schedule: NoiseSchedule | None = None) -> GaussianMixture:
    """Eight modes of rising weight on a circle."""
    angles, weights = torch.arange(8) * torch.pi / 4, torch.arange(1, 9) / 36
    return GaussianMixture(
        weights, 1.4 * torch.stack([angles.cos(), angles.sin()], 1), 0.01, schedule=schedule
    )


def mixture(dimensions: int, seed: int = 0, schedule: NoiseSchedule | None = None) -> GaussianMixture:
    """Sixteen random modes of unequal weight and width."""
    weights, widths = randn((2, 16), seed + 1)
    means = 0.9 * randn((16, dimensions), seed)
    return GaussianMixture((0.5 * weights).softmax(0), means, 0.06 * (0.5 * widths).exp(), schedule=schedule)


def latent(schedule: NoiseSchedule, guidance: float = 1.0, seed: int = 0) -> Model:
    """Unit-variance data in 256 dimensions with a power-law spectrum, and 128 overlapping modes.

    The condition picks a quarter of the modes. Guidance is against all of them.
    """
    spectrum = torch.arange(1, 257) ** -0.9
    spectrum /= spectrum.mean()
    means, variances = randn((128, 256), seed) * (0.5 * spectrum).sqrt(), 0.5 * spectrum

    def denoise(x: Tensor, time: Tensor, conditional: Tensor) -> Tensor:
        centres, widths = means.to(x), variances.to(x)
        sigma = per_row(schedule.sigma(time), x)
        x, precision = x / schedule.alpha(sigma), 1 / (widths + sigma**2)
        logits = (x * precision) @ centres.T - 0.5 * precision @ centres.T**2
        logits[:, 32:] -= 1e4 * conditional[:, None]
        centre = logits.softmax(1) @ centres
        return centre + widths * precision * (x - centre)

    on, off = {"conditional": torch.ones(1)}, {"conditional": torch.zeros(1)}
    return wrap(
        denoise, schedule, "sample", shape=(256,), conditioning=on, unconditional=off, guidance=guidance
    )


def paper_gaussian(dimensions: int, rank: int) -> Gaussian:
    """The target of Jiao & Li's Figure 2, with its variances evenly spread over (0, 10)."""
    variances = torch.zeros(dimensions, dtype=torch.float64)
    variances[:rank] = 10 * (torch.arange(rank) + 0.5) / rank
    return Gaussian(torch.zeros(dimensions), variances)


TARGETS: dict[str, Callable[[], Model]] = {
    "ring": ring,
    "mixture-2": lambda: mixture(2),
    "mixture-32": lambda: mixture(32),
    "mixture-1000": lambda: mixture(1000),
    "latent": lambda: latent(latent_schedule()),
    "latent-guided": lambda: latent(latent_schedule(), guidance=7.5),
    "latent-flow": lambda: latent(NoiseSchedule.flow()),
    "latent-edm": lambda: latent(NoiseSchedule.edm()),
}
