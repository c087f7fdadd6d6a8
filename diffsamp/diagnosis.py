"""The quickest way to reach an error on a model and a device, found by trying."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from diffsamp.evaluation.metrics import mean_interval
from diffsamp.evaluation.reference import reference_steps
from diffsamp.evaluation.testbed import Testbed
from diffsamp.evaluation.timing import quartiles
from diffsamp.models.base import Model
from diffsamp.plans import Plan
from diffsamp.sampling import Sampler, sample

FIRST_STEPS = 5
LEEWAY = 1.1  # errors are heavy-tailed, so the top of the 95% interval must be this near the target too
CHEAP = 0.5  # seconds; runs shorter than this are repeated, and losses smaller than this are still tried
WIDTHS = (4, 8, 16, 32, 64)  # sweeps evaluate most nodes twice or more, so two processors gain nothing


@dataclass
class Trial:
    name: str  # of a method or a plan
    steps: int
    processors: int
    rounds: int
    error: float
    interval: tuple[float, float]
    excess: float  # the error over the most that is allowed
    seconds: float | None = None  # only finalists are timed


@dataclass
class Search:
    """Errors are measured on the testbed's noise, and times on `count` samples."""

    testbed: Testbed
    error: float
    count: int
    methods: Sequence[str] = ("auto",)
    plans: Mapping[str, Plan] = field(default_factory=dict)
    processors: int = 16
    device: str | None = None
    report: Callable[[Trial], None] = lambda _: None
    trials: list[Trial] = field(default_factory=list, init=False)
    _round_seconds: dict[int, float] = field(default_factory=dict, init=False)

    def quickest(self) -> Trial | None:
        """The quickest trial that reaches the error, if any does."""
        for method in self.methods:
            self._find_fewest_steps(method)
        sequential = self._finalists()
        for name, plan in sorted(self.plans.items(), key=lambda item: (item[1].processors, item[1].rounds)):
            if self._could_win(plan.rounds, plan.processors):
                self._try(name, plan.rounds, plan.processors)
        for trial in sequential:
            self._sweep(trial.name, trial.steps)
        if not (finalists := self._finalists()):
            return None
        times = self._time([self._settings(trial.name, trial.steps, trial.processors) for trial in finalists])
        for trial, seconds in zip(finalists, times, strict=True):
            trial.seconds = seconds
        return finalists[times.index(min(times))]

    @property
    def most_steps(self) -> int:
        """In longer runs, the reference's own error would count."""
        return reference_steps(self.testbed.model) // 2

    def _settings(self, name: str, steps: int, processors: int) -> dict[str, Any]:
        chosen = {"plan": self.plans[name]} if name in self.plans else {"method": name}
        return {**chosen, "steps": steps, "processors": processors}

    def _try(self, name: str, steps: int, processors: int = 1) -> Trial:
        entry = self.testbed.ours(name, **self._settings(name, steps, processors))
        mean, low, high = mean_interval(entry.errors)
        trial = Trial(
            name, steps, processors, entry.rounds, mean, (low, high), max(mean, high / LEEWAY) / self.error
        )
        self.trials.append(trial)
        self.report(trial)
        return trial

    def _find_fewest_steps(self, method: str) -> None:
        """Double the steps until they are enough, then close in along the error curve."""
        most = min((trial.steps - 1 for trial in self._finalists()), default=self.most_steps)
        short, enough, steps = None, None, FIRST_STEPS
        while 1 <= (steps := min(steps, most)) > (short.steps if short else 0):
            trial = self._try(method, steps)
            if trial.excess <= 1:
                enough, most = trial, steps - math.ceil(steps / 20)
            else:
                short = trial
            steps = _crossing(short, enough) if short and enough else 2 * steps if short else steps // 2

    def _sweep(self, method: str, steps: int) -> None:
        for width in WIDTHS:
            # Sweeps add a little error, which a few more steps may make up for.
            for length in (steps, math.ceil(1.15 * steps)):
                if width >= 2 * length or not self._could_win(2 * length / width, width):
                    return
                if self._try(method, length, width).excess <= 1:
                    break

    def _finalists(self) -> list[Trial]:
        """For each number of processors, the trial that reaches the error in the fewest rounds."""
        reaching = sorted(
            (trial for trial in self.trials if trial.excess <= 1), key=lambda trial: -trial.rounds
        )
        return list({trial.processors: trial for trial in reaching}.values())

    def _could_win(self, rounds: float, width: int) -> bool:
        finalists = self._finalists()
        if width > self.processors or any(t.rounds <= rounds and t.processors <= width for t in finalists):
            return False
        best = min((trial.rounds * self._round(trial.processors) for trial in finalists), default=math.inf)
        return rounds * self._round(width) < best + CHEAP

    def _round(self, width: int) -> float:
        """Seconds for one round on `width` noise levels."""
        if width not in self._round_seconds:
            sampler = Sampler(
                self._timed_model, method="ddim", steps=4 * width, processors=width, device=self._device
            )
            self._round_seconds[width] = sampler.round_seconds(self.count)
        return self._round_seconds[width]

    @property
    def _timed_model(self) -> Model:
        return self.testbed.model.for_rows(torch.arange(self.count))

    @property
    def _device(self) -> torch.device:
        return torch.device(self.device or self.testbed.noise.device)

    def _time(self, contenders: list[dict[str, Any]]) -> list[float]:
        """Median seconds for each."""
        device, job = self._device, partial(sample, count=self.count, seed=0, device=self._device)
        works = [partial(job, self._timed_model.apart(), **settings) for settings in contenders]
        times = quartiles(works, device, 1)
        # A GPU's first run also captures a graph and picks kernels.
        if device.type != "cpu" or min(times)[1] < CHEAP:
            times = quartiles(works, device, 5)
        return [median for _, median, _ in times]


def _crossing(short: Trial, enough: Trial) -> int:
    """Where a power law through the two trials meets the target."""
    share = math.log(short.excess) / math.log(short.excess / max(enough.excess, 1e-9))
    return max(short.steps + 1, math.ceil(short.steps * (enough.steps / short.steps) ** share))
