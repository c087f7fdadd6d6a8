"""Time, memory and bandwidth on a CPU or a CUDA device."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from diffsamp.engine import bind, start_run
from diffsamp.methods import make_plan
from diffsamp.schedules import NoiseSchedule
from diffsamp.support import devices
from diffsamp.support.seeds import randn

Work = Callable[[], object]
Outcome = TypeVar("Outcome")


def seconds(work: Work, device: torch.device) -> float:
    """From an idle device to an idle device, so that the host's share counts."""
    started = devices.clock(device)
    work()
    return devices.clock(device) - started


def quartiles(works: Sequence[Work], device: torch.device, repeats: int) -> list[list[float]]:
    """Seconds for each of `works`, already warm. They take turns, so that a slow spell hits all alike."""
    times = [[seconds(work, device) for work in works] for _ in range(repeats)]
    return np.quantile(times, [0.25, 0.5, 0.75], axis=0).T.tolist()


def warm_up(work: Callable[[], Outcome], device: torch.device) -> tuple[Outcome, int]:
    """Do `work` twice. Return its outcome, and the most bytes that its tensors took."""
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        # Only the first run shows what a graph holds.
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        work()
        return work(), backend.max_memory_allocated(device) - before
    outcome = work()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.nbytes())
    return outcome, int(np.cumsum([0, *(change for _, change in changes)]).max())


def bandwidths(device: torch.device, elements: int | None = None, depth: int = 4) -> dict[str, float]:
    """Bytes a second, read and written, of a copy and of a round with a full history."""
    on_cpu = device.type == "cpu"
    elements = elements or (2**23 if on_cpu else 2**26)  # far beyond any cache
    calls, repeats = 1 if on_cpu else 10, 7  # queued, to hide the launch
    schedule = NoiseSchedule.edm()
    plan = make_plan(schedule, "ipndm", depth + calls * (1 + repeats), order=depth)
    x, output = randn((2, 1, elements), 0, device=device)
    run = start_run(bind(plan, schedule, "epsilon"), x)

    def copy() -> None:
        for _ in range(calls):
            x.copy_(output)

    def advance() -> None:
        for _ in range(calls):
            run.advance(output)

    for _ in range(depth):
        run.advance(output)
    quartiles([copy, advance], device, 1)
    (_, copying, _), (_, advancing, _) = quartiles([copy, advance], device, repeats)
    # A round reads the state, the output and the older history. It writes the newest, the state and,
    # when fused, the model's copy of that.
    planes = depth + 3 + run.fused
    return {"copy": 2 * calls * x.nbytes / copying, "round": planes * calls * x.nbytes / advancing}
