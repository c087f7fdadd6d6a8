"""The step-at-a-time interface that sequential and parallel runs share."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.coefficients import Binding, state_dtype
from diffsamp.errors import ModelOutputError
from diffsamp.models.base import per_row
from diffsamp.plans import Plan
from diffsamp.predictions import to_denoised
from diffsamp.schedules import NoiseSchedule
from diffsamp.seeds import keys_from_noise


class Run(ABC):
    """A plan in progress for one batch. The caller owns the model:

        while not run.done:
            run.advance(model(run.x, run.time))

    Tensors are shaped (node, sample, ...), and are in the model's own scale and units. `start` is
    unit noise, or with `scaled` the first model input itself. Without `keys`, each sample's
    randomness follows from its start.
    """

    rounds = 0  # so far
    converged = True

    def __init__(
        self, plan: Plan, schedule: NoiseSchedule, prediction: str, start: Tensor, keys: Tensor | None
    ):
        self.plan = plan
        self.binding = Binding(plan, schedule, prediction, start.device, state_dtype(start))
        self.shape = start.shape
        self.keys = keys_from_noise(start) if keys is None and plan.stochastic else keys

    @property
    @abstractmethod
    def x(self) -> Tensor:
        """The inputs of this round's model call."""

    @property
    @abstractmethod
    def time(self) -> Tensor:
        """Their times, (node, sample)."""

    @property
    @abstractmethod
    def sigma(self) -> Tensor:
        """Their noise levels, (node, sample or 1)."""

    @property
    def needed(self) -> np.ndarray | None:
        """Which (node, sample) outputs `advance` will read; None for all."""
        return None

    @abstractmethod
    def advance(self, output: Tensor) -> None:
        """Take the model's outputs and move to the next round."""

    @property
    @abstractmethod
    def position(self) -> int:
        """How many of the plan's rounds every sample has finished."""

    @property
    @abstractmethod
    def evaluations(self) -> int:
        """Model evaluations so far, of the sample that needed the most."""

    @property
    @abstractmethod
    def samples(self) -> Tensor:
        """The latest settled state, (sample, ...): the result, once `done`."""

    @property
    def done(self) -> bool:
        return self.position == self.plan.rounds

    def denoised(self, output: Tensor) -> Tensor:
        """The estimate of the data that this round's outputs give at its first node."""
        x, binding = self.x[0], self.binding
        sigma = per_row(self.sigma[0], x)
        return to_denoised(
            binding.prediction, x, output[0].to(binding.dtype), sigma, binding.schedule.alpha(sigma)
        )


def require_finite(run: Run, output: Tensor) -> None:
    """Name the first level at which the model fails."""
    exact = slice(run.plan.processors)  # a window's later inputs are only guesses
    failed = ~output[exact].reshape(*run.time[exact].shape, -1).isfinite().all(-1)
    if run.needed is not None:
        failed &= torch.from_numpy(run.needed[exact]).to(failed.device)
    if failed.any():
        sigma, time = (float(values[exact].expand_as(failed)[failed][0]) for values in (run.sigma, run.time))
        raise ModelOutputError(
            f"the model returned NaN or infinity at noise level σ = {sigma:.4g} (t = {time:.5g})"
        )
