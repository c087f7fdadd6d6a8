"""From what a user has, a checkpoint or a pipeline, to a model."""

import os
from typing import Any

import torch

from diffsamp.models.base import Model
from diffsamp.models.checkpoints import checkpoint_folder, load_unet
from diffsamp.models.network import Network
from diffsamp.support.devices import default_device


def load(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> Network:
    """Load a pixel-space diffusers checkpoint or a result of `diffsamp train`, on CUDA where present.

    `name` is a hub name or a folder.
    """
    # Imported here, like diffusers below, to keep `import diffsamp` light.
    from diffsamp.training.checkpoints import TRAINED_MANIFEST
    from diffsamp.training.model import load_trained

    folder, device = checkpoint_folder(name, ["*.json"]), torch.device(device or default_device())
    if (folder / TRAINED_MANIFEST).is_file():
        return load_trained(name, device, dtype)
    return load_unet(name, folder, device, dtype)


def as_model(model: Any, pipeline_options: dict[str, Any]) -> Model:
    if isinstance(model, Model):
        if pipeline_options:
            raise TypeError(f"{', '.join(pipeline_options)}: such options are for diffusers pipelines")
        return model
    if not hasattr(model, "scheduler"):
        raise TypeError(f"expected a diffsamp model or a diffusers pipeline, got {type(model).__name__}")
    from diffsamp.diffusers import pipeline_model

    return pipeline_model(model, **pipeline_options)
