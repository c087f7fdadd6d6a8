"""Bhattacharya and Jiang's results on M-SGD, on losses whose limits have closed forms."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from diffsamp.optim import LAWS, ReplicaMSGD, gradient_descent, msgd_mean, sample_weights
from diffsamp.reproduce.experiment import Count, Experiment, Finding, Size, Sweep, Verdict, slope, span
from diffsamp.theory.charts import Panel

NON_NEGATIVE = ("minibatch", "dirichlet")
DRAWS_AT_ONCE = 256
Rate = Annotated[float, Field(ge=0.002, le=0.5)]


def weighted_means(n: int, m: int, law: str, draws: int, seed: int) -> Tensor:
    """Draws of Σwᵢhᵢ, for fresh weights and h ~ Exp(1)."""
    generator, means = torch.Generator().manual_seed(seed), []
    for seeds in np.array_split(seed + np.arange(draws), math.ceil(draws / DRAWS_AT_ONCE)):
        values = torch.empty(len(seeds), n).exponential_(generator=generator)
        means.append((sample_weights(n, m, law, seed=seeds) * values).sum(1))
    return torch.cat(means).double()


def _ranks(count: int) -> Tensor:
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count


def distance_from_normal(values: Tensor) -> float:
    """Kolmogorov–Smirnov's, from N(0, 1)."""
    return float((torch.special.ndtr(values.sort().values) - _ranks(len(values))).abs().max()) + 0.5 / len(
        values
    )


class CentralLimit(Experiment):
    """M-SGD: the central limit theorem under each law"""

    n: Size
    m: Sweep[Size]
    draws: Annotated[Count, Field(ge=100)]

    def run(self) -> Finding:
        edges = np.linspace(-4, 4, 33)
        centres, noise = (edges[1:] + edges[:-1]) / 2, 1.95 / self.draws**0.5  # exceeded once in 1,000
        density = Panel(
            f"n = {self.n}, m = {self.m[0]}", "√m·(weighted gradient − ∇g)", "density", "linear", "linear"
        )
        trend, verdicts = Panel("Exp(1) gradients", "m", "Kolmogorov–Smirnov distance"), []
        for law in LAWS:
            errors = [m**0.5 * (weighted_means(self.n, m, law, self.draws, self.seed) - 1) for m in self.m]
            distances = [distance_from_normal(error) for error in errors]
            density.add(law, centres, np.histogram(errors[0], edges)[0] / (self.draws * np.diff(edges)), "-")
            trend.add(law, self.m, distances)
            verdicts.append(
                Verdict(
                    f"The {law} law's noise is normal {'as m grows' if law in NON_NEGATIVE else 'at any m'}",
                    "distance " + ", ".join(f"{distances[end]:.3f} at m = {self.m[end]}" for end in (0, -1)),
                    distances[-1] < distances[0] / 2
                    if law in NON_NEGATIVE
                    else max(distances) < 0.01 + noise,
                )
            )
        density.add("N(0, 1)", centres, np.exp(-(centres**2) / 2) / math.sqrt(2 * math.pi), "k--")
        trend.add("sampling error alone, on average", self.m, [0.87 / self.draws**0.5] * len(self.m), "k--")
        return Finding([density, trend], verdicts)


class Lemma11(Experiment):
    """M-SGD: the second moment in the proof of Lemma 11"""

    n: Size
    m: Size
    draws: Count

    def run(self) -> Finding:
        rates = torch.linspace(0, 1, 11, dtype=torch.float64)
        printed = 1 + 2 * rates + rates**2 * (1 / self.m - 1 / self.n)
        corrected = 1 + 2 * rates + rates**2 * (1 + 1 / self.m)
        panel = Panel(f"h ~ Exp(1), n = {self.n}, m = {self.m}", "γ", "E(1 + γΣwh)²", "linear", "linear")
        measured = []
        for law in NON_NEGATIVE:
            means = weighted_means(self.n, self.m, law, self.draws, self.seed)
            moments = (1 + rates[:, None] * means).square().mean(1)
            panel.add(law, rates, moments, "o")
            measured.append(float(moments[5]))
        panel.add("the paper's expansion", rates, printed, "r--").add(
            "with (E h)² + Var h/m", rates, corrected, "k--"
        )
        verdict = Verdict(
            "E(1 + γΣwh)² has the γ² coefficient (1/m − 1/n)·Var h",
            f"{span(measured, '.2f')} at γ = 0.5, where the paper gives {printed[5]:.2f}; "
            f"the coefficient (E h)² + Var h/m gives {corrected[5]:.2f}",
            math.isclose(max(measured), printed[5], rel_tol=0.02),
        )
        return Finding([panel], [verdict])


