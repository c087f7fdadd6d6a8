"""The result of training, as a model to sample."""

import os
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffsamp.models.checkpoints import checkpoint_folder
from diffsamp.models.network import Network
from diffsamp.support.devices import HOST
from diffsamp.training.checkpoints import TRAINED_MANIFEST, Manifest, read_manifest, read_tensors
from diffsamp.training.data import Description, listed
from diffsamp.training.labels import composed
from diffsamp.training.networks import make_network
from diffsamp.training.objectives import OBJECTIVES

RESOLUTION = 1e-3  # of a column's spread, which its samples' number type must tell apart


class TrainedModel(Network):
    """What `train` returns, and `load` for its folder. Until `labelled`, it draws from all classes."""

    replayable = True

    def __init__(self, network: nn.Module, manifest: Manifest):
        objective = OBJECTIVES[manifest.settings.objective]
        network = network.eval().requires_grad_(False)
        super().__init__(network, objective.schedule, objective.prediction, manifest.data.shape)
        self.manifest, self.classes = manifest, manifest.data.classes
        data, along = manifest.data, (-1, *[1] * (len(manifest.data.shape) - 1))
        dtype = torch.float32 if _fits_float32(data) else torch.float64
        place = _holder(dtype, self.device or HOST)
        offset, scale = (
            torch.tensor(part, dtype=dtype, device=place).view(along) for part in (data.offset, data.scale)
        )
        self.units = offset, scale
        self._no_class = {"class_labels": torch.tensor([len(self.classes)], device=self.device)}
        if self.classes:
            trained_without = manifest.settings.label_dropout > 0
            self.conditioning = (
                self.conditioned(self._no_class) if trained_without else self.labelled()
            ).conditioning

    def decode(self, samples: Tensor) -> Tensor:
        """Samples in the units of the data, and in float64 if float32 cannot hold that."""
        if self.units is not None and self.units[0].dtype == torch.float64:
            samples = samples.to(_holder(torch.float64, samples.device)).double()
        return super().decode(samples)

    def labelled(self, labels: Iterable[str | int] | str | int | None = None, guidance: float = 1.0) -> Self:
        """This model for one class, or for one class a sample; by default each class once."""
        if not self.classes:
            raise ValueError("this model was trained without labels, so it takes no label or guidance")
        if guidance != 1 and not self.manifest.settings.label_dropout:
            raise ValueError("guidance needs a model that was trained with label dropout above 0")
        labels = self.classes if labels is None else labels
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        names = [composed(str(label)) for label in ([labels] if isinstance(labels, str | int) else labels)]
        indices = {composed(name): index for index, name in enumerate(self.classes)}
        for name in names:
            if name not in indices:
                raise ValueError(f"unknown label {name!r}; the classes are {listed(self.classes, 100)}")
        rows = torch.tensor([indices[name] for name in names], device=self.device)
        return self.conditioned({"class_labels": rows}, self._no_class, guidance)


def _fits_float32(data: Description) -> bool:
    offset, scale, limits = np.abs(data.offset), np.array(data.scale), np.finfo(np.float32)
    largest = offset + 10 * scale
    spacing = np.maximum(largest * limits.eps, limits.tiny)
    # A constant column has no spread, but a whole number in it must come back the same.
    return bool(
        ((largest < float(limits.max)) & (spacing <= np.where(scale > 0, RESOLUTION * scale, 1))).all()
    )


def _holder(dtype: torch.dtype, device: torch.device) -> torch.device:
    return HOST if dtype == torch.float64 and device.type == "mps" else device  # MPS has no float64


def load_trained(
    name: str | os.PathLike[str], device: torch.device | str, dtype: torch.dtype
) -> TrainedModel:
    manifest = read_manifest(checkpoint_folder(name, [TRAINED_MANIFEST]))
    folder = checkpoint_folder(name, [manifest.file("model")])
    network = make_network(manifest.data.shape, manifest.settings.width, len(manifest.data.classes))
    network.load_state_dict(read_tensors(folder, manifest, "model"))
    return TrainedModel(network.to(device, dtype), manifest)
