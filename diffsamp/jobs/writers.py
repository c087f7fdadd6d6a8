"""Writers that take samples chunk by chunk. None harms an existing file unless the whole job succeeds."""

import math
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count as counter
from itertools import islice
from pathlib import Path

import numpy as np

from diffsamp.support.files import replacing
from diffsamp.support.pictures import grid_image, is_image, plot_points, to_pixels

Write = Callable[[np.ndarray], None]

MOST_GRID_PIXELS = 2**26
MOST_POINTS = 10**7
CHOOSE_ANOTHER = "choose another folder, so that two runs do not mix"


def kind_of(path: Path) -> str:
    """The suffix; a folder has none."""
    return "" if path.is_dir() else path.suffix.lower()


def writer(path: Path, count: int, shape: tuple[int, ...]) -> AbstractContextManager[Write]:
    suffix = kind_of(path)
    writers = {"": _folder, ".png": _picture, ".npy": _array}
    if suffix not in writers:
        raise ValueError(f"--out must be a .png file, a .npy file or a folder, got '{path}'")
    return writers[suffix](path, count, shape)


@contextmanager
def _picture(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    most = MOST_GRID_PIXELS // math.prod(shape[1:]) if is_image(shape) else MOST_POINTS
    if count > most:
        raise ValueError(f"one picture holds at most {most:,} samples; write to a folder or a .npy file")
    parts: list[np.ndarray] = []

    def write(chunk: np.ndarray) -> None:
        parts.append(to_pixels(chunk) if is_image(shape) else chunk.reshape(len(chunk), -1)[:, :2].copy())

    with replacing(path) as temporary:
        yield write
        if is_image(shape):
            grid_image(np.concatenate(parts)).save(temporary)
        else:
            plot_points(np.concatenate(parts), temporary)


@contextmanager
def _array(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    written = 0
    with replacing(path) as temporary, temporary.open("wb") as file:
        needed = 4 * count * math.prod(shape)
        if needed > shutil.disk_usage(temporary).free:
            raise OSError(f"{count:,} samples need {needed / 1e9:,.1f} GB, more than the disk has free")

        def write_header() -> None:
            # NumPy pads the header so that the first dimension can grow in place.
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (written, *shape)}
            np.lib.format.write_array_header_1_0(file, header)

        def write(chunk: np.ndarray) -> None:
            nonlocal written
            file.seek(0, 2)
            file.write(chunk.astype("<f4").tobytes())
            written += len(chunk)
            write_header()
            file.flush()

        write_header()
        try:
            yield write
        except BaseException:
            if written:
                names = (path.with_suffix(f".partial{number or ''}.npy") for number in counter())
                file.close()
                kept = temporary.rename(next(name for name in names if not name.exists()))
                print(f"Kept the {written:,} finished samples in {kept}.", file=sys.stderr)
            raise


def stored_files(folder: Path) -> list[Path]:
    if folder.is_file():
        raise ValueError(f"'{folder}' is a file, not a folder")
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
            with replacing(folder / f"{names[0]:0{digits}}.npy") as temporary:
                np.save(temporary, chunk)

    return write


def claim(folder: Path) -> None:
    if stored_files(folder):
        raise ValueError(f"'{folder}' already holds samples; {CHOOSE_ANOTHER}")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def _folder(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    claim(path)
    yield numbered(path, count, shape, counter())
