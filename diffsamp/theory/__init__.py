"""The smoothness that Jiao & Li's theory depends on, and the orders that it proves."""

from diffsamp.theory.bounds import WORKS, error_order, iteration_order, theorem_1_order, theorem_2_order
from diffsamp.theory.jacobian import jacobian_norm
from diffsamp.theory.lipschitz import LipschitzEstimate, estimate_lipschitz

__all__ = [
    "WORKS",
    "LipschitzEstimate",
    "error_order",
    "estimate_lipschitz",
    "iteration_order",
    "jacobian_norm",
    "theorem_1_order",
    "theorem_2_order",
]
