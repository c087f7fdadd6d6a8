"""Atomic writes, JSON configs, and locks on outputs."""

import errno
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_guards: dict[Path, Callable[[Path], None]] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("DIFFSAMP_CACHE") or os.path.expanduser("~/.cache/diffsamp"))


def _temporary_beside(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{secrets.token_hex(6)}.partial{target.suffix}")
    temporary.touch()
    return target, temporary


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail now, before the work is done, if `path` cannot be written."""
    _temporary_beside(path)[1].unlink()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block succeeds."""
    target, temporary = _temporary_beside(path)
    try:
        with naming_when_full(path):
            yield temporary
        put_in_place(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def put_in_place(finished: Path, path: Path) -> None:
    target = path.resolve()
    if target in _guards:
        _guards[target](finished)
    else:
        finished.replace(target)


@contextmanager
def guarded(path: Path, replace_by: Callable[[Path], None]) -> Iterator[None]:
    """Hand each finished version of `path` to `replace_by`, whichever code writes it."""
    target = path.resolve()
    _guards[target] = replace_by
    try:
        yield
    finally:
        del _guards[target]


@contextmanager
def naming_when_full(path: str | os.PathLike[str]) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def new_partial(path: Path) -> Path:
    """Create NAME.partial.SUFFIX, or NAME.partial1.SUFFIX and so on if that is taken."""
    target, numbers = path.resolve(), count()
    while True:
        partial = target.with_suffix(f".partial{next(numbers) or ''}{target.suffix}")
        with suppress(FileExistsError):
            partial.touch(exist_ok=False)
            return partial


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs away from `path`, a folder that exists or a file."""
    target, is_folder = path.resolve(), path.is_dir()
    marker = target / ".diffsamp.lock" if is_folder else target.with_name(f".{target.name}.lock")
    try:
        lock = FileLock(marker).acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"another run is writing to '{path}'") from error
    with lock:
        try:
            yield
        finally:
            if not is_folder:  # it would litter a folder that is the user's
                with suppress(OSError):
                    marker.unlink()


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return config


def check_picture(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a picture's name must end in .png, .svg or .pdf, got '{path}'")
    check_writable(path)
