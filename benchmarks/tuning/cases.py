"""What the search runs, and how much each run counts. None of it uses the suite's test noise."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

import diffsamp as ds
from diffsamp.bench.suite.scores import CALLS
from diffsamp.bench.suite.subjects import Subject
from diffsamp.evaluation.testbed import Testbed, mean_error
from diffsamp.methods.constants import TUNINGS, Tuning, family
from diffsamp.methods.grids import named_grid
from diffsamp.models import targets
from diffsamp.support.memo import Memo

SEED = 1
MOST_OVER_PEER, MOST_OVER_START, MOST_OVER_DDIM = 1.2, 1.1, 1.5
TRANSFORMER_LIMITS = (
    0.84,
    0.55,
    0.62,
)  # over the best peer; constants tuned on exact targets alone reach these
LONG_RUN = 40
ROUGHNESS = 0.03


@dataclass(eq=False)
class Case:
    name: str
    testbed: Testbed
    steps: int
    weight: float
    limit: float  # in `unit`s; an error above it is penalised
    unit: float = 1.0
    sigmas: np.ndarray | None = None
    refresh: int = 1  # iterations between measurements of its slopes
    rows: Tensor | None = None  # the samples that it runs, if not all
    shares: Tensor | float = 1.0  # which make their mean an estimate of the mean of all

    def residuals(self, tuning: Tuning) -> Tensor:
        """A row for each sample, whose length is its error in `unit`s."""
        testbed = self.testbed
        schedule = copy.copy(testbed.model.schedule)
        schedule.kept = Memo()
        with patch.dict(TUNINGS, {family(schedule): tuning}):
            plan = ds.make_plan(schedule, steps=self.steps, sigmas=self.sigmas)
        rows = torch.arange(len(testbed.noise)) if self.rows is None else self.rows
        samples = ds.sample(testbed.model.for_rows(rows), noise=testbed.noise[rows], plan=plan).samples
        gaps = (samples - testbed.reference[rows]).flatten(1).cpu().double()
        return self.shares * gaps / (gaps.shape[1] ** 0.5 * self.unit)

    def loss(self, error: Tensor) -> Tensor:
        error = (error**4 + (self.testbed.negligible / self.unit) ** 4 / 2) ** 0.25
        excess = softplus((error / self.limit).log(), beta=25)
        return self.weight * error.log() + 0.6 * excess**2 + 0.1 * excess

    def against_start(self) -> "Case":
        """Measured in its error under today's constants."""
        error = self.residuals(TUNINGS[family(self.testbed.model.schedule)]).norm(dim=1).mean()
        return replace(self, unit=max(float(error), self.testbed.negligible))

    def thinned(self, count: int) -> "Case":
        """On about `count` samples, drawn by how hard they are: a few rare ones make most of the mean."""
        testbed = self.testbed
        hardness = testbed.ours("auto", steps=self.steps).errors + testbed.peers(self.steps)[0].errors
        hardness, order = hardness.double().sort(descending=True)
        chance = hardness / hardness.sum()
        for _ in range(20):
            chance = (chance * count / chance.sum()).clamp(max=1)
        drawn = (chance.cumsum(0) + 0.5).floor().diff(prepend=chance.new_zeros(1)) > 0
        return replace(self, rows=order[drawn], shares=drawn.double().mean() / chance[drawn, None])


def against_peers(name: str, testbed: Testbed, weight: float, refresh: int = 1) -> Iterator[Case]:
    for steps in CALLS:
        unit = max(mean_error(testbed.peers(steps)[0]), testbed.negligible)
        yield Case(name, testbed, steps, weight, MOST_OVER_PEER, unit, refresh=refresh)


def long_run(name: str, testbed: Testbed, weight: float) -> Iterator[Case]:
    yield Case(f"{name}, long", testbed, LONG_RUN, weight, MOST_OVER_START).against_start()


def on_stock_grid(name: str, testbed: Testbed, weight: float) -> Iterator[Case]:
    """Pipelines keep their scheduler's timesteps, and take only the weights."""
    schedule = testbed.model.schedule
    for steps in CALLS[1:]:
        count = steps if schedule.kind == "flow" else steps + 1
        sigmas = np.append(schedule.uniform_in_time(count).numpy()[:steps], 0)
        yield Case(f"{name}, stock grid", testbed, steps, weight, MOST_OVER_START, 1, sigmas).against_start()


