"""The default method: weights fitted to a broad prior over targets, at no cost in model calls.

The prior is a set of independent coordinates. One of size s has the trajectory (sᵖ + σᵖ)^(1/p) and
a linear denoiser: p = 2 is a Gaussian, and a larger p stands for the quick choice between modes.
Outputs also carry noise, for all that a linear denoiser misses. Everything is then linear in the
start, the mean and those noises, so each round's weights solve a small least-squares problem.

The constants were chosen by a search over image, latent, flow and mixture targets together;
docs/calibration.md has the method. Sizes are in units of the schedule's `data_scale`.
"""

import numpy as np

from diffsamp.methods.grids import warped_grid
from diffsamp.methods.references import unipc
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.schedules import PURE_NOISE, NoiseSchedule

DEPTH = 8
LARGEST = 26.0  # size in the prior
LONGEST_FIT = 64  # on finer grids, polynomial extrapolation is as good


def auto_grid(schedule: NoiseSchedule, steps: int) -> np.ndarray:
    """Short runs stop early, and leave the finest detail to their last weights."""
    return warped_grid(schedule, steps, bottom=0.092 * schedule.data_scale * (steps / 10) ** -1.94)


class Prior:
    """Coordinates as rows. The last is a point mass, which the result must hit exactly."""

    def __init__(self, steps: int, largest: float = LARGEST):
        # A longer run resolves finer detail, and depends less on the mean.
        length = steps / 10
        sizes = [np.geomspace(0.105 * length**-0.63, largest, count) for count in (14, 27)]
        shares = [size ** -(0.32 - 0.13 * np.log(length)) for size in sizes]
        gaussian, sharp = (np.sqrt(share / share.sum()) for share in shares)
        self.size = np.concatenate([*sizes, [0]])[:, None]
        self.power = np.repeat([2, 6.2, 2], [14, 27, 1])[:, None]
        self.importance = np.concatenate([gaussian, 0.2 * sharp, [0.63]])[:, None]
        self.mean = 2.3 * length**-0.62

    def trajectory(self, sigma: float) -> np.ndarray:
        return (self.size**self.power + sigma**self.power) ** (1 / self.power)

    def slope(self, sigma: float) -> np.ndarray:
        """Of the denoiser."""
        return self.size**self.power / (self.size**self.power + sigma**self.power)

    def output_noise(self, sigma: float, spacing: float, off_course: np.ndarray) -> np.ndarray:
        """Roughness of the trajectory, a network's own error, and curvature met away from the trajectory."""
        slope = self.slope(sigma)
        rough = 0.1 * sigma**-0.18 * slope * (1 - slope) * self.trajectory(sigma)
        network = 0.005 * sigma / (1 + sigma / 400)
        noise = np.hypot(rough, network) * np.tanh(spacing) ** 1.75 + 0.27 * slope * off_course
        return noise * (self.size > 0)


def auto(sigmas: np.ndarray, schedule: NoiseSchedule) -> TablePlan:
    steps = len(sigmas) - 1
    if steps == 1 or steps > LONGEST_FIT:
        return unipc(sigmas, schedule, order=3)
    levels = sigmas / schedule.data_scale
    # A leap from pure noise cannot resolve the sizes that it passes, and fitting them spoils the rest.
    leaps = sigmas[0] >= PURE_NOISE / 1e4
    prior = Prior(steps, np.clip(levels[1] / 2, 1, LARGEST) if leaps else LARGEST)
    lowest = min(schedule.sigma_min / schedule.data_scale, levels[-2])
    spacings = -np.diff(np.log(levels[:-1]))
    # Columns: the start's unit noise, the mean, and each output's own noise.
    unit = np.eye(steps + 2)
    mean = prior.mean * unit[1]
    state = prior.trajectory(levels[0]) * unit[0]
    course = (state - mean) / prior.trajectory(levels[0])
    outputs: list[np.ndarray] = []
    table = np.zeros((steps, 1 + min(DEPTH, steps)))
    for step in range(steps):
        sigma, next_sigma = levels[step : step + 2]
        off_course = (state - mean - course * prior.trajectory(sigma))[:, :1]
        noise = prior.output_noise(sigma, spacings[max(step - 1, 0)], off_course) * unit[2 + step]
        outputs = [mean + prior.slope(sigma) * (state - mean) + noise, *outputs[: DEPTH - 1]]
        importance = prior.importance.copy()
        if next_sigma:
            target = mean + course * prior.trajectory(next_sigma)
        else:
            target = mean + course * prior.trajectory(lowest) * prior.slope(lowest)
            importance[-1] = 1e3
        weights = _fit(np.stack([state, *outputs]), target, importance, next_sigma / sigma)
        table[step, : len(weights)] = weights
        state = np.tensordot(weights, [state, *outputs], 1)
    return TablePlan.sequential(sigmas, table[:, 0], table[:, 1:], DENOISED)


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
