"""Where a teacher's trajectories are kept: in memory, and on disk once they are large or slow to make."""

import hashlib
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from diffsamp.support.files import cache_folder, replacing

MOST_IN_MEMORY = 2**30  # bytes
WORTH_SAVING = 20.0  # seconds of work
SAME_ANSWER = 1e-3  # relative

Part = dict[str, Tensor]


class Store:
    """Parts in order, each some trajectories. A part on disk is reused if the model still answers as it did.

    Without a `folder`, files go to the cache, and are removed with this object unless still `wanted`.
    """

    def __init__(self, identity: str, size: int, folder: str | os.PathLike[str] | None):
        name = hashlib.sha256(identity.encode()).hexdigest()[:24]
        self._folder = Path(folder or cache_folder() / "teachers") / name
        self._large, self._chosen = size > MOST_IN_MEMORY, folder is not None
        self._parts: list[Part | Path] = []
        self._lock: FileLock | None = None
        self._wanted, self._began, self._saved = [True], time.monotonic(), 0
        if self._folder.is_dir():
            with suppress(OSError):
                self._claim()

    def _claim(self) -> None:
        """Another calibration may be using the folder, and would remove it."""
        while self._lock is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._folder / "lock", thread_local=False)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                self._folder = self._folder.with_suffix(f".{secrets.token_hex(4)}")
            else:
                self._lock = lock
        weakref.finalize(self, _release, self._lock, None if self._chosen else self._folder, self._wanted)

    def want(self, wanted: bool) -> None:
        """Whether a later process would have use for the files."""
        self._wanted[0] = wanted

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def holds(self, number: int, answer: Tensor) -> bool:
        try:
            with safe_open(self._path(number), "pt") as file:
                known = file.get_tensor("answer")
        except (OSError, SafetensorError):
            return False
        return known.shape == answer.shape and bool(
            ((known - answer).norm(dim=1) <= SAME_ANSWER * answer.norm(dim=1)).all()
        )

    def add(self, answer: Tensor, make: Callable[[], Part]) -> None:
        """`answer` is (trajectory, ·): a few numbers of the model's, for this part's conditioning."""
        number = len(self._parts)
        if self.holds(number, answer):
            self._parts.append(self._path(number) if self._large else load_file(self._path(number)))
            self._saved += self._saved == number
            return
        self._parts.append(make() | {"answer": answer})
        if self._large or self._chosen:
            self._save()
        elif time.monotonic() - self._began > WORTH_SAVING:
            with suppress(OSError):  # a cache that cannot be written only costs the chance to resume
                self._save()

    def _save(self) -> None:
        if self._lock is None:
            self._claim()
        for number, part in list(enumerate(self._parts))[self._saved :]:
            if isinstance(part, dict):
                with replacing(self._path(number)) as temporary:
                    save_file(part, temporary)
                self._parts[number] = self._path(number) if self._large else part
        self._saved = len(self._parts)

    def read(self, name: str) -> Tensor:
        """Of all the parts, joined."""
        return torch.cat(
            [part[name] if isinstance(part, dict) else _read(part, name) for part in self._parts]
        )


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()


def _release(lock: FileLock, folder: Path | None, wanted: list[bool]) -> None:
    lock.release()
    if folder is not None and not wanted[0]:
        shutil.rmtree(folder, ignore_errors=True)
