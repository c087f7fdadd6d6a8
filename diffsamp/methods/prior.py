"""The broad prior over targets that `auto` fits its weights to.

It is a set of independent coordinates. One of size s has the trajectory (sᵖ + σᵖ)^(1/p) and a linear
denoiser: p = 2 is a Gaussian, p = 1 a straightened flow, and a larger p stands for the quick choice
between modes. Outputs also carry what a linear denoiser misses: a steady bias in the predicted noise,
and noise of their own.
"""

import numpy as np

from diffsamp.methods.constants import Constants
from diffsamp.methods.grids import starts_with_a_leap

START, MEAN, BIAS, OWN_NOISE = range(4)  # what a quantity is linear in; each output has its own noise
GAUSSIAN, SHARP, STRAIGHT, FINE = 14, 27, 7, 8  # how many coordinates of each kind
QUADRATURE = np.polynomial.legendre.leggauss(6)
BEFORE_A_LEAP = 0.3  # of the second level: a first step leaps past larger sizes, which nothing can recover
HIGHEST_DRIFT = 1e3  # above this level, a bias moves nothing that lasts


class Prior:
    """Coordinates as rows. The last two, a typical Gaussian and a point mass, have flawless outputs.

    The network's errors level off at σ = `ceiling`.
    """

    def __init__(
        self, constants: Constants, levels: np.ndarray, ceiling: float, fineness: float, typical: float
    ):
        self.constants, self.ceiling = constants, ceiling
        largest, smallest = constants.largest, constants.smallest * fineness
        if starts_with_a_leap(levels):
            largest = float(np.clip(BEFORE_A_LEAP * levels[1], 1, largest))
        sizes = [np.geomspace(smallest, largest, count) for count in (GAUSSIAN, SHARP, STRAIGHT)]
        shares = [size ** np.log(constants.size_tilt) for size in sizes]
        kinds = zip((1, constants.sharp_weight, constants.straight_weight), shares, strict=True)
        weights = [weight * np.sqrt(share / share.sum()) for weight, share in kinds]
        # Finer detail is rare, but must come out right wherever the grid can resolve it.
        fine = np.geomspace(min(levels[-2], smallest), smallest, FINE)
        self.size = np.concatenate([*sizes, fine, [typical, 0]])[:, None]
        self._flawed = np.arange(len(self.size))[:, None] < len(self.size) - 2
        self.power = np.repeat([2, constants.sharp_power, 1, 2], [GAUSSIAN, SHARP, STRAIGHT, FINE + 2])[
            :, None
        ]
        self._weights = np.concatenate([*weights, np.full(FINE, constants.fine_weight)])

    def trajectory(self, sigma: np.ndarray | float) -> np.ndarray:
        return (self.size**self.power + sigma**self.power) ** (1 / self.power)

    def slope(self, sigma: np.ndarray | float) -> np.ndarray:
        """Of the denoiser."""
        return self.size**self.power / (self.size**self.power + sigma**self.power)

    def importance(self, sigma: float) -> np.ndarray:
        """Of an error in a state at that level."""
        lasting = self.size[:-2, 0] / self.trajectory(sigma)[:-2, 0]
        weights = self._weights * lasting ** np.log(self.constants.forgetting)
        weights *= np.linalg.norm(self._weights) / np.linalg.norm(weights)
        return np.append(weights, [0, self.constants.point_weight])[:, None]

    def bias(self, sigma: np.ndarray | float) -> np.ndarray:
        """In the denoised value, from a constant error in the predicted noise."""
        return self.constants.bias * np.minimum(sigma, self.ceiling) * (1 - self.slope(sigma)) * self._flawed

    def denoised(self, state: np.ndarray, sigma: float, mean: np.ndarray) -> np.ndarray:
        """Each is in terms of the start, the mean and so on: (coordinate, term)."""
        bias = self.bias(sigma) * (np.arange(len(mean)) == BIAS)
        return mean + self.slope(sigma) * (state - mean) + bias

    def drift(self, high: float, low: float) -> np.ndarray:
        """How far the bias moves the exact solution between two levels, over `trajectory`."""
        first, last = np.log(np.minimum([high, low], HIGHEST_DRIFT))
        nodes = np.exp((first + last + (first - last) * QUADRATURE[0]) / 2)
        return self.bias(nodes) / self.trajectory(nodes) @ QUADRATURE[1] * (first - last) / 2

    def output_noise(self, sigma: float, spacing: float, off_course: np.ndarray) -> np.ndarray:
        """Roughness of the trajectory and of a network, and curvature met away from the trajectory."""
        constants, slope, network = self.constants, self.slope(sigma), sigma / (1 + sigma / self.ceiling)
        rough = constants.roughness * sigma ** np.log(constants.roughness_tilt)
        noise = np.hypot(
            rough * slope * (1 - slope) * self.trajectory(sigma), constants.network_noise * network
        )
        noise = noise * np.tanh(spacing) ** constants.smoothness + constants.curvature * slope * off_course
        return (np.hypot(noise, constants.jitter * network) * self._flawed)[:, 0]
