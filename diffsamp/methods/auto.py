"""The default method: weights fitted to a broad prior over targets, at no cost in model calls.

Under the prior, everything is linear in the start, the mean, the network's bias and each output's noise,
so each round's weights solve a small least-squares problem.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch

from diffsamp.methods.constants import MOST_TUNED, Constants, constants_for
from diffsamp.methods.grids import named_grid, snapped, usual_grid, warped_levels
from diffsamp.methods.prior import BIAS, MEAN, OWN_NOISE, START, Prior
from diffsamp.methods.references import unipc
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.schedules import PURE_NOISE, DiscreteSchedule, NoiseSchedule, finite_top

DEPTH = 8
LONGEST_FIT = 128  # on finer grids, polynomial extrapolation is as good and costs nothing to plan
FINALITY_POWER = 8  # a step is as good as the last once it leaves a tenth of the noise or less
TYPICAL_SIZE = 0.5  # the standard deviation of pictures on [−1, 1], whatever a flow's shift
EXACTLY = 1e3  # the importance of a point mass in the result
# A predicted noise's error grows with σ in the denoised value. Where the schedule rules that prediction
# out, or the network is preconditioned, it levels off.
NOISE_CEILING, OTHER_CEILING = 400, 10
# Long runs are limited by what happens at the ends, so they thin out less there: by these powers of their
# length. At the top, a predicted noise needs the most nodes.
HIGH_EVENING, LOW_EVENING = {"vp": 1, "edm": 0, "flow": 0.7}, 0.3
EVEN_BELOW, MOST_EVEN_STEPS = 21, 15  # for a clipped model on a steep schedule: a level, and a length of run


def auto_grid(schedule: NoiseSchedule, steps: int) -> np.ndarray:
    """Densest where data of the schedule's scale take shape.

    Short runs stop early, and leave the finest detail to their last weights.
    """
    if steps > LONGEST_FIT:
        return named_grid("log", schedule, steps)
    if (
        isinstance(schedule, DiscreteSchedule)
        and schedule.steep
        and schedule.clips
        and steps <= MOST_EVEN_STEPS
    ):
        return _clipped_grid(schedule, steps)
    constants, top = constants_for(schedule, steps), finite_top(schedule, schedule.sigma_max)
    scale, detail = schedule.data_scale, schedule.data_scale * schedule.fineness
    bottom = constants.bottom * detail
    if isinstance(schedule, DiscreteSchedule):  # no earlier than diffusers' default spacing does
        bottom = 0.0 if schedule.steep else min(bottom, schedule.sigmas[(len(schedule.sigmas) - 1) // steps])
    bottom = min(max(bottom, schedule.sigma_min), top / 2 if bottom else top)
    evenness = min(1, MOST_TUNED / steps)
    levels = warped_levels(
        np.linspace(0, 1, steps),
        top,
        bottom,
        (constants.high_knee * scale, constants.high_power * evenness ** HIGH_EVENING[schedule.kind]),
        (constants.low_knee * detail, constants.low_power * evenness**LOW_EVENING),
        lambda sigma: 1 + constants.end_crowding * (schedule.sigma_min / sigma) ** constants.end_power,
    )
    levels[0] = schedule.sigma_max
    return snapped(np.append(levels, 0.0), schedule, spread=True)


def _clipped_grid(schedule: DiscreteSchedule, steps: int) -> np.ndarray:
    """Even in time, which keeps a policy's actions valid, after one step down from nearly zero SNR."""
    if schedule.sigma_max < schedule.sigmas[-1]:
        return usual_grid("time", schedule, steps)
    even = schedule.uniform_in_time(steps - 1, min(EVEN_BELOW, schedule.sigmas[-2])).numpy()
    return snapped(np.array([schedule.sigma_max, *even, 0]), schedule, spread=True)


def auto(sigmas: np.ndarray, schedule: NoiseSchedule) -> TablePlan:
    steps = len(sigmas) - 1
    if steps > LONGEST_FIT and sigmas[-1] == 0 and sigmas[-2] > 1.01 * schedule.sigma_min:
        # Only fitted weights make up for a grid that stops early.
        head, tail = (
            unipc(sigmas[:-LONGEST_FIT], schedule, order=3),
            auto(sigmas[-LONGEST_FIT - 1 :], schedule),
        )
        weights = torch.cat(
            [torch.nn.functional.pad(head.weights, (0, 0, 0, tail.depth - head.depth)), tail.weights]
        )
        return TablePlan(sigmas[:, None], torch.cat([head.carry, tail.carry]), weights)
    if steps == 1 or steps > LONGEST_FIT:
        return unipc(sigmas, schedule, order=3)
    levels = sigmas / schedule.data_scale
    lowest = min(schedule.sigma_min / schedule.data_scale, levels[-2])
    prior = _prior_arguments(schedule, steps)
    table = _fitted_table(tuple(levels.tolist()), lowest, schedule.offset, *prior)
    return TablePlan.sequential(sigmas, table[:, 0], table[:, 1:], DENOISED)


