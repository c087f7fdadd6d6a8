"""One run of a plan, on latents that a pipeline holds between the steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffsamp.diffusers.timeline import Timeline, Timestep
from diffsamp.engine import Stepper, bind
from diffsamp.models.network import prediction_part
from diffsamp.plans import Plan
from diffsamp.plans.signature import traits_of
from diffsamp.schedules.predictions import conversions
from diffsamp.support.memo import is_tracing

ONE_RUN = (
    "The scheduler keeps one run's history, so give each tile, and each overlapping request, its own copy"
)


def _origin(timestep: Timestep) -> int | None:
    """Which call of `set_timesteps` a timestep comes from, where that shows."""
    return getattr(getattr(timestep, "_base", None), "run_number", None)


class Stepping:
    """Starts at `timeline.first`. `limits` is whether each estimate of the data will be limited."""

    def __init__(
        self,
        timeline: Timeline,
        plan: Plan,
        prediction: str,
        limits: bool,
        sample: Tensor,
        timestep: Timestep,
        keys: Tensor | None,
    ):
        if plan.processors > 1:
            raise ValueError(
                f"this plan evaluates {plan.processors} noise levels at once; call the pipeline through "
                "diffsamp.diffusers.parallel"
            )
        self.index, schedule = timeline.first, timeline.schedule
        sigma = torch.from_numpy(plan.levels()[:-1])
        weights = conversions(prediction, sigma, schedule.alpha(sigma))[0]
        self._to_data = torch.stack([torch.zeros_like(sigma) + weight for weight in weights], 1).tolist()
        self._run = Stepper(
            bind(plan, schedule, "sample" if limits else prediction), sample, keys, scaled=True
        )
        self._rounded_off: Tensor | None = None
        self.held_tokens: Tensor | None = None
        self._origin = _origin(timestep)
        # After `set_begin_index`, stock schedulers never read a timestep, so a pipeline may pass anything.
        self._reads_timesteps = timeline.differs(self.index, timestep) is None

    def check(self, timeline: Timeline, timestep: Timestep) -> None:
        """Refuse a timestep that is not the next, without a wait for the device."""
        origin = _origin(timestep)
        if origin is not None and self._origin is not None and origin < self._origin:
            raise ValueError(f"step got a timestep from an earlier set_timesteps. {ONE_RUN}")
        if self._reads_timesteps and (time := timeline.differs(self.index, timestep)) is not None:
            raise ValueError(
                f"step got timestep {time:g}, but {timeline.time_at(self.index):g} is next. {ONE_RUN}"
            )

    def advance(
        self,
        timeline: Timeline,
        model_output: Tensor,
        sample: Tensor,
        limit: Callable[[Tensor], Tensor] | None,
        finish: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The next latents, and the estimate of the data."""
        run, self.index = self._run, self.index + 1
        if run.done:
            return sample, sample
        x, output = sample.to(run.dtype), prediction_part(model_output, sample).to(run.dtype)
        if self._rounded_off is not None:
            x = x + self._rounded_off
        scale, next_scale = timeline.latent_scale(self.index - 1), timeline.latent_scale(self.index)
        x = x if scale == 1 else x / scale
        from_input, from_output = self._to_data[run.position]
        denoised = (x * from_input).add_(output, alpha=from_output)
        if limit is not None:
            output = denoised = limit(denoised)
        run.replace_inputs(x)
        run.advance(output)
        if run.done and run.plan.signature is not None and not is_tracing():
            run.plan.signature.check(traits_of(run.trail()))
        state = finish(run.samples) if run.done else run.samples
        state = state if next_scale == 1 else state * next_scale
        outputs = state.to(sample.dtype), denoised.to(sample.dtype)
        # Half-precision latents get back what they lose here, so rounding does not add up over the steps.
        self._rounded_off = None if sample.dtype == state.dtype else (state - outputs[0]).detach()
        return outputs
