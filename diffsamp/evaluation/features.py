"""What a picture shows, as DINOv2 sees it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

FEATURE_MODEL = "facebook/dinov2-small"
FULL_SIDE, PATCH = 224, 14
PIXELS_A_PASS = 8 * FULL_SIDE**2


@cache
def _feature_network() -> Any:
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained(FEATURE_MODEL, use_safetensors=True).eval()


def enough_side(shape: tuple[int, ...]) -> int:
    """A patch for every four pixels, up to the size that it was trained on."""
    return PATCH * min(-(-max(shape[-2:]) // 4), FULL_SIDE // PATCH)


@torch.no_grad()
def features(samples: Tensor, side: int = FULL_SIDE) -> Tensor:
    """Of images on [−1, 1], resized to `side`. They are computed where the samples are."""
    network = _feature_network().to(samples.device)
    mean, spread = samples.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    parts = []
    for batch in samples.split(PIXELS_A_PASS // side**2):
        images = torch.nn.functional.interpolate(
            (batch.clamp(-1, 1) + 1) / 2, side, mode="bicubic", antialias=True
        )
        parts.append(network(((images[:, :3] - mean) / spread).float()).pooler_output)
    return torch.cat(parts).cpu()
