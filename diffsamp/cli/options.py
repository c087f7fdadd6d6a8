"""Arguments that several commands share."""

import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from diffsamp.loading import load
from diffsamp.models.base import Model
from diffsamp.models.targets import TARGETS
from diffsamp.training import TrainedModel

ModelName = Annotated[
    str,
    typer.Argument(metavar="MODEL", help=f"A hub name, a model's folder, or one of: {', '.join(TARGETS)}."),
]
Device = Annotated[str | None, typer.Option(help="By default CUDA where present, else the CPU.")]
Seed = Annotated[int, typer.Option(help="Sample i depends on the seed and on i alone.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that this command did not write.")
]
Labels = Annotated[
    list[str] | None, typer.Option(help="A class of a trained model; repeatable. By default each in turn.")
]
Guidance = Annotated[
    float | None, typer.Option(help="Classifier-free guidance; by default 1 (none), or a pipeline's own.")
]


def check_device(device: str | None) -> None:
    if device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device {device!r} was asked for, but PyTorch finds no CUDA device")


def open_model(
    name: str, device: str | None = None, labels: list[str] | None = None, guidance: float | None = None
) -> Model:
    """A model with classes has a row of conditioning for each label; see `Model.for_rows`."""
    check_device(device)
    model = (
        TARGETS[name]().on(device)
        if name in TARGETS and not Path(name).is_dir()
        else load(name, device=device)
    )
    if isinstance(model, TrainedModel) and model.classes:
        return model.labelled(labels or None, 1.0 if guidance is None else guidance)
    if labels or guidance is not None:
        raise ValueError(
            f"--label and --guidance need a model that was trained with labels; '{name}' is none"
        )
    return model


def shows_progress() -> bool:
    return sys.stderr.isatty()
