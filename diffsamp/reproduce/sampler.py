"""The verbatim sampler on Jiao & Li's Gaussians, where the output's distribution is known exactly."""

import warnings
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from diffsamp.exact import exact_kl, exact_variances, gaussian_kl
from diffsamp.methods import make_plan
from diffsamp.models.analytic import Gaussian
from diffsamp.models.network import wrap
from diffsamp.models.targets import paper_gaussian
from diffsamp.plans import Plan
from diffsamp.reproduce.experiment import Experiment, Finding, Positive, Size, Sweep, Verdict, slope, span
from diffsamp.sampling import sample
from diffsamp.support.errors import ConvergenceWarning
from diffsamp.support.tables import markdown_table
from diffsamp.theory.charts import Panel

SEGMENTS = 10  # the paper's K
Iterations = Annotated[int, Field(ge=2 * SEGMENTS, le=20_000, multiple_of=SEGMENTS)]  # its T
Target = tuple[Size, Size]  # dimension d, and the number k of variances that are not zero


def _plan(target: Gaussian, T: int, schedule_seed: int | None = None) -> Plan:
    return make_plan(target.schedule, "paper", 2 * T, segments=SEGMENTS, schedule_seed=schedule_seed)


class Figure2(Experiment):
    """Jiao & Li, Figure 2: exact KL divergence against T"""

    targets: Annotated[list[Target], Field(min_length=1, max_length=6)]
    T: Sweep[Iterations]
    schedules: Size

    def run(self) -> Finding:
        T, panels, slopes, rows = np.array(self.T), [], [], []
        rate = np.log(T) ** 4 / T**3.0
        for size in self.targets:
            target = paper_gaussian(*size)
            kl = np.array(
                [exact_kl(_plan(target, n), target, self.schedules, self.seed).mean() for n in self.T]
            )
            panel = Panel("d = {}, k = {}".format(*size), "T", "KL divergence").add("exact", T, kl)
            panels.append(panel.add("fitted c·log⁴T/T³", T, rate * np.exp(np.log(kl / rate).mean()), "k--"))
            slopes.append(slope(T, kl / np.log(T) ** 4))
            rows.append([size, *(f"{value:.1e}" for value in kl), f"{slopes[-1]:.2f}"])
        verdict = Verdict(
            "KL falls as log⁴T/T³", f"KL/log⁴T has slope {span(slopes, '.2f')}", max(slopes) < -2.7
        )
        return Finding(panels, [verdict], markdown_table(["(d, k)", *(f"T = {n}" for n in T), "Slope"], rows))


class _Sweeps:
    """Parallel runs of one schedule, beside its sequential run on the same noise."""

    def __init__(self, target: Gaussian, plan: Plan, count: int, seed: int):
        self.sample = partial(sample, target, plan=plan, count=count, seed=seed)
        self.exact, self.wanted = exact_variances(plan, target)
        self.sequential = self._run()[1]

    def _run(self, **parallel: Any) -> tuple[int, Tensor]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            result = self.sample(**parallel)
        return result.rounds, result.samples.cpu().double().square().sum(0)

    def __call__(self, **parallel: Any) -> tuple[int, float]:
        """Rounds, and KL over the sequential KL."""
        rounds, energy = self._run(**parallel)
        # On shared noise, a ratio of variances has far less sampling error than either has.
        kl = gaussian_kl(self.wanted, self.exact * energy / self.sequential)
        return rounds, float(kl / gaussian_kl(self.wanted, self.exact))


