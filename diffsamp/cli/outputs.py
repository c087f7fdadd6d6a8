"""Writers that take samples chunk by chunk. None harms an existing file unless the whole job succeeds."""

import math
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count as counter
from pathlib import Path

import numpy as np

from diffsamp.files import replacing
from diffsamp.pictures import grid_image, is_image, plot_points, to_pixels

Write = Callable[[np.ndarray], None]

MOST_GRID_PIXELS = 2**26
MOST_POINTS = 10**7


def writer(path: Path, count: int, shape: tuple[int, ...]) -> AbstractContextManager[Write]:
    suffix = "" if path.is_dir() else path.suffix.lower()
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


@contextmanager
def _folder(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    """A numbered file for each image, or for each chunk of anything else."""
    if path.is_file():
        raise ValueError(f"'{path}' is a file, not a folder")
    if any(file.stem.isdigit() and file.suffix in (".png", ".npy") for file in path.glob("*")):
        raise ValueError(
            f"'{path}' already holds samples; choose another folder, so that two runs do not mix"
        )
    path.mkdir(parents=True, exist_ok=True)
    digits, written = max(6, len(str(count - 1))), 0

    def write(chunk: np.ndarray) -> None:
        nonlocal written
        if is_image(shape):
            for index, pixels in enumerate(to_pixels(chunk), written):
                with replacing(path / f"{index:0{digits}}.png") as temporary:
                    grid_image(pixels[None]).save(temporary)
        else:
            with replacing(path / f"{written:0{digits}}.npy") as temporary:
                np.save(temporary, chunk)
        written += len(chunk)

    yield write
