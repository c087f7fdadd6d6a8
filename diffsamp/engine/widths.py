"""`processors="auto"`: measure how many rows the device takes for free, and whether sweeping them pays."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch

from diffsamp.engine.driver import Driver
from diffsamp.engine.run import Run
from diffsamp.models.conditioning import Conditioning

WIDEST = 128
FREE = 1.5  # a call that takes at most this much longer than a sequential one
MARGIN = 0.85  # of the sequential time, which sweeps must beat, since timings are noisy
TIMED_ROUNDS = 4  # of a sequential run, whose rounds all cost the same
GRACE_SWEEPS = 10  # a new window settles little at first


class _Enough(Exception):
    """Ends a trial."""


def clock(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def sweep_if_quicker(driver: Driver, start: Callable[[int], Run], conditioning: Conditioning) -> Run | None:
    """The finished run on as many processors as are free, if it beat the sequential one.

    `start(processors)` begins a run.
    """
    sequential = start(1)
    device, steps = sequential.binding.device, sequential.plan.rounds
    most = min(WIDEST, steps, driver.most_rows // sequential.shape[0])
    if most < 2 or steps < TIMED_ROUNDS:
        return None

    def call_seconds(width: int) -> float:
        x, times = torch.cat([sequential.x] * width), sequential.time.expand(width, -1)
        started = clock(device)
        driver.evaluate(x, times, conditioning)
        return clock(device) - started

    def round_seconds() -> float:
        run, marks = start(1), []

        def tick() -> None:
            # The first round may capture a graph. Waiting after each would slow the run.
            if run.rounds in (1, TIMED_ROUNDS):
                marks.append(clock(device))
            if len(marks) == 2:
                raise _Enough

        with suppress(_Enough):
            driver.finish(run, conditioning, tick)
        return (marks[1] - marks[0]) / (TIMED_ROUNDS - 1)

    # A shape's first call may compile or tune, so each gets a second chance.
    width, limit = 1, FREE * min(call_seconds(1) for _ in range(2))
    while 2 * width <= most and any(call_seconds(2 * width) <= limit for _ in range(2)):
        width *= 2
    if width == 1:
        return None
    allowed = MARGIN * min(round_seconds() for _ in range(2))
    started, window = clock(device), start(width)

    def keep_pace() -> None:
        # The first steps settle soonest, so only a whole run shows that sweeps win.
        judged = window.position if window.rounds >= GRACE_SWEEPS else steps
        if clock(device) - started > allowed * judged:
            raise _Enough

    with suppress(_Enough):
        driver.finish(window, conditioning, keep_pace)
        return window
    return None
