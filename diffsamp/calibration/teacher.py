"""Converged trajectories of the user's model, which plans are fitted to follow."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.evaluation.metrics import errors
from diffsamp.models.base import Model
from diffsamp.plans.bands import Bands
from diffsamp.sampling import Preview, sample
from diffsamp.support.devices import default_device, true_float32
from diffsamp.support.errors import check_integer
from diffsamp.support.seeds import randn

STEPS = 64
RANKING_STEPS = 10


class Teacher:
    """`count` trajectories from the noise of `seed`. Pass one teacher to several calibrations.

    It holds 64 states for each trajectory, on the host. Rows of conditioning are used in turn.
    """

    def __init__(
        self,
        model: Model,
        count: int = 64,
        *,
        shape: tuple[int, ...] | None = None,
        seed: int = 0,
        max_rows: int | None = None,
        progress: bool = False,
    ):
        shape = model.shape if shape is None else tuple(shape)
        if shape is None:
            raise ValueError("this model does not know the shape of a sample; pass shape=")
        self.source, self.shape, self.count = model, shape, check_integer("count", count, 8)
        self.model = model.undecoded().for_rows(torch.arange(count))
        self.max_rows = max_rows or model.default_rows(shape)
        self.device = model.device or default_device()
        # Far from the indices that `sample` reaches, so that no seed repeats this noise.
        self.noise = randn((count, *shape), seed, first=2**48)
        schedule = model.schedule
        self._states = torch.empty(STEPS, count, *shape)
        levels = np.empty(STEPS)

        def keep(preview: Preview) -> None:
            sigma = preview.sigma[0]
            levels[preview.round] = float(sigma)
            self._states[preview.round, preview.first :][: len(preview.x)] = (
                preview.x / schedule.alpha(sigma)
            ).cpu()

        settings: dict[str, Any] = {"steps": STEPS, "max_rows": self.max_rows, "device": self.device}
        with true_float32():
            self.samples = sample(
                self.model, noise=self.noise, callback=keep, progress=progress, **settings
            ).samples.cpu()
        self.evaluations = count * STEPS * model.rows_per_sample
        self.scale = float(self.samples.std(0).square().mean().sqrt()) or schedule.data_scale
        self.bands = Bands.of(self.samples)
        # The first level may be infinite, and rounded times may repeat.
        self._levels, where = np.unique(levels[1:], return_index=True)
        self._where = where + 1
        self.held_out = count // 4
        self._put_hardest_first()

    def _put_hardest_first(self) -> None:
        """A few trajectories make most of the mean error, so the grid search should see those."""
        rows = torch.arange(self.count)
        fitted = rows[: self.count - self.held_out]
        order = torch.cat(
            [self.errors(fitted, steps=RANKING_STEPS).argsort(descending=True), rows[len(fitted) :]]
        )
        self.model, self.noise, self.samples = (
            self.model.for_rows(order),
            self.noise[order],
            self.samples[order],
        )
        for states in self._states:
            states.copy_(states[order])
        self.evaluations += len(fitted) * RANKING_STEPS * self.model.rows_per_sample

    def errors(self, rows: Tensor, **settings: Any) -> Tensor:
        """The errors of a sampler on the trajectories `rows`."""
        settings |= {"max_rows": self.max_rows, "device": self.device, "check_finite": False}
        samples = sample(self.model.for_rows(rows), noise=self.noise[rows], **settings).samples
        return errors(samples.cpu(), self.samples[rows])

    @property
    def highest(self) -> float:
        """The highest level, after the start, at which states are known."""
        return float(self._levels[-1])

    def state(self, sigma: float) -> Tensor:
        """data + σ·noise on each trajectory, by cubic interpolation in log σ."""
        first = int(np.clip(np.searchsorted(self._levels, sigma) - 2, 0, len(self._levels) - 4))
        levels = self._levels[first : first + 4]
        powers = np.vander(np.log(levels / sigma), increasing=True)
        # Dividing by the state's size leaves a function that is flat at both ends.
        weights = np.linalg.inv(powers)[0] * np.hypot(sigma, self.scale) / np.hypot(levels, self.scale)
        return torch.tensordot(
            torch.from_numpy(weights).float(), self._states[self._where[first : first + 4]], 1
        )

    def denoised(self, sigma: float) -> Tensor:
        """The estimate of the data on each trajectory, from the trajectory's own slope."""
        return self.state(sigma) - (self.state(1.02 * sigma) - self.state(0.98 * sigma)) / 0.04
