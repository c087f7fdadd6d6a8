"""The classic multistep solvers. Each turns a strictly descending grid into a plan."""

import math

import numpy as np

from diffsamp.plans import DENOISED, NOISE, TablePlan
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.errors import check_integer

ADAMS_BASHFORTH = np.array([[24, 0, 0, 0], [36, -12, 0, 0], [46, -32, 10, 0], [55, -59, 37, -9]]) / 24


def ddim(sigmas: np.ndarray, schedule: NoiseSchedule) -> TablePlan:
    """Song et al. 2021, with η = 0. First order."""
    carry = sigmas[1:] / sigmas[:-1]
    return TablePlan.sequential(sigmas, carry, (1 - carry)[:, None], DENOISED)


def dpm_solver_2m(sigmas: np.ndarray, schedule: NoiseSchedule) -> TablePlan:
    """DPM-Solver++(2M), Lu et al. 2022. Second order; a step to σ = 0 is first order."""
    return two_step(sigmas, 1)


def two_step(sigmas: np.ndarray, decay: float) -> TablePlan:
    """The exponential integrator with a line through two outputs, where noise shrinks as σ to that power."""
    ratio = sigmas[1:] / sigmas[:-1]
    carry, lengths = ratio**decay, -np.log(np.where(ratio > 0, ratio, 1))
    slope = np.append(0, lengths[1:] / (2 * lengths[:-1]))
    weights = (1 - carry)[:, None] * np.stack([1 + slope, -slope], axis=1)
    return TablePlan.sequential(sigmas, carry, weights, DENOISED)


def ipndm(sigmas: np.ndarray, schedule: NoiseSchedule, order: int = 4) -> TablePlan:
    """Improved PNDM, Zhang & Chen 2023: Adams–Bashforth weights, whatever the grid's spacing."""
    check_integer("order", order, 1, 4)
    rules = ADAMS_BASHFORTH[np.minimum(np.arange(len(sigmas) - 1), order - 1), :order]
    # It integrates ε over σ, or for a flow model ε − D over time, which stays finite at pure noise.
    alpha = 1 / (1 + sigmas) if schedule.kind == "flow" else np.ones_like(sigmas)
    weights = (np.diff(sigmas) * alpha[:-1])[:, None] * rules
    basis = (-1.0, 1.0) if schedule.kind == "flow" else NOISE
    return TablePlan.sequential(sigmas, alpha[:-1] / alpha[1:], weights, basis)


def heun(sigmas: np.ndarray, schedule: NoiseSchedule, calls: int) -> TablePlan:
    """Heun's method, Karras et al. 2022. The first steps take a second call, until `calls` are spent."""
    corrected = calls - (len(sigmas) - 1)
    levels = np.sort(np.append(sigmas, sigmas[1 : corrected + 1]))[::-1].copy()
    euler = ipndm(levels, schedule, order=1)
    weights = np.pad(euler.weights[:, 0, :, 0].numpy(), ((0, 0), (0, 1)))
    for second in range(1, 2 * corrected, 2):
        weights[second] = weights[second - 1, 0] * np.array([0.5, -0.5])
    return TablePlan.sequential(levels, euler.carry[:, 0], weights, euler.basis)


def unipc(sigmas: np.ndarray, schedule: NoiseSchedule, order: int = 2) -> TablePlan:
    """UniPC with B(h) = eʰ − 1, Zhao et al. 2023. Its corrector reuses the next call: order + 1."""
    check_integer("order", order, 1, 3)
    steps = len(sigmas) - 1
    carry = sigmas[1:] / sigmas[:-1]
    weights = np.zeros((steps, order + 1))
    weights[:, 0] = 1 - carry
    for step in range(steps - (sigmas[-1] == 0)):
        used = min(order, step + 1, steps - step)
        predictor, corrector = _unipc_rules(np.log(sigmas[step + 1 - used : step + 2][::-1]))
        weights[step, :used] += (1 - carry[step]) * predictor[1:]
        if step + 1 < steps:  # the next round starts from the predicted state, so it adds the difference
            weights[step + 1, : used + 1] += carry[step + 1] * (1 - carry[step]) * (corrector - predictor)
    return TablePlan.sequential(sigmas, carry, weights, DENOISED)


def _unipc_rules(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights beyond DDIM's on D at log levels (next, current, older…), before and after the next call."""
    order, h = len(levels) - 1, levels[0] - levels[1]
    ratios = np.delete(levels - levels[1], 1) / h
    # k!·h·φₖ₊₁(h) / (eʰ − 1). The recurrence for φ cancels when h is small, and the series when large.
    if h > -1:
        phis = [sum(h**j / math.factorial(j + k + 1) for j in range(1, 18)) for k in range(order)]
    else:
        phis = [math.expm1(h) / h - 1]
        for k in range(1, order):
            phis.append(phis[-1] / h - 1 / math.factorial(k + 1))
    moments = np.array([math.factorial(k + 1) * phi for k, phi in enumerate(phis)]) / math.expm1(h)

    def rule(nodes: np.ndarray) -> np.ndarray:
        if len(nodes) < 2:
            return 0.5 / nodes
        return np.linalg.solve(np.vander(nodes, increasing=True).T, moments[: len(nodes)]) / nodes

    predictor, corrector = np.append(0, rule(ratios[1:])), rule(ratios)
    return np.insert(predictor, 1, -predictor.sum()), np.insert(corrector, 1, -corrector.sum())
