"""Training data, brought to the scale that networks work on."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffsamp.support.records import Record
from diffsamp.training.folders import read_pictures
from diffsamp.training.labels import classes_of, composed, folded
from diffsamp.training.tables import TableOptions, read_table

BLOCK_VALUES = 2**22  # standardised at a time, in float64


class Description(Record):
    """What a model must know of its data. Data = offset + scale · sample, along the first axis of `shape`."""

    shape: tuple[int, ...]
    count: int
    classes: tuple[str, ...]
    columns: tuple[str, ...]
    offset: tuple[float, ...]
    scale: tuple[float, ...]
    digest: str

    def __str__(self) -> str:
        kind = f"{'vectors' if len(self.shape) == 1 else 'images'} of {'×'.join(map(str, self.shape))}"
        columns = f" ({listed(self.columns)})" if self.columns else ""
        classes = f" in {len(self.classes)} classes ({listed(self.classes)})" if self.classes else ""
        return f"{self.count:,} {kind}{columns}{classes}"


@dataclass(frozen=True)
class Dataset:
    """Build one with `read_data` or `from_array`."""

    values: Tensor  # bytes of pictures, or float32 on the network's scale
    labels: Tensor | None
    description: Description

    def batch(self, rows: Tensor) -> Tensor:
        values = self.values[rows]
        return values / 127.5 - 1 if values.dtype == torch.uint8 else values

    def described_as(self, stored: Description) -> "Dataset | None":
        """This data under a checkpoint's names and order of classes, or None if it is other data."""
        own, labels = self.description, self.labels
        if own == stored:
            return self
        if labels is not None:
            known = {composed(name): index for index, name in enumerate(stored.classes)}
            alike = {_loosely(name): index for name, index in known.items()}
            order = [known.get(name, alike.get(_loosely(name), -1)) for name in own.classes]
            labels = torch.tensor(order)[labels]
        digest = _digest(self.values.numpy(), None if labels is None else labels.numpy())
        found = own.model_copy(
            update={"classes": stored.classes, "columns": stored.columns, "digest": digest}
        )
        return Dataset(self.values, labels, stored) if found == stored else None


def _loosely(name: str) -> str:
    """Older checkpoints call a table's class 01 "1", and its class 1.0 "1.0"."""
    return folded(name).lstrip("0")


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(repr, names[:most])) + (", …" if len(names) > most else "")


def from_array(data: ArrayLike, labels: ArrayLike | None = None, columns: Sequence[str] = ()) -> Dataset:
    """Vectors (count, size) or images (count, [channel,] height, width[, channel]), and a label for each."""
    array = _samples_first(np.asarray(data))
    others = (0, *range(2, array.ndim))
    if array.ndim > 2 and array.dtype == np.uint8 and array.max() > 1:
        values, offset, scale = np.array(array, order="C"), np.zeros(1), np.ones(1)
    else:
        low, high = array.min(others).astype(float), array.max(others).astype(float)
        if not np.isfinite([low, high]).all():
            first = np.isfinite(array).reshape(len(array), -1).all(1).argmin()
            raise ValueError(f"sample {first} (counted from 0) holds NaN or infinity")
        offset, scale = (low + high) / 2, (high - low) / 2
        if array.ndim == 2:
            offset, scale = array.mean(0, dtype=float), array.std(0, dtype=float) * (low < high)
        values = _standardised(array, offset, scale)
    classes, indices = ((), None) if labels is None else classes_of(np.asarray(labels), len(array))
    description = Description(
        shape=array.shape[1:],
        count=len(array),
        classes=classes,
        columns=tuple(columns),
        offset=tuple(offset.tolist()),
        scale=tuple(scale.tolist()),
        digest=_digest(values, indices),
    )
    return Dataset(torch.from_numpy(values), None if indices is None else torch.tensor(indices), description)


