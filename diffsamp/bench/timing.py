"""Time, memory and bandwidth on a CPU or a CUDA device."""

import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from diffsamp.engine.rounds import advance_round
from diffsamp_kernels.advance import ROUND, WEIGHTS

Work = Callable[[], object]
Outcome = TypeVar("Outcome")


def seconds(work: Work, device: torch.device) -> float:
    """From an idle device to an idle device, so that the host's share counts."""
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize(device)
    start.record(torch.cuda.current_stream(device))
    work()
    end.record(torch.cuda.current_stream(device))
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def quartiles(works: Sequence[Work], device: torch.device, repeats: int) -> list[list[float]]:
    """Seconds for each of `works`, already warm. They take turns, so that a slow spell hits all alike."""
    times = [[seconds(work, device) for work in works] for _ in range(repeats)]
    return np.quantile(times, [0.25, 0.5, 0.75], axis=0).T.tolist()


def warm_up(work: Callable[[], Outcome], device: torch.device) -> tuple[Outcome, int]:
    """Do `work` twice. Return its outcome, and the most bytes that its tensors took."""
    if device.type == "cuda":
        # Only the first run shows what a graph holds.
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return work(), torch.cuda.max_memory_allocated(device) - before
    outcome = work()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.nbytes())
    return outcome, int(np.cumsum([0, *(change for _, change in changes)]).max())


def bandwidths(device: torch.device, elements: int | None = None, depth: int = 4) -> dict[str, float]:
    """Bytes a second, read and written, of a copy and of the round kernel with a full history."""
    elements = elements or (2**26 if device.type == "cuda" else 2**23)  # far beyond any cache
    x, output, result = torch.ones(3, 1, 1, elements, device=device)
    history = torch.ones(depth, 1, 1, elements, device=device)
    row = torch.full((1, 1, WEIGHTS + depth), 0.1, device=device)
    row[..., ROUND] = depth
    calls = 10 if device.type == "cuda" else 1  # queued, to hide the launch

    def copy() -> None:
        for _ in range(calls):
            result.copy_(x)

    def advance() -> None:
        for _ in range(calls):
            advance_round(x, output, history, row, None, depth, None, x.dtype, (result, result))

    quartiles([copy, advance], device, 1)
    (_, copying, _), (_, advancing, _) = quartiles([copy, advance], device, 7)
    # A round reads the input, the output and the older history, and writes the newest and the result.
    return {"copy": 2 * calls * x.nbytes / copying, "round": (depth + 3) * calls * x.nbytes / advancing}
