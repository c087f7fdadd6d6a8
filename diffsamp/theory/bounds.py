"""What the convergence theorems promise, for dimension d, smoothness L and total variation ε.

These are orders, not step counts: every constant is unknown, and is set to 1 here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from diffsamp.support.errors import check_choice, check_positive

THEOREM_1 = "Jiao & Li 2025"

# Each work needs T ≳ cost(d, L)·ε^−power iterations. The last two mean the uniform Lipschitz constant by L.
_RATES: dict[str, tuple[Callable[[float, float], float], float]] = {
    THEOREM_1: (lambda d, L: min(d, d ** (2 / 3) * L ** (1 / 3), d ** (1 / 3) * L), 2 / 3),
    "Benton et al. 2023": (lambda d, L: d, 2),
    "Li & Yan 2024": (lambda d, L: d, 1),
    "Li & Cai 2024": (lambda d, L: d ** (5 / 4), 1 / 2),
    "Li & Jiao 2024": (lambda d, L: d ** (1 / 3) * L, 2 / 3),
    "Gupta et al. 2024": (lambda d, L: d ** (5 / 12) * L ** (5 / 3), 1),
}
WORKS = tuple(_RATES)


class ParallelOrders(NamedTuple):
    """What suffices by Theorem 2, each up to an unknown constant."""

    iterations: float  # T
    processors: float  # N
    rounds: float  # MK
    score_error: float  # the largest that is allowed


def _rate(work: str, d: float, L: float) -> tuple[float, float]:
    check_choice("work", work, WORKS)
    cost, power = _RATES[work]
    return cost(check_positive("d", d), L if math.inf == L else check_positive("L", L)), power


def iteration_order(d: float, L: float, epsilon: float, work: str = THEOREM_1) -> float:
    """The order of the iterations that reach ε, without constants or logarithms. L may be infinite."""
    cost, power = _rate(work, d, L)
    return cost / check_positive("epsilon", epsilon) ** power


def error_order(d: float, L: float, T: float, work: str = THEOREM_1) -> float:
    """The inverse of `iteration_order`: the order of ε after T iterations, at most the trivial 1."""
    cost, power = _rate(work, d, L)
    return min(1, cost / check_positive("T", T)) ** (1 / power)


def theorem_1_order(d: float, L: float, T: float, score_error: float = 0.0) -> float:
    """The order of Theorem 1's bound on total variation, with its logarithms and an unknown constant."""
    if check_positive("T", T) < 3:
        raise ValueError(f"T must be at least 3, got {T}")
    discretisation = (_rate(THEOREM_1, d, L)[0] / T) ** 1.5 * math.log(T) ** 4
    return discretisation + check_positive("score_error", score_error, or_zero=True) * math.log(T) ** 0.5


def theorem_2_order(d: float, L: float, epsilon: float) -> ParallelOrders:
    """The orders of Theorem 2 with their logarithms, at the T where Theorem 1's order falls to ε."""
    plain, log_T = iteration_order(d, L, epsilon), 100.0
    for _ in range(100):  # T = plain·log^(8/3) T
        log_T = max(1, math.log(plain) + 8 / 3 * math.log(log_T))
    processors = (min((d / L) ** (2 / 3), d ** (1 / 3)) + 1) * log_T ** (5 / 3) / epsilon ** (2 / 3)
    return ParallelOrders(math.exp(log_T), processors, min(d * log_T, L) * log_T**2, epsilon / log_T**0.5)
