"""What a round costs at each width, and `processors="auto"`: whether sweeping the free rows pays."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from diffsamp.engine.driver import Driver
from diffsamp.engine.run import Run
from diffsamp.models.conditioning import Conditioning
from diffsamp.support import devices

WIDEST = 128
FREE = 1.5  # a sweep that takes at most this much longer than a sequential round
MARGIN = 0.85  # of the sequential time, which sweeps must beat, since timings are noisy
TIMED_ROUNDS = 3
GRACE_SWEEPS = 10  # a new window settles little at first


class _Enough(Exception):
    """Ends a trial."""


def round_seconds(driver: Driver, run: Run, conditioning: Conditioning) -> float:
    """One round of a fresh `run`, of two rounds or more, with the sampler's own share."""
    marks = []

    def tick() -> None:
        # The first round may compile, tune or capture. Waiting after each would slow the run.
        if run.rounds in (1, TIMED_ROUNDS):
            marks.append(devices.clock(run.device))
        if len(marks) == 2:
            raise _Enough

    with suppress(_Enough):
        driver.finish(run, conditioning, tick)
        marks.append(devices.clock(run.device))
    return (marks[1] - marks[0]) / max(1, run.rounds - 1)


def sweep_if_quicker(
    driver: Driver, start: Callable[[int], Run], conditioning: Conditioning
) -> tuple[Run, Tensor] | None:
    """The finished run on as many processors as are free, and its samples, if it beat the sequential one.

    `start(processors)` begins a run.
    """
    sequential = start(1)
    device, steps = sequential.device, sequential.plan.rounds
    most = min(WIDEST, steps, driver.most_rows // sequential.shape[0])
    if most < 2 or steps <= TIMED_ROUNDS:
        return None
    one = min(round_seconds(driver, run, conditioning) for run in (sequential, start(1)))
    width = 1
    while 2 * width <= most and round_seconds(driver, start(2 * width), conditioning) <= FREE * one:
        width *= 2
    if width == 1:
        return None
    started, window = devices.clock(device), start(width)

    def keep_pace() -> None:
        # The first steps settle soonest, so only a whole run shows that sweeps win.
        judged = window.position if window.rounds >= GRACE_SWEEPS else steps
        if devices.clock(device) - started > MARGIN * one * judged:
            raise _Enough

    with suppress(_Enough):
        return window, driver.finish(window, conditioning, keep_pace)
    return None
