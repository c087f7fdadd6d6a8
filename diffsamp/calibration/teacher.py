"""Trajectories of the user's model, which plans are fitted to follow."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.calibration.matching import Match, Trajectories
from diffsamp.evaluation.metrics import errors
from diffsamp.methods import make_plan
from diffsamp.models.base import Model
from diffsamp.plans.bands import Bands
from diffsamp.sampling import Preview, sample
from diffsamp.support.devices import default_device, true_float32
from diffsamp.support.errors import check_integer
from diffsamp.support.seeds import randn

STEPS = 64
RANKING_STEPS = 10
# Small samples hold few numbers to regress on, so they need more trajectories.
SMALL_SAMPLE = 1024
FEWEST_SEARCHED = 16


class Teacher:
    """`count` trajectories from the noise of `seed`. Pass one teacher to several calibrations.

    They are `auto`'s at `steps` calls, or those of a run to `match`. Their states are kept on the host.
    Rows of conditioning are used in turn.
    """

    def __init__(
        self,
        model: Model,
        count: int = 64,
        *,
        shape: tuple[int, ...] | None = None,
        steps: int = STEPS,
        match: Match | None = None,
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
        self.match, self.searched = match, min(count, max(FEWEST_SEARCHED, SMALL_SAMPLE // math.prod(shape)))
        with true_float32():
            levels, self._states, self.samples = (
                self._converged(steps, progress)
                if match is None
                else match.run(self.model, self.noise, match.steps, self.max_rows, self.device)
            )
        self.evaluations = count * len(levels) * model.rows_per_sample
        self.scale = float(self.samples.std(0).square().mean().sqrt()) or model.schedule.data_scale
        self.bands = Bands.of(self.samples)
        # Of two calls at one level, the later is the corrected one. The first level may be infinite.
        self._levels, from_end = np.unique(levels[::-1], return_index=True)
        self.levels, self._where = self._levels[::-1], len(levels) - 1 - from_end
        self._levels = self._levels[:-1]
        if count > 2 * self.searched:
            self._put_hardest_first()

    def _converged(self, steps: int, progress: bool) -> Trajectories:
        schedule = self.model.schedule
        # A network with few timesteps would repeat them, which leaves only first-order steps.
        levels = np.unique(make_plan(schedule, "auto", steps).levels())[::-1].copy()
        states = torch.empty(len(levels) - 1, *self.noise.shape)

        def keep(preview: Preview) -> None:
            state = preview.x / schedule.alpha(preview.sigma[0])
            states[preview.round, preview.first :][: len(state)] = state.cpu()

        settings: dict[str, Any] = {"sigmas": levels, "max_rows": self.max_rows, "device": self.device}
        samples = sample(self.model, noise=self.noise, callback=keep, progress=progress, **settings).samples
        return Trajectories(levels[:-1], states, samples.cpu())

    def _put_hardest_first(self) -> None:
        """A few trajectories make most of the mean error, so the grid search should see those."""
        order = self.errors(self.count, steps=RANKING_STEPS).argsort(descending=True)
        self.model, self.noise, self.samples = (
            self.model.for_rows(order),
            self.noise[order],
            self.samples[order],
        )
        for states in self._states:
            states.copy_(states[order])
        self.evaluations += self.count * RANKING_STEPS * self.model.rows_per_sample

    def errors(self, count: int, **settings: Any) -> Tensor:
        """The errors of a sampler on the first `count` trajectories."""
        settings |= {"max_rows": self.max_rows, "device": self.device, "check_finite": False}
        samples = sample(
            self.model.for_rows(torch.arange(count)), noise=self.noise[:count], **settings
        ).samples
        return errors(samples.cpu(), self.samples[:count])

    @property
    def highest(self) -> float:
        """The highest level, after the start, at which states are known."""
        return float(self._levels[-1])

    def state(self, sigma: float) -> Tensor:
        """data + σ·noise on each trajectory, by cubic interpolation in log σ."""
        first = int(np.clip(np.searchsorted(self._levels, sigma) - 2, 0, max(0, len(self._levels) - 4)))
        levels = self._levels[first : first + 4]
        powers = np.vander(np.log(levels / sigma), increasing=True)
        # Dividing by the state's size leaves a function that is flat at both ends.
        weights = np.linalg.inv(powers)[0] * np.hypot(sigma, self.scale) / np.hypot(levels, self.scale)
        return torch.tensordot(
            torch.from_numpy(weights).float(), self._states[self._where[first : first + len(levels)]], 1
        )

    def denoised(self, sigma: float) -> Tensor:
        """The estimate of the data on each trajectory, from the trajectory's own slope."""
        return self.state(sigma) - (self.state(1.02 * sigma) - self.state(0.98 * sigma)) / 0.04
