"""Run work in a forked process, so that its crash, hang or greed for memory ends nothing else."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class Died(Exception):
    """The process ended before its work did."""


def isolated(work: Callable[[], Iterator[Any]], log: Path, seconds: float, gigabytes: float) -> Iterator[Any]:
    """What `work` yields. It may take `seconds` for each value."""
    context = multiprocessing.get_context("fork")  # the child starts with everything already imported
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, sender, log, gigabytes))
    child.start()
    sender.close()
    try:
        while receiver.poll(seconds):
            yield receiver.recv()
        raise Died(f"no answer within {seconds:g} s")
    except EOFError:
        child.join()
        if child.exitcode:
            raise Died(f"the process ended with code {child.exitcode}") from None
    finally:
        child.kill()
        child.join()


def _serve(work: Callable[[], Iterator[Any]], sender: Connection, log: Path, gigabytes: float) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    for value in work():
        sender.send(value)
