"""Load the denoising network of a diffusers checkpoint. Only safetensors and JSON are read."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffsamp.models.network import Network
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import prediction_from_config
from diffsamp.support.files import read_config

# Convolutions on a CPU are quickest while their activations stay in cache: 16 images of 32×32.
CPU_PIXELS_A_PASS = 2**14


class ImageUNet(nn.Module):
    """A diffusers `UNet2DModel`, laid out for speed."""

    def __init__(self, unet: Any):
        super().__init__()
        self.unet = unet.eval().requires_grad_(False)
        self._lay_out()

    def _lay_out(self) -> None:
        # CUDA's GroupNorm undoes channels-last, which then costs a sixth of the time at large batches.
        self._layout = torch.channels_last if self.unet.conv_in.weight.is_cpu else torch.contiguous_format
        self.unet.to(memory_format=self._layout)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._lay_out()
        return self

    def forward(self, x: Tensor, time: Tensor, class_labels: Tensor | None = None) -> Tensor:
        x = x.contiguous(memory_format=self._layout)
        rows = max(1, CPU_PIXELS_A_PASS // (x.shape[2] * x.shape[3]))
        if not x.is_cpu or torch.compiler.is_exporting() or x.shape[0] <= rows:
            return self.unet(x, time, class_labels).sample
        parts = (slice(first, first + rows) for first in range(0, len(x), rows))
        return torch.cat(
            [
                self.unet(x[part], time[part], None if class_labels is None else class_labels[part]).sample
                for part in parts
            ]
        )


def from_unet(unet: Any, scheduler_config: dict[str, Any]) -> Network:
    """A model of a diffusers `UNet2DModel` and the config of the scheduler that it was trained with."""
    schedule = NoiseSchedule.from_config(scheduler_config)
    size = unet.config.sample_size
    shape = size and (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))
    prediction = prediction_from_config(scheduler_config.get("prediction_type"), schedule)
    # Elsewhere clipping only bends the path, and the samples are left unclipped.
    clips = schedule.steep and scheduler_config.get("clip_sample")
    clip = scheduler_config.get("clip_sample_range", 1.0) if clips else None
    model = Network(
        ImageUNet(unet), schedule, prediction, shape, unet.config.time_embedding_type == "learned", clip
    )
    model.replayable = True
    return model


def checkpoint_folder(name: str | os.PathLike[str], patterns: list[str]) -> Path:
    """`name` if it is a folder, else the hub's cached copy of those of its files that match."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise ValueError(f"{name} is a file; give the checkpoint's folder")
    try:
        return Path(snapshot_download(os.fspath(name), allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"unknown model '{name}': it is no folder, and the Hugging Face hub did not supply it ({reason})"
        ) from error


def _find(folder: Path, component: str, filename: str) -> Path:
    """Pipelines keep each component in a subfolder; the oldest checkpoints keep all in one."""
    for path in (folder / component / filename, folder / filename):
        if path.is_file():
            return path
    raise ValueError(f"{folder} is not a diffusers UNet checkpoint: it has no {component}/{filename}")


def load_unet(
    name: str | os.PathLike[str], folder: Path, device: torch.device, dtype: torch.dtype
) -> Network:
    """The checkpoint `name`, whose JSON files are in `folder`."""
    network_config = _find(folder, "unet", "config.json")
    architecture = read_config(network_config).get("_class_name")
    if architecture != "UNet2DModel" or any((folder / part).is_dir() for part in ("vae", "vqvae")):
        raise ValueError(
            f"'{name}' is not a pixel-space UNet2DModel checkpoint (its network is {architecture}); use "
            "DiffsampScheduler in its pipeline, or wrap its network with diffsamp.wrap"
        )
    scheduler_config = read_config(_find(folder, "scheduler", "scheduler_config.json"))
    weights = (network_config.parent / "diffusion_pytorch_model").relative_to(folder).as_posix()
    checkpoint_folder(name, [f"{weights}.safetensors", f"{weights}-*.safetensors"])
    if not any(network_config.parent.glob("*.safetensors")):
        raise ValueError(f"'{name}' has no safetensors weights; pickled weights are never loaded")

    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained(network_config.parent, use_safetensors=True, torch_dtype=dtype)
    model = from_unet(unet.to(device), scheduler_config)
    model.name = None if Path(name).is_dir() else os.fspath(name)
    return model