class Theorem2(Experiment):
    """Jiao & Li, Theorem 2: rounds against processors"""

    target: Target
    T: Iterations
    processors: Sweep[Size]
    sweeps: Sweep[Size]
    other_T: Sweep[Iterations]
    schedules: Size
    samples: Size

    def _sweeps(self, T: int, schedule: int = 0) -> _Sweeps:
        target = paper_gaussian(*self.target)
        return _Sweeps(target, _plan(target, T, self.seed + schedule), self.samples, self.seed + 1)

    def run(self) -> Finding:
        N, runs = 2 * self.T // SEGMENTS, [self._sweeps(self.T, index) for index in range(self.schedules)]
        full_rounds, full_kl = np.array([run(processors=N) for run in runs]).T
        by_width = [runs[0](processors=width)[0] for width in self.processors]
        by_length = [self._sweeps(T)(processors=2 * T // SEGMENTS)[0] for T in self.other_T]
        fixed = [runs[0](processors=N, sweeps=sweeps)[1] for sweeps in self.sweeps]
        enough = min((M for M, ratio in zip(self.sweeps, fixed, strict=True) if ratio < 1.1), default=None)
        panels = [
            Panel(f"T = {self.T}", "processors", "rounds")
            .add("to the default tolerance", self.processors, by_width)
            .add("2T/processors", self.processors, 2 * self.T / np.array(self.processors), "k--"),
            Panel("N = 2T/K processors", "T", "rounds")
            .add("to the default tolerance", self.other_T, by_length)
            .add("sequential, 2T", self.other_T, 2 * np.array(self.other_T), "k--"),
            Panel(f"T = {self.T}, N = {N}", "sweeps a segment, M", "KL ÷ sequential KL", "linear").add(
                "the paper's fixed sweeps", self.sweeps, fixed
            ),
        ]
        verdicts = [
            Verdict(
                "N processors keep the sequential accuracy in far fewer rounds",
                f"{span(full_rounds, '.0f')} rounds in place of {2 * self.T} on {N} processors; "
                f"KL changes by {span(full_kl - 1, '+.1%')} over {self.schedules} schedules",
                bool(full_rounds.max() < self.T and full_kl.max() < 1.1),
            ),
            Verdict(
                "Rounds grow no faster than log²T",
                f"{by_length[0]} rounds at T = {self.other_T[0]}, {by_length[-1]} at T = {self.other_T[-1]}",
                slope(np.log(self.other_T), by_length) <= 2,
            ),
            Verdict(
                "M of the order of log T sweeps suffice",
                f"KL is {fixed[0]:.1e} times the sequential at M = {self.sweeps[0]}, and "
                + (
                    f"within 10% at M = {enough} = {enough / np.log(self.T):.1f}·log T"
                    if enough
                    else "stays above"
                ),
                enough is not None and enough < N,
            ),
        ]
        return Finding(panels, verdicts)


def shifted_kl(target: Gaussian, plan: Plan, score_errors: list[float]) -> Tensor:
    """The exact KL when a constant vector is added to the score, for each of the paper's ε_score.

    The run stays linear, so the variances are as before, and any one sample shows how the mean moves.
    """
    noise = torch.zeros(1, *target.shape, dtype=torch.float64)

    def result(score_error: float) -> Tensor:
        # ε_score² is a sum over 2T calls, divided by T.
        each = score_error / (2 * noise.numel()) ** 0.5

        def denoise(x: Tensor, sigma: Tensor) -> Tensor:
            return target.denoise(x, sigma) + (each * sigma**2 * (1 + sigma**2).rsqrt())[:, None]

        return sample(wrap(denoise, target.schedule, "sample"), noise=noise, seed=0, plan=plan).samples

    output, wanted = exact_variances(plan, target)
    shifts = torch.cat([*map(result, score_errors)]) - result(0)
    return gaussian_kl(wanted, output) + 0.5 * (shifts**2 / output).sum(1)


class ScoreError(Experiment):
    """Jiao & Li, Theorem 1: error against injected score error"""

    target: Target
    T: Sweep[Iterations]
    score_errors: Sweep[Positive]
    schedules: Size

    def run(self) -> Finding:
        target, sizes = paper_gaussian(*self.target), np.array(self.score_errors)
        panel, constants = Panel("A constant error in the score", "ε_score", "√(KL/2), which bounds TV"), []
        for T in self.T:
            plans = (_plan(target, T, self.seed + index) for index in range(self.schedules))
            kl = torch.stack([shifted_kl(target, plan, [0, *self.score_errors]) for plan in plans]).mean(0)
            floor, *distances = (kl / 2).sqrt().tolist()
            panel.add(f"T = {T}", sizes, distances)
            constants.append(((np.array(distances) - floor) / (sizes * np.log(T) ** 0.5)).max())
        panel.add(f"ε_score·√log T, T = {self.T[-1]}", sizes, sizes * np.log(self.T[-1]) ** 0.5, "k--")
        verdict = Verdict(
            "Score error adds at most C·ε_score·√log T, with C free of T",
            f"C = {constants[0]:.2g} at T = {self.T[0]}, {constants[-1]:.2g} at T = {self.T[-1]}",
            bool(max(constants) < 1.25 * constants[0]),
        )
        return Finding([panel], [verdict])
