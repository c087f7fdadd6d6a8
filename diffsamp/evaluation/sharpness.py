"""Checks that a low error was not won by blurring."""

import numpy as np
import torch
from torch import Tensor

from diffsamp.evaluation.features import features


def fine_energy(samples: Tensor) -> float:
    """Mean energy at spatial frequencies above half of the highest along an axis."""
    height, width = samples.shape[-2:]
    radius = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width))
    # The window keeps the jump between opposite borders out of the spectrum.
    window = torch.outer(torch.hann_window(height), torch.hann_window(width))
    spectrum = torch.fft.fft2(samples.cpu() * window, norm="ortho").abs().square()
    return float(spectrum[..., torch.from_numpy(radius > 0.25)].mean())


def unit_features(samples: Tensor) -> Tensor:
    return torch.nn.functional.normalize(features(samples))


def sharpness(samples: Tensor, reference: Tensor, reference_features: Tensor) -> dict[str, float]:
    return {
        "fine_energy_ratio": fine_energy(samples) / fine_energy(reference),
        "feature_distance": float((unit_features(samples) - reference_features).norm(dim=1).mean()),
    }
