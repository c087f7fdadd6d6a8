"""Writers that take samples chunk by chunk. None harms an existing file unless the whole job succeeds."""

import io
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count as counter
from itertools import islice
from pathlib import Path

import numpy as np

from diffsamp.jobs.ownership import reserved
from diffsamp.support.files import locked, naming_when_full, new_partial, put_in_place, replacing
from diffsamp.support.pictures import grid_image, is_image, plot_points, to_pixels

Write = Callable[[np.ndarray], None]

MANIFEST = "diffsamp-job.json"
MOST_GRID_PIXELS = 2**26
MOST_POINTS = 10**7
SMALLEST_PNG = 67  # bytes; how well a picture compresses is not known before it is drawn
CHOOSE_ANOTHER = "choose another folder, so that two runs do not mix"


def kind_of(path: Path) -> str:
    """The suffix; a folder has none."""
    return "" if path.is_dir() else path.suffix.lower()


@contextmanager
def held(path: Path, overwrite: bool) -> Iterator[None]:
    """Keep `path` for this run, or refuse it before any sample is made."""
    if kind_of(path) not in _WRITERS:
        raise ValueError(f"--out must be a .png file, a .npy file or a folder, got '{path}'")
    if kind_of(path):
        with reserved([path], "`diffsamp sample`", overwrite):
            yield
        return
    if path.is_file():
        raise ValueError(f"'{path}' is a file, not a folder")
    path.mkdir(parents=True, exist_ok=True)
    with locked(path):
        yield


def writer(path: Path, count: int, shape: tuple[int, ...]) -> AbstractContextManager[Write]:
    """For a `path` that is `held`."""
    return _WRITERS[kind_of(path)](path, count, shape)


def _check_room(folder: Path, count: int, bytes_each: int) -> None:
    if count * bytes_each > shutil.disk_usage(folder).free:
        raise OSError(
            f"{count:,} samples need {count * bytes_each / 1e9:,.1f} GB, more than the disk has free"
        )


def check_folder_room(folder: Path, count: int, shape: tuple[int, ...]) -> None:
    """Refuse a job that could only end by filling the disk."""
    _check_room(folder, count, SMALLEST_PNG if is_image(shape) else 4 * math.prod(shape))


def _report_kept(count: int, path: Path) -> None:
    print(f"Kept the {count:,} finished samples in {path}.", file=sys.stderr)


@contextmanager
def _picture(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    most = MOST_GRID_PIXELS // math.prod(shape[1:]) if is_image(shape) else MOST_POINTS
    if count > most:
        raise ValueError(f"one picture holds at most {most:,} samples; write to a folder or a .npy file")
    parts: list[np.ndarray] = []

    def write(chunk: np.ndarray) -> None:
        parts.append(to_pixels(chunk) if is_image(shape) else chunk.reshape(len(chunk), -1)[:, :2].copy())

    def draw(target: Path) -> None:
        with replacing(target) as temporary:
            if is_image(shape):
                grid_image(np.concatenate(parts)).save(temporary)
            else:
                plot_points(np.concatenate(parts), temporary)

    try:
        yield write
    except BaseException:
        if parts:
            draw(kept := new_partial(path))
            _report_kept(sum(map(len, parts)), kept)
        raise
    draw(path)


@contextmanager
def _array(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    """The samples grow in a file that is valid after each chunk, so even SIGKILL leaves them."""
    _check_room(path.resolve().parent, count, 4 * math.prod(shape))
    partial, written = new_partial(path), 0

    def write(chunk: np.ndarray) -> None:
        nonlocal written
        header = {"descr": chunk.dtype.str, "fortran_order": False}
        with naming_when_full(path), partial.open("r+b") as file:
            if not written:
                np.lib.format.write_array_header_1_0(file, header | {"shape": (0, *shape)})
            file.seek(0, io.SEEK_END)
            file.write(chunk.tobytes())
            # The header counts only what has been written. NumPy pads it so that it can grow in place.
            file.flush()
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (written + len(chunk), *shape)})
            written += len(chunk)

    try:
        yield write
    except BaseException:
        if written:
            _report_kept(written, partial)
        else:
            partial.unlink()
        raise
    put_in_place(partial, path)


def stored_files(folder: Path) -> list[Path]:
    files = (file for file in folder.glob("*") if file.stem.isdecimal() and file.suffix in (".png", ".npy"))
    return sorted(files, key=lambda file: int(file.stem))


def numbered(
    folder: Path, count: int, shape: tuple[int, ...], indices: Iterator[int], own: slice = slice(None)
) -> Write:
    """A file for each image, or for each chunk of anything else, named after its first sample."""
    digits = max(6, len(str(count - 1)))

    def write(chunk: np.ndarray) -> None:
        names = list(islice(indices, len(chunk)))
        if is_image(shape):
            for index, pixels in zip(names[own], to_pixels(chunk[own]), strict=True):
                with replacing(folder / f"{index:0{digits}}.png") as temporary:
                    grid_image(pixels[None]).save(temporary)
        else:
            content = io.BytesIO()  # writing to a file itself, NumPy hides why it failed
            np.save(content, chunk)
            with replacing(folder / f"{names[0]:0{digits}}.npy") as temporary:
                temporary.write_bytes(content.getbuffer())

    return write


def check_unused(folder: Path) -> None:
    if stored_files(folder):
        raise ValueError(f"'{folder}' already holds samples; {CHOOSE_ANOTHER}")


@contextmanager
def _folder(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    check_unused(path)
    check_folder_room(path, count, shape)
    # A job that resumed here would take these samples for its own.
    (path / MANIFEST).unlink(missing_ok=True)
    yield numbered(path, count, shape, counter())


_WRITERS = {"": _folder, ".png": _picture, ".npy": _array}
