"""Trajectories of the user's model, which plans are fitted to follow."""

import math
import os
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.calibration.matching import Match, traced
from diffsamp.calibration.store import Part, Store
from diffsamp.engine import Stepper, bind
from diffsamp.engine.driver import Driver
from diffsamp.evaluation.metrics import errors
from diffsamp.methods import make_plan
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning, placed, select
from diffsamp.models.fingerprint import fingerprint
from diffsamp.plans import Plan
from diffsamp.plans.bands import Bands
from diffsamp.support.devices import default_device, true_float32
from diffsamp.support.errors import check_integer
from diffsamp.support.seeds import randn

STEPS = 64
FEWEST_TRAJECTORIES = 8
PARTS, PART_BYTES = 8, 2**29  # an interruption loses one part
ANSWER_NUMBERS = 256
FIRST_NOISE = 2**48  # far from the indices that `sample` reaches, so that no seed repeats this noise
BLURRED = 40  # in the samples' scale: from this level, a model sees little but the mean


class Teacher:
    """`count` trajectories from the noise of `seed`. Pass one teacher to several calibrations.

    They are `auto`'s at `steps` calls, or those of a run to `match`. Rows of conditioning are used in turn.
    Before the work, `announce` is told the seconds that one evaluation takes, and how many are done already.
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
        folder: str | os.PathLike[str] | None = None,
        progress: bool = False,
        announce: Callable[[float, int], None] | None = None,
    ):
        self.source, self.shape, self.match = model, known_shape(model, shape), match
        self.count = check_integer("count", count, FEWEST_TRAJECTORIES)
        self.model = model.undecoded().for_rows(torch.arange(count))
        self.max_rows = max_rows or model.default_rows(self.shape)
        self.device = model.device or default_device()
        self.noise = randn((count, *self.shape), seed, first=FIRST_NOISE)
        self.driver = Driver(self.model, max(1, self.max_rows // model.rows_per_sample), graph=False)
        # A network with few timesteps would repeat them, which leaves only first-order steps.
        grid = np.unique(make_plan(model.schedule, "auto", steps).levels())[::-1].copy()
        calls = len(grid) - 1 if match is None else match.calls(match.steps)
        self.evaluations = count * (calls + 1) * model.rows_per_sample

        each = 4 * calls * math.prod(self.shape)
        parts = torch.arange(count).split(max(1, min(math.ceil(count / PARTS), PART_BYTES // each)))
        followed = grid.tolist() if match is None else match.identity
        identity = fingerprint(model), model.guidance, self.shape, seed, count, followed
        self.store = Store(repr(identity), count * each, folder)
        with true_float32():
            answers, seconds = zip(*map(self._answer, parts), strict=True)
            if announce is not None:
                found = sum(
                    len(answer) for number, answer in enumerate(answers) if self.store.holds(number, answer)
                )
                announce(float(np.median(seconds)) / model.rows_per_sample, found * self.evaluations // count)
            for number in tqdm(range(len(parts)), "Teacher", unit="part", leave=False, disable=not progress):
                self.store.add(answers[number], partial(self._part, parts[number], grid))

        self.samples, levels = self.store.read("samples"), self.store.read("levels")[:calls].numpy()
        self.scale = float(self.samples.std(0).square().mean().sqrt()) or model.schedule.data_scale
        # Of two calls at one level, the later is the corrected one. The first level may be infinite.
        self._levels, from_end = np.unique(levels[::-1], return_index=True)
        self.levels, self._where = self._levels[::-1], len(levels) - 1 - from_end
        self._levels = self._levels[:-1]

    def conditioning(self, rows: Tensor) -> Conditioning:
        return placed(select(self.model.conditioning, rows), self.device)

    def _answer(self, rows: Tensor) -> tuple[Tensor, float]:
        """A few numbers that tell this model and conditioning from others, and the seconds for each row."""
        began, schedule = time.perf_counter(), self.model.schedule
        answer = self.solved(make_plan(schedule, "ddim", sigmas=[schedule.middle, 0]), rows).flatten(1)
        few = answer[:, :: answer.shape[1] // ANSWER_NUMBERS | 1].clone(memory_format=torch.contiguous_format)
        return few, (time.perf_counter() - began) / len(rows)

    def _part(self, rows: Tensor, grid: np.ndarray) -> Part:
        model, noise, match = self.model.for_rows(rows), self.noise[rows], self.match
        if match is None:
            levels, states, samples = traced(
                model, noise, make_plan(model.schedule, sigmas=grid), self.max_rows, self.device
            )
        else:
            levels, states, samples = match.run(model, noise, match.steps, self.max_rows, self.device)
        named = {str(call): state for call, state in enumerate(states)}
        return named | {"samples": samples.contiguous(), "levels": torch.from_numpy(levels.copy())}

    @cached_property
    def bands(self) -> Bands | None:
        return Bands.of(self.samples)

    @torch.no_grad()
    def solved(self, plan: Plan, rows: Tensor, midway: bool = False) -> Tensor:
        """What a sequential plan makes of these trajectories' noise, or `midway` of their states."""
        model, start, found = self.model, self.noise[rows], []
        if midway:
            level = plan.levels()[0]
            start = self.state(level, rows) * float(model.schedule.alpha(torch.tensor(level)))
        size = max(1, min(self.driver.most_rows, PART_BYTES // (4 * plan.depth * math.prod(self.shape))))
        for own, part in zip(rows.split(size), start.split(size), strict=True):
            run = Stepper(bind(plan, model.schedule, model.prediction), part.to(self.device), scaled=midway)
            found.append(model.decode(self.driver.finish(run, self.conditioning(own))).cpu())
        return torch.cat(found)

    def errors(self, samples: Tensor, rows: Tensor) -> Tensor:
        return errors(samples, self.samples[rows])

    @property
    def highest(self) -> float:
        """The highest level, after the start, at which states are known."""
        return float(self._levels[-1])

    def state(self, sigma: float, rows: Tensor | slice = slice(None)) -> Tensor:
        """data + σ·noise on each trajectory, by cubic interpolation in log σ."""
        first = int(np.clip(np.searchsorted(self._levels, sigma) - 2, 0, max(0, len(self._levels) - 4)))
        levels = self._levels[first : first + 4]
        powers = np.vander(np.log(levels / sigma), increasing=True)
        # Dividing by the state's size leaves a function that is flat at both ends.
        weights = np.linalg.inv(powers)[0] * np.hypot(sigma, self.scale) / np.hypot(levels, self.scale)
        total = torch.zeros_like(self.samples[rows])
        for weight, call in zip(weights.tolist(), self._where[first:], strict=False):
            total.add_(self.store.read(str(call))[rows], alpha=weight)
        return total

    def denoised(self, sigma: float, rows: Tensor | slice = slice(None)) -> Tensor:
        """The estimate of the data on each trajectory, from the trajectory's own slope."""
        return (
            self.state(sigma, rows) - (self.state(1.02 * sigma, rows) - self.state(0.98 * sigma, rows)) / 0.04
        )

    @cached_property
    def mean(self) -> Tensor:
        """From early estimates, which vary far less than the samples, and give none of them away."""
        return self.denoised(min(BLURRED * self.scale, self._levels[-2:][0])).mean(0)


def known_shape(model: Model, shape: Any) -> tuple[int, ...]:
    shape = model.shape if shape is None else tuple(shape)
    if shape is None:
        raise ValueError("this model does not know the shape of a sample; pass shape=")
    return shape