def rough(name: str, config: dict[str, Any], stock_grid: bool) -> Iterator[Case]:
    """A briefly trained network that predicts the sample. Extrapolating its errors must not lose to DDIM."""
    schedule = ds.NoiseSchedule.from_config(config)
    clean = ds.GaussianMixture([0.4, 0.6], 0.4 * ds.randn((2, 4), SEED), 0.004, schedule=schedule)

    def network(x: Tensor, time: Tensor) -> Tensor:
        sigma = schedule.sigma(time)[:, None]
        x = x / schedule.alpha(sigma)
        return clean.denoise(x, sigma[:, 0]) + ROUGHNESS * (7 * x / (1 + sigma) + 50 * sigma.log()).cos()

    testbed = Testbed(clean, 256, SEED)
    testbed.model = ds.wrap(network, schedule, "sample")
    for steps in CALLS[stock_grid:]:
        sigmas = named_grid("time", schedule, steps) if stock_grid else None
        unit = mean_error(testbed.ours("DDIM", method="ddim", grid="time", steps=steps))
        yield Case(name, testbed, steps, 0, MOST_OVER_DDIM, unit, sigmas)


def gaussian_flows() -> Iterator[Case]:
    """Short runs on pipelines' grids, where straightened flows must not be served at plain ones' cost."""
    schedule = ds.NoiseSchedule.flow()
    for deviation, mean, shift, limits in (0.45, 0.2, 3, {4: 0.85, 8: 0.3}), (0.55, 1.8, 1, {5: 0.04}):
        testbed = Testbed(ds.Gaussian(torch.full((8,), mean), deviation**2, schedule=schedule), 16, SEED)
        for steps, limit in limits.items():
            sigmas = named_grid("time", ds.NoiseSchedule.flow(shift), steps)
            unit = mean_error(testbed.ours("Euler", method="ddim", sigmas=sigmas))
            yield Case("Gaussian, over Euler", testbed, steps, 0, limit, unit, sigmas)


Bed = Callable[[str, int, int], Testbed]  # (name, samples, samples on which peers are screened)


def diffusion(bed: Bed) -> Iterator[Case]:
    """hsc_LogNet32 is left out, to show how the result carries over."""
    for name in "ZTF_ScoreNet32", "hsc_ScoreNet32":
        yield from (case.thinned(32) for case in against_peers(name, bed(name, 256, 16), 0.1))
    yield from (case.thinned(5) for case in against_peers("csdi", bed("csdi", 24, 2), 0.1, refresh=2))
    yield from against_peers("policy", bed("policy", 512, 512), 0.01, refresh=2)
    cifar = bed("cifar10", 4, 4)  # its peers would cost more than the search
    for steps in CALLS:
        yield Case("cifar10", cifar, steps, 0.15, 1.0, refresh=6).against_start()
    yield from rough("rough, 100 timesteps", {"num_train_timesteps": 100}, stock_grid=False)
    yield from rough("rough, zero SNR", {"rescale_betas_zero_snr": True}, stock_grid=True)
    for name in "ring", "mixture-32", "mixture-1000", "latent", "latent-guided", "latent-edm":
        testbed = bed(name, 256, 256)
        yield from against_peers(name, testbed, 0.015)
        yield from long_run(name, testbed, 0.008)
        if testbed.model.schedule.kind == "vp":
            yield from on_stock_grid(name, testbed, 0.02)


def flow(bed: Bed) -> Iterator[Case]:
    transformer, plane, latent = (
        bed("transformer", 100, 10),
        bed("flow", 1024, 1024),
        bed("latent-flow", 256, 256),
    )
    guided = Testbed(targets.latent(ds.NoiseSchedule.flow(3), guidance=4.0), 256, SEED)
    cases = against_peers("transformer", transformer, 0.15, refresh=2)
    for case, limit in zip(cases, TRANSFORMER_LIMITS, strict=True):
        yield replace(case.thinned(24), limit=limit)
    yield from gaussian_flows()
    yield from against_peers("reflow", bed("reflow", 512, 512), 0)
    for name, testbed, weight in (
        ("flow", plane, 0.06),
        ("latent-flow", latent, 0.06),
        ("guided", guided, 0.04),
    ):
        yield from against_peers(name, testbed, weight)
        yield from long_run(name, testbed, weight / 3)
        yield from on_stock_grid(name, testbed, weight / 2)
    yield from on_stock_grid("transformer", bed("transformer", 10, 10), 0.04)


def cases_for(name: str, subjects: dict[str, Subject]) -> list[Case]:
    def bed(subject: str, count: int, screened: int) -> Testbed:
        return replace(subjects[subject], screened=screened).testbed(count, SEED)

    with torch.no_grad():
        return list({"diffusion": diffusion, "flow": flow}[name](bed))
