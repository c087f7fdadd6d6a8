"""Checks that a low error was not won by blurring."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

FEATURE_MODEL = "facebook/dinov2-small"


def fine_energy(samples: Tensor) -> float:
    """Mean energy at spatial frequencies above half of the highest along an axis."""
    height, width = samples.shape[-2:]
    radius = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width))
    # The window keeps the jump between opposite borders out of the spectrum.
    window = torch.outer(torch.hann_window(height), torch.hann_window(width))
    spectrum = torch.fft.fft2(samples.cpu() * window, norm="ortho").abs().square()
    return float(spectrum[..., torch.from_numpy(radius > 0.25)].mean())


@cache
def _feature_network() -> Any:
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained(FEATURE_MODEL, use_safetensors=True).eval()


@torch.no_grad()
def features(samples: Tensor) -> Tensor:
    """Unit-length DINOv2 features of images on [−1, 1]."""
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    parts = []
    for batch in samples.cpu().split(8):
        images = torch.nn.functional.interpolate(
            (batch.clamp(-1, 1) + 1) / 2, 224, mode="bicubic", antialias=True
        )
        parts.append(_feature_network()((images[:, :3] - mean) / spread).pooler_output)
    return torch.nn.functional.normalize(torch.cat(parts))


def sharpness(samples: Tensor, reference: Tensor, reference_features: Tensor) -> dict[str, float]:
    return {
        "fine_energy_ratio": fine_energy(samples) / fine_energy(reference),
        "feature_distance": float((features(samples) - reference_features).norm(dim=1).mean()),
    }
