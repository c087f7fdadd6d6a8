"""Output that many ranks share, and folders that resume."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from diffsamp.distributed import from_first_rank, rank_and_size
from diffsamp.jobs.writers import (
    CHOOSE_ANOTHER,
    MANIFEST,
    Write,
    check_folder_room,
    check_unused,
    held,
    kind_of,
    numbered,
    stored_files,
    writer,
)
from diffsamp.support.files import read_config, write_text
from diffsamp.support.pictures import is_image

MANIFEST_VERSION = 2


def _discard(chunk: np.ndarray) -> None:
    pass


@contextmanager
def job_writer(
    path: Path, count: int, shape: tuple[int, ...], settings: Callable[[], dict[str, Any]], overwrite: bool
) -> Iterator[tuple[Write, list[range]]]:
    """A writer, and the samples that it still needs. A folder resumes a job with the same `settings`.

    Under torchrun, every rank is given every chunk, and rank 0 writes them.
    """
    rank, ranks = rank_and_size()
    write: Write = _discard
    with ExitStack() as stack:
        missing = [range(count)]
        if rank == 0:
            stack.enter_context(held(path, overwrite))
            if kind_of(path):
                write = stack.enter_context(writer(path, count, shape))
            else:
                missing = _resumed(path, count, settings())
                check_folder_room(path, sum(part.stop - part.start for part in missing), shape)
        ends = from_first_rank([end for part in missing for end in (part.start, part.stop)])
        missing = list(map(range, ends[::2], ends[1::2]))
        # One rank cannot encode pictures as fast as eight draw them, and ranks of one machine share its disk.
        writers = ranks if is_image(shape) and os.environ.get("LOCAL_WORLD_SIZE") == str(ranks) else 1
        if rank < writers and not kind_of(path):
            write = numbered(path, count, shape, chain.from_iterable(missing), slice(rank, None, writers))
        yield write, missing
        from_first_rank([])  # waits until all have written


def _resumed(path: Path, count: int, settings: dict[str, Any]) -> list[range]:
    """The samples that the folder lacks."""
    if not (path / MANIFEST).exists():
        check_unused(path)
    wanted, files = {"version": MANIFEST_VERSION, "count": count, **settings}, stored_files(path)
    if files:
        _check_same_job(path, wanted)
    else:
        write_text(path / MANIFEST, json.dumps(wanted, indent=1) + "\n")
    for leftover in path.glob(".????????????.partial.*"):  # of a process that was killed
        leftover.unlink()
    return list(_gaps(files, count))


def _check_same_job(folder: Path, wanted: dict[str, Any]) -> None:
    stored = read_config(folder / MANIFEST)
    if stored.get("version") == 1:  # it knew a plan by its levels and weights alone
        stored |= {"version": 2, "plan terms": wanted["plan terms"]}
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