class _Descent(Experiment):
    n: Annotated[int, Field(ge=2, le=256)]
    m: Size
    paths: Count

    def _iterates(self, loss: Callable[..., Tensor], law: str, lr: float, steps: int) -> Iterator[Tensor]:
        """θ after each step from 1, a row a path. `loss` gets θ and two unit Gaussians an example."""
        generator, theta = torch.Generator().manual_seed(self.seed), nn.Parameter(torch.ones(self.paths, 1))
        optimizer = ReplicaMSGD([theta], lr=lr, m=self.m, law=law, seed=self.seed)
        for _ in range(steps):
            optimizer.zero_grad()
            msgd_mean(
                loss(theta, *torch.randn(2, self.paths, self.n, generator=generator)), optimizer
            ).sum().backward()
            optimizer.step()
            yield theta.detach().flatten().double()


class Wasserstein(_Descent):
    """M-SGD: the Wasserstein distance to the SDE against step size"""

    steps: Sweep[Annotated[int, Field(ge=2, le=500)]]  # to time 1, so γ = 1/steps

    def _squared_distance(self, theta: Tensor, lr: float) -> float:
        """W₂² from the SDE of the loss (θ − u)²/2, whose state at time 1 is Gaussian."""
        spread = math.sqrt(lr * -math.expm1(-2) / (2 * self.m))
        quantiles = math.exp(-1) + spread * torch.special.ndtri(_ranks(len(theta)))
        return float((theta.sort().values - quantiles).square().mean())

    def _final(self, law: str, steps: int) -> Tensor:
        # The data −u mirror each path, which takes the sampling error out of the mean.
        *_, plus = self._iterates(lambda theta, u, _: (theta - u) ** 2 / 2, law, 1 / steps, steps)
        *_, minus = self._iterates(lambda theta, u, _: (theta + u) ** 2 / 2, law, 1 / steps, steps)
        return torch.cat([plus, minus])

    def run(self) -> Finding:
        rates = 1 / np.array(self.steps)
        order, panel = rates**2 + rates / self.m, Panel(f"Time 1, n = {self.n}, m = {self.m}", "γ", "W₂²")
        distances = {
            law: [self._squared_distance(self._final(law, k), 1 / k) for k in self.steps] for law in LAWS
        }
        start = torch.ones(self.paths, 1, dtype=torch.float64)
        descents = {k: gradient_descent(lambda x: x, start, lr=1 / k, steps=k).flatten() for k in self.steps}
        noiseless = [self._squared_distance(theta, 1 / k) for k, theta in descents.items()]
        for law, values in distances.items():
            panel.add(law, rates, values)
        panel.add("gradient descent, no noise", rates, noiseless, ":").add("γ² + γ/m", rates, order, "k--")
        slopes = [slope(rates, values) for values in distances.values()]
        verdict = Verdict(
            "W₂² is at most of the order of γ² + γ/m (proved for non-negative weights)",
            f"slope {span(slopes, '.2f')} in γ under all five laws. The bound is loose: gradient descent, "
            f"with slope {slope(rates, noiseless):.2f}, meets it too",
            min(slopes) > slope(rates, order),
        )
        return Finding([panel], [verdict])


class ConvexRate(_Descent):
    """M-SGD: the strongly convex rate beside its bound"""

    lr: Rate
    steps: Size

    def run(self) -> Finding:
        # For the loss (aθ − b)²/2, g − g* = θ²/2 and λ = L = p = Tr σ²(θ*) = 1, with L₁² = 2.
        lr, k = self.lr, np.arange(1, self.steps + 1)
        rho = 1 - lr * (2 - lr) + 4 * lr**2 / self.m
        if rho >= 1:
            raise ValueError(f"the strongly convex bound needs ρ below 1, but lr and m give {rho:.3g}")
        bound = rho**k / 2 + lr**2 / (self.m * (1 - rho))
        panel, ratios = Panel(f"γ = {lr}, n = {self.n}, m = {self.m}", "step", "E g(θ) − g*", "linear"), []
        for law in LAWS:
            iterates = self._iterates(lambda theta, a, b: (a * theta - b) ** 2 / 2, law, lr, self.steps)
            gaps = np.array([theta.square().mean() / 2 for theta in iterates])
            panel.add(law, k, gaps, "-")
            ratios.append(gaps / bound)
        verdict = Verdict(
            "The gap is at most ρᵏ·(first gap) + Lγ²·Tr σ²/(m(1 − ρ))",
            f"ρ = {rho:.3g}; the gap is {span(ratios)} of the bound, over all steps and laws",
            bool(np.max(ratios) <= 1),
        )
        return Finding([panel.add("bound", k, bound, "k--")], [verdict])
