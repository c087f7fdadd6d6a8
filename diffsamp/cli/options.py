"""Arguments that several commands share."""

import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from diffsamp.models.base import Model
from diffsamp.models.checkpoints import load
from diffsamp.models.targets import TARGETS

ModelName = Annotated[
    str,
    typer.Argument(metavar="MODEL", help=f"A diffusers hub name or folder, or one of: {', '.join(TARGETS)}."),
]
Device = Annotated[str | None, typer.Option(help="By default CUDA where present, else the CPU.")]
Seed = Annotated[int, typer.Option(help="Sample i depends on the seed and on i alone.")]


def open_model(name: str, device: str | None = None) -> Model:
    if device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device {device!r} was asked for, but PyTorch finds no CUDA device")
    return TARGETS[name]() if name in TARGETS and not Path(name).is_dir() else load(name, device=device)


def shows_progress() -> bool:
    return sys.stderr.isatty()
