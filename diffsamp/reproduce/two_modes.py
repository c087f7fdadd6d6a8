"""Jiao & Li's Example 2: a mixture that is smooth where its points are, and steep between its modes."""

import numpy as np
import torch

from diffsamp.models.analytic import GaussianMixture
from diffsamp.reproduce.experiment import Experiment, Finding, Positive, Size, Sweep, Verdict, span
from diffsamp.theory import estimate_lipschitz, jacobian_norm
from diffsamp.theory.charts import Panel

TYPICAL, MIDWAY = "at typical points (0.99 quantile)", "midway between the modes"


def two_modes(d: int, variance: float) -> GaussianMixture:
    return GaussianMixture([0.5, 0.5], torch.stack([torch.ones(d), -torch.ones(d)]), variance)


class Example2(Experiment):
    """Jiao & Li, Example 2: the non-uniform and the uniform Lipschitz constant"""

    d: Size
    other_d: Sweep[Size]
    variance: Positive
    samples: Size

    def _measure(self, d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Levels, with σ = 1 among them; L at each; and the norm midway."""
        model, sigmas = two_modes(d, self.variance), 2.0 ** np.arange(8, -7, -0.5)
        typical = estimate_lipschitz(
            model, count=self.samples, levels=sigmas.tolist(), seed=self.seed, iterations=3
        )
        midway = [jacobian_norm(model, torch.zeros(1, d), sigma, iterations=3).item() for sigma in sigmas]
        return sigmas, typical.per_level.numpy(), np.array(midway)

    def run(self) -> Finding:
        runs = {d: self._measure(d) for d in sorted({self.d, *self.other_d})}
        sigmas, typical, midway = runs[self.d]
        low, tau = sigmas < 1, sigmas**2 / (1 + sigmas**2)
        bound = (tau * self.d / (4 * (tau + self.variance) ** 2))[low]
        values, at_one = np.array([(L.max(), norms[sigmas == 1][0]) for _, L, norms in runs.values()]).T
        panels = [
            Panel(f"Modes at ±(1, …, 1), d = {self.d}", "σ", "‖τ∇s‖")
            .add(TYPICAL, sigmas, typical)
            .add(MIDWAY, sigmas[midway > 1], midway[midway > 1])
            .add("the paper's lower bound", sigmas[low], bound, "k--"),
            Panel("Against dimension", "d", "‖τ∇s‖")
            .add("L", runs, values)
            .add(f"{MIDWAY}, σ = 1", runs, at_one),
        ]
        verdicts = [
            Verdict(
                "L is at most of the order of log(H(T + d))",
                f"L = {typical.max():.2g} at d = {self.d}; {span(values)} for d = {span([*runs], 'd')}",
                bool((values < 2 * np.log(2 * (1 + np.array([*runs])))).all()),
            ),
            Verdict(
                "The uniform constant is at least τ‖μ‖²/(4(τ + v)²) for τ < ½",
                f"{midway[sigmas == 1][0]:.0f} at σ = 1 and {midway[-1]:.1e} at σ = {sigmas[-1]:.2g}; "
                f"{span(midway[low] / bound)} times the bound",
                bool((midway[low] >= bound).all()),
            ),
        ]
        return Finding(panels, verdicts)
