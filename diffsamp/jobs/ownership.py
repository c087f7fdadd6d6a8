"""A command replaces only what it wrote itself, and nobody has changed since.

The receipts that show this are kept in the user's cache, so that outputs stay plain files. A lost
receipt only makes the command ask for --overwrite.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from diffsamp.support.files import cache_folder, check_writable, guarded, locked, new_partial, write_text


@contextmanager
def reserved(paths: Iterable[Path], maker: str, overwrite: bool, identity: str = "") -> Iterator[None]:
    """Refuse now if a file must be kept or another run is writing it, and guard each through the block.

    Args:
        maker: the command, as the user reads it in a refusal.
        identity: tells apart runs of that command which must not replace each other's files.
    """
    with ExitStack() as stack:
        for path in {path.resolve(): path for path in paths}.values():
            check_writable(path)
            stack.enter_context(locked(path))
            output = _Output(path, f"{maker} {identity}")
            if not (overwrite or output.is_free()):
                raise FileExistsError(
                    f"'{path}' exists and is not the unchanged output of {maker}; "
                    "choose another --out, or add --overwrite"
                )
            stack.enter_context(guarded(path, output.replace_by))
        yield


class _Output:
    def __init__(self, path: Path, owner: str):
        self.path, self.owner = path.resolve(), owner
        self.receipt = cache_folder() / "receipts" / hashlib.sha256(os.fsencode(self.path)).hexdigest()
        self.seen = self._stamp()

    def is_free(self) -> bool:
        if self.seen is None or not self.path.stat().st_size:  # as `mktemp` leaves it
            return True
        with suppress(OSError):
            return self.receipt.read_bytes() == self._signature().encode()
        return False

    def replace_by(self, finished: Path) -> None:
        if self._stamp() not in (None, self.seen):
            kept = finished.replace(new_partial(self.path))
            raise FileExistsError(f"something else wrote '{self.path}' meanwhile; this run's is in '{kept}'")
        finished.replace(self.path)
        self.seen = self._stamp()
        with suppress(OSError):  # a read-only home must not fail a finished job
            write_text(self.receipt, self._signature())

    def _stamp(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_size, status.st_mtime_ns)

    def _signature(self) -> str:
        with self.path.open("rb") as file:
            digest = hashlib.sha256()
            while block := file.read(2**20):
                digest.update(block)
            return f"{digest.hexdigest()} {self.owner!a}\n"
