"""Schedulers that ask a pipeline one question, and then leave it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffsamp.diffusers.scheduler import DiffsampOutput, DiffsampScheduler


class Leave(BaseException):
    """Ends a pipeline's call. It is no error, and modular pipelines would log an `Exception` as one."""


class Answer(Leave):
    """What we came for."""

    def __init__(self, output: Tensor, sample: Tensor, time: float = 0.0):
        self.output, self.sample, self.time = output, sample, time


def _check_step(eta: float, options: dict[str, Any]) -> None:
    if eta:
        raise ValueError("eta adds fresh noise, which no plan can follow; leave it out")
    if options.get("per_token_timesteps") is not None:
        raise ValueError("this pipeline keeps parts of its latents at noise levels of their own")


class Probe(DiffsampScheduler):
    """Has the pipeline evaluate `x` at `time`, or without them its own first latents."""

    x: Tensor | None = None
    time: float | None = None
    scales_input = False  # whether the pipeline lets its scheduler choose the network's input
    steps_taken = 0

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        super().set_timesteps(num_inference_steps, device, timesteps, sigmas, mu)
        if self.time is not None:
            dtype = torch.int64 if self.config.integer_timesteps else torch.float32
            self.timesteps = torch.full_like(self.timesteps, self.time, dtype=dtype)

    def _in_place_of(self, sample: Tensor) -> Tensor:
        """Guidance's copies included."""
        return sample if self.x is None else torch.cat([self.x.to(sample)] * (len(sample) // len(self.x)))

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        self.scales_input = True
        return self._in_place_of(sample)

    def step(  # type: ignore[override]
        self, model_output: Tensor, timestep: Any, sample: Tensor, eta: float = 0.0, **options: Any
    ) -> Any:
        _check_step(eta, options)
        wanted, self.steps_taken = self._in_place_of(sample), self.steps_taken + 1
        if self.scales_input or torch.equal(wanted, sample):
            raise Answer(model_output, sample)
        self.x = None  # the pipeline drew its own noise, so our input goes in at its second step
        return DiffsampOutput(wanted, wanted)


class Witness(DiffsampScheduler):
    """Takes real steps, and answers with what the pipeline hands to the last of them."""

    _left: Tensor | None = None

    def step(  # type: ignore[override]
        self, model_output: Tensor, timestep: Any, sample: Tensor, eta: float = 0.0, **options: Any
    ) -> Any:
        _check_step(eta, options)
        if self._left is not None and not torch.equal(self._left.to(sample), sample):
            raise ValueError("this pipeline edits its latents between steps, so no plan can follow it")
        index = self.step_index or 0
        if index == self.timeline.steps - 1:
            raise Answer(
                model_output, sample / self.timeline.latent_scale(index), self.timeline.time_at(index)
            )
        found = super().step(model_output, timestep, sample, return_dict=False)
        self._left = found[0].clone()
        return DiffsampOutput(*found)
