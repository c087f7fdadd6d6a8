"""The default method: weights fitted to a broad prior over targets, at no cost in model calls.

The prior is a set of independent coordinates. One of size s has the trajectory (sᵖ + σᵖ)^(1/p) and
a linear denoiser: p = 2 is a Gaussian, and a larger p stands for the quick choice between modes.
Outputs also carry what a linear denoiser misses: a steady bias in the predicted noise, and noise of
their own. Everything is then linear in the start, the mean and those terms, so each round's weights
solve a small least-squares problem.

The constants were chosen by one search over image, latent, flow and mixture targets together;
docs/samplers.md has the method. Sizes are in units of the schedule's `data_scale`.
"""

from functools import lru_cache

import numpy as np
import torch

from diffsamp.methods.grids import named_grid, starts_with_a_leap, warped_grid
from diffsamp.methods.references import unipc
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.schedules import PURE_NOISE, DiscreteSchedule, NoiseSchedule

DEPTH = 8
LONGEST_FIT = 128  # on finer grids, polynomial extrapolation is as good and costs nothing to plan
START, MEAN, BIAS, OWN_NOISE = range(4)  # what a quantity is linear in; each output has its own noise
QUADRATURE = np.polynomial.legendre.leggauss(6)


def auto_grid(schedule: NoiseSchedule, steps: int) -> np.ndarray:
    """Short runs stop early, and leave the finest detail to their last weights."""
    if steps > LONGEST_FIT:
        return named_grid("log", schedule, steps)
    bottom = 0.085 * schedule.data_scale * schedule.fineness * (steps / 10) ** -2.07
    if isinstance(schedule, DiscreteSchedule):  # no earlier than diffusers' default spacing does
        bottom = 0.0 if schedule.steep else min(bottom, schedule.sigmas[(len(schedule.sigmas) - 1) // steps])
    return warped_grid(schedule, steps, bottom)


class Prior:
    """Coordinates as rows. The last is a point mass, which the result must hit exactly."""

    def __init__(self, levels: np.ndarray, ceiling: float, fineness: float, offset: float):
        self.ceiling, self.mean = ceiling, 1.65 * offset
        length = (len(levels) - 1) / 10  # a longer run resolves a wider range of sizes
        largest = 21.0 * length**0.07
        if starts_with_a_leap(levels):  # the first step leaps past sizes that nothing later can recover
            largest = float(np.clip(0.3 * levels[1], 1, largest))
        smallest = 0.25 * fineness * length**-0.78
        sizes = [np.geomspace(smallest, largest, count) for count in (14, 27)]
        shares = [size ** (0.15 * np.log(length) - 0.29) for size in sizes]
        gaussian, sharp = (np.sqrt(share / share.sum()) for share in shares)
        # Finer detail is rare, but must come out right wherever the grid can resolve it.
        fine = np.geomspace(min(levels[-2], smallest), smallest, 8)
        self.size = np.concatenate([*sizes, fine, [0]])[:, None]
        self.power = np.repeat([2, 7, 2], [14, 27, 9])[:, None]
        self.importance = np.concatenate([gaussian, 0.26 * sharp, np.full(8, 0.05), [0.42]])[:, None]

    def trajectory(self, sigma: np.ndarray | float) -> np.ndarray:
        return (self.size**self.power + sigma**self.power) ** (1 / self.power)

    def slope(self, sigma: np.ndarray | float) -> np.ndarray:
        """Of the denoiser."""
        return self.size**self.power / (self.size**self.power + sigma**self.power)

    def bias(self, sigma: np.ndarray | float) -> np.ndarray:
        """In the denoised value, from a constant error in the predicted noise."""
        return 0.036 * np.minimum(sigma, self.ceiling) * (1 - self.slope(sigma)) * (self.size > 0)

    def drift(self, high: float, low: float) -> np.ndarray:
        """How far the bias moves the exact solution between two levels, over `trajectory`."""
        first, last = np.log(np.minimum([high, low], 1e3))
        nodes = np.exp((first + last + (first - last) * QUADRATURE[0]) / 2)
        return self.bias(nodes) / self.trajectory(nodes) @ QUADRATURE[1] * (first - last) / 2

    def output_noise(self, sigma: float, spacing: float, off_course: np.ndarray) -> np.ndarray:
        """Roughness of the trajectory and of a network, and curvature met away from the trajectory."""
        slope = self.slope(sigma)
        rough = 0.1 * sigma**-0.09 * slope * (1 - slope) * self.trajectory(sigma)
        network, coarseness = sigma / (1 + sigma / self.ceiling), np.tanh(spacing) ** 1.82
        noise = np.hypot(rough, 0.0023 * network) * coarseness + 0.13 * slope * off_course
        noise = np.hypot(noise, 3e-4 * network)  # a network's jitter in time is there on any grid
        return (noise * (self.size > 0))[:, 0]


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
    # A predicted noise's error grows with σ in the denoised value. Where the schedule rules that
    # prediction out, or the network is preconditioned, it levels off.
    ceiling = 400 if schedule.kind == "vp" and schedule.sigma_max < PURE_NOISE else 10
    table = _fitted_table(tuple(levels.tolist()), lowest, ceiling, schedule.fineness, schedule.offset)
    return TablePlan.sequential(sigmas, table[:, 0], table[:, 1:], DENOISED)


@lru_cache(maxsize=32)
def _fitted_table(
    grid: tuple[float, ...], lowest: float, ceiling: float, fineness: float, offset: float
) -> np.ndarray:
    """Each round's carry and then its weights."""
    levels, steps = np.array(grid), len(grid) - 1
    prior = Prior(levels, ceiling, fineness, offset)
    spacings = -np.diff(np.log(levels[:-1]))
    unit = np.eye(OWN_NOISE + steps)
    mean = prior.mean * unit[MEAN]

    def denoised(state: np.ndarray, sigma: float) -> np.ndarray:
        return mean + prior.slope(sigma) * (state - mean) + prior.bias(sigma) * unit[BIAS]

    state = exact = prior.trajectory(levels[0]) * unit[START]
    outputs: list[np.ndarray] = []
    table = np.zeros((steps, 1 + min(DEPTH, steps)))
    for step in range(steps):
        sigma, next_sigma = levels[step : step + 2]
        outputs = [denoised(state, sigma), *outputs[: DEPTH - 1]]
        off_course = (state - exact)[:, START, None]
        outputs[0][:, OWN_NOISE + step] = prior.output_noise(sigma, spacings[max(step - 1, 0)], off_course)

        course = (exact - mean) / prior.trajectory(sigma)
        course[:, BIAS] += prior.drift(sigma, next_sigma or lowest)
        exact, importance = mean + course * prior.trajectory(next_sigma or lowest), prior.importance.copy()
        if next_sigma == 0:
            exact, importance[-1] = denoised(exact, lowest), 1e3
        terms = np.stack([state, *outputs])
        weights = table[step, : len(terms)] = _fit(terms, exact, importance, next_sigma / sigma)
        state = np.tensordot(weights, terms, 1)
    table.flags.writeable = False
    return table


def _fit(terms: np.ndarray, target: np.ndarray, importance: np.ndarray, shrink: float) -> np.ndarray:
    """Weights on (state, outputs…). They are solved for as a change from DDIM's, on differences."""
    ddim = np.zeros(len(terms))
    ddim[:2] = shrink, 1 - shrink
    differences = np.eye(len(terms))
    differences[:, 1] = -1
    differences[1, 1] = 1
    design = (np.tensordot(differences, terms, 1) * importance).reshape(len(terms), -1)
    norms = np.linalg.norm(design, axis=1) + 1e-300
    residual = ((target - np.tensordot(ddim, terms, 1)) * importance).ravel()
    return ddim + np.linalg.lstsq(design.T / norms, residual, rcond=1e-10)[0] / norms @ differences
