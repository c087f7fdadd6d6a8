"""Parallel in time: Picard sweeps over a window of a sequential plan's rounds."""

import math

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.run import Run
from diffsamp.errors import check_integer, check_positive
from diffsamp.plans import Plan
from diffsamp.predictions import conversions
from diffsamp.schedules import NoiseSchedule
from diffsamp_kernels.advance import CARRY, FROM_INPUT, FROM_OUTPUT, NOISE, TIME, WEIGHTS
from diffsamp_kernels.random import normal, split

DEFAULT_TOLERANCE = 3e-3
MODE = {}


class Window(Run):
    """See `Run`. Each sample's window slides on by itself, which costs one host synchronisation a round.

    A node is settled when all before it are, and a sweep moved its input by at most `tolerance` times
    its noise level (RMS). The first node's input is exact, so each sweep settles at least one.

    With `sweeps`, it is the paper's algorithm: a window stays within a segment, starts from constant
    x̃, and moves on after that many sweeps, settled or not.
    """

    def __init__(
        self,
        plan: Plan,
        schedule: NoiseSchedule,
        prediction: str,
        start: Tensor,
        keys: Tensor | None = None,
        *,
        processors: int,
        tolerance: float | None = None,
        sweeps: int | None = None,
        scaled: bool = False,
    ):
        super().__init__(plan, schedule, prediction, start, keys)
        self.width = min(check_integer("processors", processors), plan.rounds)
        self.tolerance = check_positive("tolerance", DEFAULT_TOLERANCE if tolerance is None else tolerance, or_zero=True)
        self.sweeps = None if sweeps is None else check_integer("sweeps", sweeps)
        self._stops = np.unique([*(index + 1 for index in plan.noisy), plan.rounds])
        self._positions = np.zeros(len(start), dtype=np.int64)
        self._evaluations = np.zeros(len(start), dtype=np.int64)
        self._sweeps_here = 0
        self._load_window()

        first = start.reshape(len(start), -1).to(self.binding.dtype)
        first = first if scaled else first * self._start_scale[:, None]
        # Stored outputs of the settled nodes that the window's rounds still weigh, oldest first.
        self._past = first.new_zeros(plan.depth - 1, *first.shape)
        self._slope = self._prior_slope()
        self._previous = None
        self._states = self._guess(first, self.sigma[0], None)
        self._states[0] = first

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.binding.device, non_blocking=True)

    def _load_window(self) -> None:
        positions, last = self._positions, self.plan.rounds - 1
        self._index = positions + np.arange(self.width)[:, None]
        stop = self._stops[np.searchsorted(self._stops, min(positions[0], last), "right")] if self.sweeps else last + 1
        self._live = self._index < stop
        together = (positions == positions[0]).all()
        block = self.binding.by_age(self._index[:, : 1 if together else None].clip(max=last), self.keys)
        self._rows = block.rows[:, 0].expand(-1, len(positions), -1)
        self._sigma = block.sigma[:, 0].expand(-1, len(positions))
        self._alpha = self.binding.schedule.alpha(self._sigma)
        self._start_scale = block.start_scale[0, 0]

    def _prior_slope(self) -> Tensor:
        return 1 / (1 + (self._sigma / (MODE.get("s", 0.1) * self.binding.schedule.data_scale)) ** 2)

    def _guess(self, x: Tensor, sigma: Tensor, denoised: Tensor | None) -> Tensor:
        """First guesses for the whole window, from a state `x` at level `sigma`."""
        plain = x / self.binding.schedule.alpha(sigma)[:, None]
        if self.sweeps:
            return self._alpha[..., None] * plain
        shrink = (self._sigma / sigma).clamp(max=1)[..., None]
        return self._alpha[..., None] * (shrink * plain if denoised is None else denoised + shrink * (plain - denoised))

    @property
    def x(self) -> Tensor:
        return self._states.view(self.width, *self.shape)

    @property
    def time(self) -> Tensor:
        return self._rows[..., TIME]

    @property
    def sigma(self) -> Tensor:
        return self._sigma

    @property
    def needed(self) -> np.ndarray | None:
        return None if self._live.all() else self._live

    def advance(self, output: Tensor) -> None:
        raise NotImplementedError

    @property
    def position(self) -> int:
        return int(self._positions.min())

    @property
    def evaluations(self) -> int:
        return int(self._evaluations.max())

    @property
    def samples(self) -> Tensor:
        return self._states[0].view(self.shape)