def _standardised(array: np.ndarray, offset: np.ndarray, scale: np.ndarray) -> np.ndarray:
    along, values = (-1, *[1] * (array.ndim - 2)), np.empty(array.shape, np.float32)
    # The scale's power of two goes first, which is exact, so that data beyond float32's range fits.
    fraction, exponent = np.frexp(np.where(scale > 0, scale, 1).reshape(along))
    rows = max(1, BLOCK_VALUES // array[0].size)
    for first in range(0, len(array), rows):
        values[first : first + rows] = np.ldexp(
            array[first : first + rows] - offset.reshape(along), -exponent
        )
    values /= fraction
    return values


def _digest(values: np.ndarray, indices: np.ndarray | None) -> str:
    digest = hashlib.sha256(values.data)
    digest.update(b"" if indices is None else indices.tobytes())
    return digest.hexdigest()


def _samples_first(array: np.ndarray) -> np.ndarray:
    """(count, size) or (count, channel, height, width)."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"the data must be real numbers, but its type is {array.dtype}")
    if not 1 <= array.ndim <= 4 or len(array) < 2 or not array.size:
        raise ValueError(f"the data must be two or more vectors or images, but its shape is {array.shape}")
    if array.ndim in (1, 3):
        return array[:, None]
    channels_last = array.ndim == 4 and array.shape[3] < min(array.shape[1], 5)
    return array.transpose(0, 3, 1, 2) if channels_last else array


def read_data(
    path: str | os.PathLike[str],
    labels: str | os.PathLike[str] | None = None,
    *,
    key: str | None = None,
    size: int | None = None,
    **table_options: Any,
) -> Dataset:
    """Read a .npy or .npz array, a CSV table, or a folder of pictures whose subfolders are classes.

    Args:
        labels: a column of the table, an array in the .npz file, or a .npy file.
        key: the array of a .npz file that holds the data.
        size: the side of the square that a folder's pictures are scaled and cropped to.
        table_options: the fields of `TableOptions`, for a table that can be read in two ways.
    """
    path, name = Path(path), None if labels is None else os.fspath(labels)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    kind = "folder" if path.is_dir() else path.suffix.lower()
    if size is not None and kind != "folder":
        raise ValueError("size applies to a folder of pictures")
    if key is not None and kind != ".npz":
        raise ValueError("key applies to a .npz file")
    options = TableOptions.checked(table_options, "bad table option")
    if options != TableOptions() and kind not in (".csv", ".tsv"):
        raise ValueError(f"{next(iter(options.model_dump(exclude_defaults=True)))} applies to a table")
    if kind == "folder":
        if name is not None:
            raise ValueError("the labels of a folder of pictures are the names of its subfolders")
        return from_array(*read_pictures(path, size))
    classes = None
    if name is not None and name.lower().endswith(".npy"):
        classes, name = _read_array(Path(name)), None
    if kind in (".csv", ".tsv"):
        values, column, columns = read_table(path, name, options)
        return from_array(values, classes if name is None else column, columns)
    if kind not in (".npy", ".npz"):
        raise ValueError(f"{path} must be a .npy, .npz, .csv or .tsv file, or a folder of pictures")
    if name is not None:
        if kind == ".npy":
            raise ValueError(f"the labels of {path} must be a .npy file, got {name!r}")
        classes = _read_array(path, name)
    return from_array(_read_array(path, key, but=name), classes)


def _read_array(path: Path, key: str | None = None, but: str | None = None) -> np.ndarray:
    """A .npy file's array; or of a .npz file's, `key` or the only one besides `but`."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            names = stored.files
            wanted = [name for name in names if name != but and key in (None, name)]
            if len(wanted) == 1:
                return stored[wanted[0]]
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is damaged, or holds Python objects, which are never unpickled; save plain arrays"
        ) from error
    problem = "name the data with --key, or labels with --labels" if key is None else f"none is {key!r}"
    raise ValueError(f"{path} holds the arrays {listed(names)}; {problem}")
