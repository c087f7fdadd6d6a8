"""Writers that take samples chunk by chunk. None harms an existing file unless the whole job succeeds."""

import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain, islice
from itertools import count as counter
from pathlib import Path
from typing import Any

import numpy as np

from diffsamp.distributed import from_first_rank, rank_and_size
from diffsamp.files import locked, replacing, write_text
from diffsamp.models.checkpoints import read_config
from diffsamp.pictures import grid_image, is_image, plot_points, to_pixels

Write = Callable[[np.ndarray], None]

MOST_GRID_PIXELS = 2**26
MOST_POINTS = 10**7
MANIFEST, MANIFEST_VERSION = "diffsamp-job.json", 1
CHOOSE_ANOTHER = "choose another folder, so that two runs do not mix"


def _kind(path: Path) -> str:
    """The suffix; a folder has none."""
    return "" if path.is_dir() else path.suffix.lower()


def writer(path: Path, count: int, shape: tuple[int, ...]) -> AbstractContextManager[Write]:
    suffix = _kind(path)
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


def _stored(folder: Path) -> list[Path]:
    if folder.is_file():
        raise ValueError(f"'{folder}' is a file, not a folder")
    files = (file for file in folder.glob("*") if file.stem.isdecimal() and file.suffix in (".png", ".npy"))
    return sorted(files, key=lambda file: int(file.stem))


def _numbered(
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


def _claim(folder: Path) -> None:
    if _stored(folder):
        raise ValueError(f"'{folder}' already holds samples; {CHOOSE_ANOTHER}")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def _folder(path: Path, count: int, shape: tuple[int, ...]) -> Iterator[Write]:
    _claim(path)
    yield _numbered(path, count, shape, counter())


def _discard(chunk: np.ndarray) -> None:
    pass


@contextmanager
def job_writer(
    path: Path, count: int, shape: tuple[int, ...], settings: Callable[[], dict[str, Any]]
) -> Iterator[tuple[Write, list[range]]]:
    """A writer, and the samples that it still needs. A folder resumes a job with the same `settings`.

    Under torchrun, every rank is given every chunk, and rank 0 writes them.
    """
    rank, ranks = rank_and_size()
    write: Write = _discard
    with ExitStack() as stack:
        missing = [range(count)]
        if rank == 0 and _kind(path):
            write = stack.enter_context(writer(path, count, shape))
        elif rank == 0:
            missing = stack.enter_context(_resumed(path, count, settings()))
        ends = from_first_rank([end for part in missing for end in (part.start, part.stop)])
        missing = list(map(range, ends[::2], ends[1::2]))
        # One rank cannot encode pictures as fast as eight draw them, and ranks of one machine share its disk.
        writers = ranks if is_image(shape) and os.environ.get("LOCAL_WORLD_SIZE") == str(ranks) else 1
        if rank < writers and not _kind(path):
            write = _numbered(path, count, shape, chain.from_iterable(missing), slice(rank, None, writers))
        yield write, missing
        from_first_rank([])  # waits until all have written


@contextmanager
def _resumed(path: Path, count: int, settings: dict[str, Any]) -> Iterator[list[range]]:
    """Hold the folder, and yield the samples that it lacks."""
    if not (path / MANIFEST).exists():
        _claim(path)
    with locked(path):
        wanted, files = {"version": MANIFEST_VERSION, "count": count, **settings}, _stored(path)
        if files:
            _check_same_job(path, wanted)
        else:
            write_text(path / MANIFEST, json.dumps(wanted, indent=1) + "\n")
        for leftover in path.glob(".????????????.partial.*"):  # of a process that was killed
            leftover.unlink()
        yield list(_gaps(files, count))


def _check_same_job(folder: Path, wanted: dict[str, Any]) -> None:
    stored = read_config(folder / MANIFEST)
    for name in wanted | stored:
        if stored.get(name) != wanted.get(name):
            raise ValueError(
                f"'{folder}' already holds samples made with {name} {stored.get(name)}, not "
                f"{wanted.get(name)}; repeat that command to resume, or {CHOOSE_ANOTHER}"
            )


def _gaps(files: list[Path], count: int) -> Iterator[range]:
    reached = 0
    for file in files:
        first = min(int(file.stem), count)
        if not file.stat().st_size:  # as a power cut can leave it
            file.unlink()
            continue
        if first > reached:
            yield range(reached, first)
        try:
            length = 1 if file.suffix == ".png" else len(np.load(file, mmap_mode="r"))
        except ValueError as error:
            raise ValueError(f"{file} is damaged; delete it, and its samples will be made again") from error
        reached = max(reached, first + length)
    if reached < count:
        yield range(reached, count)
