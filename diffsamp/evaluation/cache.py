"""Keeps converged references and peers' samples between benchmark runs, outside the repository."""

import hashlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from diffsamp.models.base import Model
from diffsamp.models.conditioning import tensors
from diffsamp.models.network import Network
from diffsamp.support.devices import HOST
from diffsamp.support.files import cache_folder, replacing


def _digest(text: str, *values: Tensor) -> str:
    digest = hashlib.sha256(text.encode())
    for value in values:
        digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]


class SampleCache:
    """Caches for loaded networks only: an exact score is cheap, and a closure cannot be identified."""

    def __init__(self, model: Model):
        self.folder: Path | None = None
        if isinstance(model, Network) and model.replayable and isinstance(model.fn, nn.Module):
            setting = f"{model.prediction} {model.guidance} {model.device} {version('diffusers')}"
            setting += "" if model.device == HOST else " without TF32"
            setting += "" if model.clip is None else f" clipped at {model.clip}"
            setting += "" if model.schedule.rounding is None else " whole timesteps"
            levels = model.schedule.uniform_in_time(9).log().round(decimals=5)
            self.folder = cache_folder() / _digest(setting, levels, *model.fn.state_dict().values())

    def get(self, name: str, model: Model, noise: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        if self.folder is None:
            return compute()
        path = self.folder / f"{_digest(name, noise, *tensors(model.conditioning))}.safetensors"
        if not path.exists():
            samples = compute().cpu().contiguous()
            with replacing(path) as temporary:
                save_file({"samples": samples}, temporary)
        return load_file(path)["samples"].to(noise.device)
