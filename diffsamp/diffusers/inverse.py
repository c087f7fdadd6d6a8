"""A scheduler whose timesteps rise, in place of `DDIMInverseScheduler`."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import ConfigMixin, SchedulerMixin
from torch import Tensor

from diffsamp.diffusers.configs import NAME
from diffsamp.diffusers.scheduler import DiffsampOutput, DiffsampScheduler
from diffsamp.engine import Stepper, bind
from diffsamp.engine.run import check_state
from diffsamp.methods import drop_in_method
from diffsamp.methods.inverse import inverse_of
from diffsamp.methods.registry import STOCHASTIC_METHODS
from diffsamp.models.network import prediction_part
from diffsamp.support.errors import check_integer


class DiffsampInverseScheduler(SchedulerMixin, ConfigMixin):
    """Takes clean latents to those from which `DiffsampScheduler`, with the same config and steps, returns.

    Its timesteps are that scheduler's, backwards. Pass the result to the pipeline as its `latents`.
    """

    order, init_noise_sigma = 1, 1.0
    _run: Stepper | None = None
    _made_from: dict[str, Any] | None = None

    def __init__(self, **config: Any):
        self._use(DiffsampScheduler(**config))

    def _use(self, forward: DiffsampScheduler) -> None:
        config = forward.config
        if forward.plan is not None or config.eta or config.method in STOCHASTIC_METHODS:
            raise ValueError(
                "a stochastic method or a calibrated plan cannot be inverted; use the method auto"
            )
        self._internal_dict = config

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any
    ) -> Any:
        config = {**config, "_class_name": NAME} if config.get("_class_name") == cls.__name__ else config
        found = DiffsampScheduler.from_config(config, return_unused_kwargs, **options)
        scheduler = object.__new__(cls)
        scheduler._use(found[0] if return_unused_kwargs else found)
        return (scheduler, found[1]) if return_unused_kwargs else scheduler

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Any = None,
        sigmas: Any = None,
        mu: float | None = None,
    ) -> None:
        """The arguments are those of the run to invert."""
        steps = (
            len(timesteps if sigmas is None else sigmas)
            if num_inference_steps is None
            else num_inference_steps
        )
        method = self.config.method or drop_in_method(check_integer("num_inference_steps", steps))
        if self._made_from != (wanted := {**self.config, "method": method}):  # else its plans are cached
            self._forward, self._made_from = DiffsampScheduler.from_config(self.config, method=method), wanted
        forward, self._run = self._forward, None
        forward.set_timesteps(num_inference_steps, device, timesteps, sigmas, mu)
        plan = forward.timeline.plan_from(0, torch.float32)
        # The network's first input is the clean latents as they are, and not α times them.
        levels = plan.levels()
        gain = 1 / float(forward.schedule.alpha(torch.tensor(levels[-2]))) if levels[-1] == 0 else 1.0
        self._plan = inverse_of(plan, forward.schedule, gain)
        last = forward.schedule.seen_time(torch.from_numpy(self._plan.levels()[:-1]))
        whole = not forward.timesteps.is_floating_point()
        self.timesteps = (last.round() if whole else last).to(forward.timesteps)
        self.num_inference_steps = len(self.timesteps)

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, return_dict: bool = True
    ) -> DiffsampOutput | tuple[Tensor, Tensor]:
        if self._run is None:
            schedule = self._forward.timeline.schedule
            binding = bind(self._plan, schedule, self._forward.model_prediction)
            self._run = Stepper(binding, check_state(sample, "the sample"), scaled=True)
        elif self._run.done:
            raise RuntimeError("the run is over; call set_timesteps to start another")
        run = self._run
        if sample.dtype == run.dtype:  # a narrower one would lose what the state holds
            run.replace_inputs(sample)
        output = prediction_part(model_output, sample).to(run.dtype)
        denoised = run.denoised(output)
        run.advance(output)
        outputs = run.samples.to(sample.dtype), denoised.to(sample.dtype)
        return DiffsampOutput(*outputs) if return_dict else outputs
