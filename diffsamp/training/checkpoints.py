"""A run's folder: a JSON manifest, and two safetensors files named after the step that it records.

The manifest is replaced last and older files go after that, so a crash leaves one whole checkpoint.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from diffsamp.support.files import locked, read_config, replacing
from diffsamp.support.records import Record
from diffsamp.training.data import Description
from diffsamp.training.settings import Settings

VERSION = 1
TRAINED_MANIFEST = "diffsamp.json"  # marks the folder of a `diffsamp train` run
Part = Literal["model", "resume"]  # the averaged weights; the raw ones with the optimizer's state
TENSOR_FILE = re.compile(r"(diffsamp-(model|resume)-\d+|\.\w+\.partial)\.safetensors")


class Manifest(Record):
    format: Literal["diffsamp-model"] = "diffsamp-model"
    version: Literal[1] = 1
    step: int
    settings: Settings
    data: Description
    msgd: dict[str, Any] | None = None  # the counters of its weights

    def file(self, part: Part) -> str:
        return f"diffsamp-{part}-{self.step}.safetensors"


def read_manifest(folder: Path) -> Manifest:
    path = folder / TRAINED_MANIFEST
    stored = read_config(path)
    if isinstance(stored.get("version"), int) and stored["version"] > VERSION:
        raise ValueError(f"{folder} was trained by a newer diffsamp; upgrade to load it")
    return Manifest.checked(stored, str(path))


def read_tensors(folder: Path, manifest: Manifest, part: Part) -> dict[str, Tensor]:
    path = folder / manifest.file(part)
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is missing or damaged: {error}") from error


def write(folder: Path, manifest: Manifest, parts: Mapping[Part, Mapping[str, Tensor]]) -> None:
    for part, tensors in parts.items():
        with _replacing_durably(folder / manifest.file(part)) as temporary:
            # `save_file` would make the file readable by its owner alone.
            temporary.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
    with _replacing_durably(folder / TRAINED_MANIFEST) as temporary:
        temporary.write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    for path in folder.iterdir():
        if TENSOR_FILE.fullmatch(path.name) and path.name not in map(manifest.file, parts):
            path.unlink()


@contextmanager
def _replacing_durably(path: Path) -> Iterator[Path]:
    """The bytes are on the disk before the name is, since the only other copy is deleted next."""
    with replacing(path) as temporary:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[Manifest | None]:
    """Keep other runs out of `folder`, and yield the checkpoint to go on from."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if (folder / TRAINED_MANIFEST).exists():
            if not resume:
                raise ValueError(f"{folder} already holds a run; add --resume, or choose another folder")
            yield read_manifest(folder)
            return
        # A crash during the first save leaves tensors without a manifest, which nothing can load.
        if any(
            not (path.name.startswith(".") or TENSOR_FILE.fullmatch(path.name)) for path in folder.iterdir()
        ):
            raise ValueError(f"{folder} holds other files; choose a new or empty folder")
        yield None