def _prior_arguments(schedule: NoiseSchedule, steps: int) -> tuple[Constants, float, float, float]:
    ceiling = NOISE_CEILING if schedule.kind == "vp" and schedule.sigma_max < PURE_NOISE else OTHER_CEILING
    return constants_for(schedule, steps), ceiling, schedule.fineness, TYPICAL_SIZE / schedule.data_scale


def prior_for(schedule: NoiseSchedule, levels: np.ndarray, factors: Mapping[str, float]) -> Prior:
    """For a descending grid, in units of the data's scale; with `factors` on some of the constants."""
    constants, *rest = _prior_arguments(schedule, len(levels) - 1)
    return Prior(
        constants._replace(**{name: factor * getattr(constants, name) for name, factor in factors.items()}),
        levels,
        *rest,
    )


@lru_cache(maxsize=32)
def _fitted_table(
    grid: tuple[float, ...], lowest: float, offset: float, constants: Constants, *rest: float
) -> np.ndarray:
    """Each round's carry and then its weights."""
    levels, steps = np.array(grid), len(grid) - 1
    prior = Prior(constants, levels, *rest)
    spacings = -np.diff(np.log(levels[:-1]))
    unit = np.eye(OWN_NOISE + steps)
    mean = constants.mean * offset * unit[MEAN]

    state = exact = prior.trajectory(levels[0]) * unit[START]
    outputs: list[np.ndarray] = []
    table = np.zeros((steps, 1 + min(DEPTH, steps)))
    for step in range(steps):
        sigma, next_sigma = levels[step : step + 2]
        outputs = [prior.denoised(state, sigma, mean), *outputs[: DEPTH - 1]]
        off_course = (state - exact)[:, START, None]
        outputs[0][:, OWN_NOISE + step] = prior.output_noise(sigma, spacings[max(step - 1, 0)], off_course)

        course = (exact - mean) / prior.trajectory(sigma)
        course[:, BIAS] += prior.drift(sigma, next_sigma or lowest)
        exact, importance = (
            mean + course * prior.trajectory(next_sigma or lowest),
            prior.importance(next_sigma or lowest),
        )
        finality = (1 - next_sigma / sigma) ** FINALITY_POWER
        seen = levels[step::-1][:DEPTH]
        restraint = constants.last_restraint * finality * seen / (1 + seen)
        if next_sigma == 0:
            exact, importance[-2:, 0] = (
                prior.denoised(exact, lowest, mean),
                (constants.typical_weight, EXACTLY),
            )
        terms = np.stack([state, *outputs])
        ddim = np.pad([next_sigma / sigma, 1 - next_sigma / sigma], (0, len(terms) - 2))
        weights = table[step, : len(terms)] = fit_round(terms, exact, importance, ddim, restraint)
        state = np.tensordot(weights, terms, 1)
    table.flags.writeable = False
    return table


def fit_round(
    terms: np.ndarray,
    target: np.ndarray,
    importance: np.ndarray,
    first: np.ndarray,
    restraint: np.ndarray,
    affine: bool = True,
) -> np.ndarray:
    """Weights on (state, outputs…). They are solved for as a change from the `first` order's, on differences.

    `restraint` is the cost of changing each output's weight.
    """
    differences = np.eye(len(terms))
    differences[int(not affine) :, 1] = -1
    differences[1, 1] = 1
    design = (np.tensordot(differences, terms, 1) * importance).reshape(len(terms), -1)
    design = np.hstack([design, restraint * differences[:, 1:]])
    norms = np.linalg.norm(design, axis=1) + 1e-300
    residual = ((target - np.tensordot(first, terms, 1)) * importance).ravel()
    residual = np.pad(residual, (0, len(terms) - 1))
    return first + np.linalg.lstsq(design.T / norms, residual, rcond=1e-10)[0] / norms @ differences
