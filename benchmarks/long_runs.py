"""Time and peak tensor memory of 2,000 and 20,000 steps, plan building included."""

import statistics
import time
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

import diffsamp as ds
from diffsamp.models.targets import paper_gaussian
from diffsamp.support.tables import markdown_table


def run(method: str, steps: int) -> float:
    target, started = paper_gaussian(500, 100), time.process_time()
    ds.sample(target, count=64, seed=0, method=method, steps=steps, device="cpu")
    return time.process_time() - started


def peak_megabytes(method: str, steps: int) -> float:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run(method, steps)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    return (
        max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6
    )


rows = []
for method in ("auto", "midpoint", "paper"):
    pairs = [(run(method, 2000), run(method, 20_000)) for _ in range(3)]
    seconds = (f"{statistics.median(times):.2f}" for times in zip(*pairs, strict=True))
    rows.append([method, *seconds, *(f"{peak_megabytes(method, steps):.2f}" for steps in (2000, 20_000))])
print(markdown_table(["Method", "CPU s, 2,000", "CPU s, 20,000", "MB, 2,000", "MB, 20,000"], rows))
