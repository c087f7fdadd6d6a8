"""The round-at-a-time interface that sequential and parallel runs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding, state_dtype
from diffsamp.models.base import Call, per_row
from diffsamp.schedules.predictions import to_denoised
from diffsamp.support.errors import ModelOutputError
from diffsamp.support.seeds import keys_from_noise

# Given a name and a run's tensor, returns the buffer of that name, holding the tensor's values if `filled`.
Adopt = Callable[[str, Tensor, bool], Tensor]


def check_state(x: Tensor, name: str) -> Tensor:
    """What every entry point asks of the tensor that it starts from."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or not x.ndim:
        found = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be a real floating-point tensor shaped (count, ...), got {found}")
    return x


class Run(ABC):
    """A plan in progress for one batch. The caller owns the model:

        while not run.done:
            run.advance(model(run.x, run.time))

    Tensors have a row for each node and sample, node by node, in the model's own scale and units. They are
    the caller's to edit. `start` is unit noise, or with `scaled` the first model input itself. Without
    `keys`, each sample's randomness follows from its start. The state is always float32 or wider.
    """

    rounds = 0  # so far
    evaluations = 0  # of each sample, so far
    converged = True
    fused = False  # whether `launch` works in place, on buffers that a graph can own
    tap: int | None = None  # the layer whose input it wants beside each prediction
    fixed_width = False  # whether every call must have as many rows as the first

    def __init__(self, binding: Binding, start: Tensor, keys: Tensor | None, input_dtype: torch.dtype | None):
        self.binding, self.plan = binding, binding.plan
        self.shape, self.device, self.dtype = start.shape, start.device, state_dtype(start)
        self.input_dtype = input_dtype or self.dtype
        self.width = self.nodes = self.plan.processors  # the most in a call, and those in this round's
        self.keys = keys_from_noise(start) if keys is None and self.plan.stochastic else keys
        bands = self.plan.bands
        self.bands = None if bands is None else bands.on(start.shape[1:]).transform(self.device, self.dtype)

    @property
    @abstractmethod
    def x(self) -> Tensor:
        """The inputs of this round's model call."""

    @property
    @abstractmethod
    def time(self) -> Tensor:
        """Their times."""

    @property
    @abstractmethod
    def sigma(self) -> Tensor:
        """Their noise levels."""

    @property
    @abstractmethod
    def position(self) -> int:
        """How many of the plan's rounds every sample has finished."""

    @property
    @abstractmethod
    def samples(self) -> Tensor:
        """The latest settled state, (sample, ...): the result, once `done`."""

    @property
    def done(self) -> bool:
        return self.position == self.plan.rounds

    @abstractmethod
    def launch(self, output: Tensor) -> None:
        """A round's work on the device, which a graph can replay."""

    def count_round(self) -> None:
        """A round's work on the host."""
        self.rounds += 1
        self.evaluations += self.nodes

    def advance(self, output: Tensor) -> None:
        """Take the model's outputs and move to the next round."""
        self.launch(output)
        self.count_round()

    def finish(self, call: Call) -> Tensor:
        """Take a fresh run to its samples."""
        while not self.done:
            self.advance(call(self.x, self.time))
        return self.samples

    def trail(self) -> list[Tensor]:
        """Of a finished run: the stored outputs of its last `depth` − 1 rounds, in order, and its samples.

        Each is (sample, element), in the same orthonormal coordinates. Sweeps keep none, and give nothing.
        """
        return []

    def graph_key(self) -> Hashable:
        """What a graph of `launch` fixes. Weights, schedules and seeds are data."""
        plan = self.plan
        form = plan.depth, plan.per_sample, bool(plan.noisy), plan.bands, plan.path and max(plan.path.lengths)
        return type(self), self.shape, self.nodes, self.input_dtype, form

    def move_into(self, adopt: Adopt) -> None:
        """Go on in a graph's buffers, from the start of the run."""
        if self.plan.noisy and self.keys is not None:
            self.keys = adopt("keys", self.keys, True)

    def per_row(self, values: Tensor) -> Tensor:
        """(node, 1 or sample) as a new tensor with an entry a row."""
        return values.expand(-1, self.shape[0]).clone(memory_format=torch.contiguous_format).view(-1)

    def denoised(self, output: Tensor) -> Tensor:
        """The estimate of the data that this round's outputs give at its first node."""
        count, binding = self.shape[0], self.binding
        x = self.samples
        sigma = per_row(self.sigma[:count], x)
        alpha = binding.schedule.alpha(sigma)
        return to_denoised(binding.prediction, x, output[:count].to(self.dtype), sigma, alpha)


def require_finite(run: Run, output: Tensor) -> None:
    """Name the first level at which the model fails."""
    exact = output[: run.plan.processors * run.shape[0]]  # a window's later inputs are only guesses
    failed = ~exact.reshape(len(exact), -1).isfinite().all(1)
    if failed.any():
        row = int(failed.int().argmax())
        raise ModelOutputError(
            f"the model returned NaN or infinity at noise level σ = {float(run.sigma[row]):.4g} "
            f"(t = {float(run.time[row]):.5g})"
        )
