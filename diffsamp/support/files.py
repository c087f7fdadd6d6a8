"""Atomic writes, JSON configs, and locks on output folders."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout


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
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`."""
    try:
        lock = FileLock(folder / ".diffsamp.lock").acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"another run is writing to '{folder}'") from error
    with lock:
        yield


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return config
