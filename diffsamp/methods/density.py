"""The rising plan, and the quadrature along it, that give a log density.

log p(x̃ at σ₀) = log p(x̃ at σ₁) + ∫ (size − trace ∇D)·d log σ. The model is called at both ends.
"""

import math

import numpy as np
import torch

from diffsamp.methods.grids import snapped, warped_levels
from diffsamp.plans import TablePlan
from diffsamp.schedules import NoiseSchedule

HIGH, LOW = (2.0, 1.0), (0.2, 0.85)  # the grid's knees, in units of the data's scale, and their powers
# Calls that a step of the state, and of the quadrature, looks at. Between modes, a higher order is unstable.
ORDER, STENCIL = 2, 6
NODES, MASSES = np.polynomial.legendre.leggauss(6)
HIGHEST = 1e3  # of the data's scale; above it, a denoiser is constant


def density_plan(schedule: NoiseSchedule, steps: int) -> tuple[TablePlan, list[float], float]:
    """The plan, the weight of each call's trace, and what each element adds whatever the model."""
    return schedule.kept.get(("density", steps), lambda: _density_plan(schedule, steps))


def _density_plan(schedule: NoiseSchedule, steps: int) -> tuple[TablePlan, list[float], float]:
    scale, end = schedule.data_scale, schedule.sigma_max
    knees = (HIGH[0] * scale, HIGH[1]), (LOW[0] * scale * schedule.fineness, LOW[1])
    levels = warped_levels(np.linspace(0, 1, steps), min(end, HIGHEST * scale), schedule.sigma_min, *knees)
    calls = np.unique(snapped(np.append(levels, 0), schedule, spread=True)[:-1])
    sigmas, count = np.append(calls, end), len(calls)
    times, growth = sigmas / (scale + sigmas), scale + sigmas
    carry, weights, traces = growth[1:] / growth[:-1], np.zeros((count, ORDER + 1)), np.zeros(count)

    def integral(step: int, known: np.ndarray, over_time: bool) -> np.ndarray:
        """Weights on values at the calls `known`, for their integral over a step, in t or in log σ."""
        low, high = times[step : step + 2] if over_time else np.log(sigmas[step : step + 2])
        points = (low + high + (high - low) * NODES) / 2
        points = scale * points / (1 - points) if over_time else np.exp(points)
        # Outputs are smooth in σ at the bottom, and in 1/σ at the top.
        at, nodes = (np.log((s + knees[1][0]) / (s + 3 * knees[0][0])) for s in (points, calls[known]))
        origin, unit = nodes[0], np.ptp(nodes) or 1
        basis = np.vander((at - origin) / unit, len(known)) @ np.linalg.inv(
            np.vander((nodes - origin) / unit)
        )
        return MASSES @ basis * (high - low) / 2

    # With t = σ/(scale + σ), d(x̃/(scale + σ)) = (ε − D/scale)·dt. Each round predicts the next step, and
    # corrects the last with its new output.
    for step in range(count - 1):
        ages = np.arange(min(ORDER, step + 1))
        predictor = growth[step + 1] * integral(step, step - ages, True)
        corrector = growth[step + 1] * integral(step, step + 1 - np.arange(len(ages) + 1), True)
        weights[step, ages] += predictor
        weights[step + 1, : len(ages) + 1] += carry[step + 1] * (corrector - np.append(0, predictor))
        around = np.arange(min(STENCIL, count)) + np.clip(step + 1 - STENCIL // 2, 0, max(0, count - STENCIL))
        traces[around] += integral(step, around, False)
    weights[-1, 0] += growth[-1] * (times[-1] - times[-2])
    top = torch.tensor(end, dtype=torch.float64)
    rest = math.log(end / calls[0]) - math.log(schedule.start_scale(top) / schedule.alpha(top))
    return TablePlan.sequential(sigmas, carry, weights, (-1 / scale, 1.0)), traces.tolist(), rest
