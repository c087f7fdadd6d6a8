"""Jiao & Li's Example 2: a mixture that is smooth where its points are, and steep between its modes."""

import numpy as np
import torch

from diffsamp.models.analytic import GaussianMixture
from diffsamp.reproduce.experiment import Experiment, Finding, Positive, Size, Sweep, Verdict, span
from diffsamp.theory import LipschitzEstimate, estimate_lipschitz, jacobian_norm
from diffsamp.theory.charts import Panel

ITERATIONS = 3  # τ∇s has only two distinct eigenvalues


def two_modes(d: int, variance: float) -> GaussianMixture:
    return GaussianMixture([0.5, 0.5], torch.stack([torch.ones(d), -torch.ones(d)]), variance)


class Example2(Experiment):
    """Jiao & Li, Example 2: the non-uniform and the uniform Lipschitz constant"""

    d: Size
    other_d: Sweep[Size]
    variance: Positive
    samples: Size

    def _typical(self, d: int) -> LipschitzEstimate:
        return estimate_lipschitz(
            two_modes(d, self.variance), count=self.samples, seed=self.seed, iterations=ITERATIONS
        )

    def _midway(self, d: int, sigma: float) -> float:
        return jacobian_norm(
            two_modes(d, self.variance), torch.zeros(1, d), sigma, iterations=ITERATIONS
        ).item()

    def run(self) -> Finding:
        sizes = sorted({self.d, *self.other_d})
        estimates = {d: self._typical(d) for d in sizes}
        typical, values = estimates[self.d], [estimate.value for estimate in estimates.values()]
        sigmas = np.geomspace(1, 0.01, 9)
        midway, tau = np.array([self._midway(self.d, sigma) for sigma in sigmas]), sigmas**2 / (1 + sigmas**2)
        bound = tau * self.d / (4 * (tau + self.variance) ** 2)
        panels = [
            Panel(f"Modes at ±(1, …, 1), d = {self.d}", "σ", "‖τ∇s‖")
            .add("typical points", typical.sigmas, typical.per_level)
            .add("midway", sigmas, midway)
            .add("the paper's lower bound", sigmas, bound, "k--"),
            Panel("Against dimension", "d", "‖τ∇s‖")
            .add("L", sizes, values)
            .add("midway, σ = 1", sizes, [self._midway(d, 1) for d in sizes]),
        ]
        verdicts = [
            Verdict(
                "L is at most of the order of log(H(T + d))",
                f"L = {typical.value:.2g} at d = {self.d}; {span(values)} for d = {span(sizes, 'd')}",
                all(estimate.value < 2 * np.log(2 * (1 + d)) for d, estimate in estimates.items()),
            ),
            Verdict(
                "The uniform constant is at least τ‖μ‖²/(4(τ + v)²) for τ < ½",
                f"{midway[0]:.0f} at σ = 1 and {midway[-1]:.1e} at σ = {sigmas[-1]:.2g}; "
                f"{span(midway / bound)} times the bound",
                bool((midway >= bound).all()),
            ),
        ]
        return Finding(panels, verdicts)
