"""Jiao & Li's Figures 1 and 3, which compare formulas."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field

from diffsamp.reproduce.experiment import Experiment, Finding, Verdict
from diffsamp.theory.bounds import THEOREM_1, WORKS, error_order, iteration_order
from diffsamp.theory.charts import Panel

Dimension = Annotated[int, Field(ge=2, le=10**12)]
POWERS = np.linspace(0, 1.5, 61)  # of d
SMOOTHNESS = "L = dˣ"


def _compare(panel: Panel, d: int, order: Callable[[float, str], float]) -> np.ndarray:
    """Draw order(dˣ, work) as a power of d. Returns Theorem 1's lead over the best earlier work."""
    exponents = {work: np.log([order(d**x, work) for x in POWERS]) / math.log(d) for work in WORKS}
    for work, values in exponents.items():
        if np.isfinite(values).all():
            panel.add(work, POWERS, values, "k-" if work == THEOREM_1 else "--")
    ours = exponents.pop(THEOREM_1)
    return (np.min([*exponents.values()], 0) - ours).round(9)


def _best_for_every_smoothness(where: str, lead: np.ndarray) -> Verdict:
    between = (POWERS > 0.501) & (POWERS < 0.999)
    return Verdict(
        f"{where}, Theorem 1 is best for every L, and alone for √d < L < d",
        f"its lead is a factor of d^{lead.min() + 0:.2g} to d^{lead.max():.2g}",
        bool((lead >= 0).all() and (lead[between] > 0).all()),
    )


class Figure1(Experiment):
    """Jiao & Li, Figure 1: iterations by each theory (orders; constants unknown)"""

    d: Dimension

    def run(self) -> Finding:
        d, label = self.d, "order of iterations, dʸ"
        left = Panel("ε = 1", SMOOTHNESS, label, "linear", "linear")
        right = Panel("L = ∞", "ε = d⁻ˣ", label, "linear", "linear")
        by_smoothness = _compare(left, d, lambda L, work: iteration_order(d, L, 1, work))
        by_accuracy = _compare(
            right, d, lambda inverse, work: iteration_order(d, math.inf, 1 / inverse, work)
        )
        rough = Verdict(
            "At L = ∞, Theorem 1 is best while T < d², which is ε > d^−1.5",
            f"it leads as far as ε = d^−{POWERS[by_accuracy >= 0].max():.2g}",
            bool((by_accuracy[1:-1] > 0).all()),
        )
        return Finding([left, right], [_best_for_every_smoothness("At ε = 1", by_smoothness), rough])


class Figure3(Experiment):
    """Jiao & Li, Figure 3: total variation by each theory (orders; constants unknown)"""

    d: Dimension

    def run(self) -> Finding:
        panels, verdicts = zip(*map(self._at, (1, 1.5, 2)), strict=True)
        return Finding(panels, verdicts)

    def _at(self, power: float) -> tuple[Panel, Verdict]:
        panel = Panel(f"T = d^{power}", SMOOTHNESS, "order of ε, dʸ", "linear", "linear")
        lead = _compare(panel, self.d, lambda L, work: error_order(self.d, L, self.d**power, work))
        return panel, _best_for_every_smoothness(f"At T = d^{power}", lead)
