"""The engine's step-at-a-time form as a diffusers scheduler."""

import copy
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers
from diffusers.utils import BaseOutput
from torch import Tensor

from diffsamp.diffusers import configs, stock
from diffsamp.diffusers.link import Link
from diffsamp.diffusers.stepping import Stepping
from diffsamp.diffusers.stock_grid import Request, listed
from diffsamp.diffusers.timeline import LARGEST_SCALE, Timeline, Timestep
from diffsamp.engine.run import check_state
from diffsamp.methods import MOST_DISTILLED_STEPS
from diffsamp.methods.registry import RANDOM_METHODS, check_method
from diffsamp.methods.sde import check_eta
from diffsamp.models.base import per_row
from diffsamp.models.network import prediction_part
from diffsamp.plans import Plan, TablePlan
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import check_prediction, prediction_from_config, to_denoised
from diffsamp.support.devices import upload
from diffsamp.support.errors import check_choice, check_integer

Generators = torch.Generator | list[torch.Generator] | None
_run_numbers = itertools.count()


@dataclass
class DiffsampOutput(BaseOutput):
    prev_sample: Tensor
    pred_original_sample: Tensor


class DiffsampScheduler(SchedulerMixin, ConfigMixin):
    """`pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, method=..., plan=...)`.

    It is also an instance of the scheduler that it replaces, whose conventions it keeps.

    Args:
        method: auto, sde, midpoint, paper, ddim, dpm++2m, unipc or ipndm. By default auto, but up to 8 steps
            the replaced scheduler's own, since the model may be distilled for those.
        plan: a calibrated plan or the path of one, in place of `method`. It is saved with the config.
        segments, seed: for midpoint and paper. `seed` draws the timesteps, which a batch shares.
        eta: how much fresh noise, for sde (1 by default) and ddim. A pipeline's call can override it.
        keep_grid: True for the config's spacing, False for the method's. By default the config's, except
            on DDPM's wide range of noise.
        clip_every_step: apply `clip_sample` to each estimate of the data, and not just to the result. By
            default, on the config's spacing.
        integer_timesteps: for networks that look their time embedding up in a table.
        stock_config: the replaced scheduler's keys, and its name as `stock_scheduler`.
    """

    _compatibles: ClassVar[list[str]] = [scheduler.name for scheduler in KarrasDiffusionSchedulers]
    _ours: ClassVar[Any] = None  # in a class that has a stock one mixed in: the class without it
    _replaced: ClassVar[Any]
    _timeline: Timeline | None = None
    _stepping: Stepping | None = None
    _is_stock = False  # whether the replaced scheduler does this run itself
    _begin_index: int | None = None
    _link = Link()

    def __new__(cls, **config: Any) -> Any:
        return _blank(cls._ours or cls, configs.settled(config)["stock_scheduler"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._ours, self.config.stock_scheduler), vars(self)

    def __init__(
        self,
        *,
        method: str | None = None,
        plan: TablePlan | dict[str, Any] | str | os.PathLike[str] | None = None,
        segments: int | None = None,
        eta: float | None = None,
        seed: int = 0,
        keep_grid: bool | None = None,
        clip_every_step: bool | None = None,
        integer_timesteps: bool = False,
        **stock_config: Any,
    ):
        config = configs.settled(stock_config)
        keys = configs.stock_keys(config)
        configs.refuse_unknown(stock_config.keys() - configs.DEFAULTS.keys() - keys.keys())
        check_method("auto" if method is None else method)
        check_choice("time_shift_type", config["time_shift_type"], ("exponential", "linear"))
        if plan is not None and (method is not None or segments is not None or keep_grid):
            raise ValueError("the plan already sets the method and the grid")
        if segments is not None and method not in RANDOM_METHODS:
            raise ValueError(f"segments applies to the methods {' and '.join(RANDOM_METHODS)}")
        if eta is not None and method not in ("sde", "ddim"):
            raise ValueError("eta applies to the methods sde and ddim")
        self.plan = None if plan is None else configs.opened_plan(plan).without_heads()
        self._trained = NoiseSchedule.from_config(config)
        self._prediction = prediction_from_config(config["prediction_type"], self._trained)
        check_prediction(self._prediction, self._trained)
        if self.plan is not None and not config["use_dynamic_shifting"]:
            self.plan.check_fits(self._trained, None, None)
        self._schedules: dict[float, NoiseSchedule] = {}
        replaced = self._replaced(**{key: value for key, value in config.items() if key in keys})
        self.__dict__.update(
            {name: value for name, value in vars(replaced).items() if name != "_internal_dict"}
        )
        self.register_to_config(
            **{"diffsamp_version": None} | {key: replaced.config[key] for key in keys} | config,
            method=method,
            plan=self.plan and self.plan.to_record(),
            segments=segments,
            eta=eta and check_eta(eta),
            seed=seed,
            keep_grid=keep_grid,
            clip_every_step=clip_every_step,
            integer_timesteps=integer_timesteps,
        )

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any
    ) -> Any:
        """Unlike diffusers' own, this reads the values that the source left at its defaults too."""
        arguments, others, unused = configs.read(config, options)
        if not return_unused_kwargs:
            configs.refuse_unknown(unused)
        scheduler = cls(**arguments)
        scheduler.register_to_config(**others)
        return (scheduler, unused) if return_unused_kwargs else scheduler

    def link(self, source: Any, guidance_rescale: float = 0.0) -> None:
        """Say where the guidance is, to compare with a plan's: in this pipeline, or in these numbers."""
        self._link = Link(source, guidance_rescale)

    @property
    def timeline(self) -> Timeline:
        if self._timeline is None:
            raise RuntimeError("call set_timesteps first")
        return self._timeline

    @property
    def schedule(self) -> NoiseSchedule:
        return self._trained if self._timeline is None else self._timeline.schedule

    @property
    def order(self) -> int:
        """Calls a step."""
        return self._replaced.order if self._is_stock else 1

    @property
    def step_index(self) -> int | None:
        if self._is_stock:
            return getattr(super(), "step_index", None)
        return None if self._stepping is None else self._stepping.index

    @property
    def init_noise_sigma(self) -> Tensor | float:
        if self.config.stock_scheduler not in stock.UNSCALED:
            return 1.0
        if self._timeline is None or self._timeline.is_stock:
            return super().init_noise_sigma
        return self._timeline.latent_scale(0)

    def set_begin_index(self, begin_index: int = 0) -> None:
        self._begin_index = check_integer("begin_index", begin_index, 0)
        if not self._is_stock:
            self.timeline.begin_at(begin_index)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """Start afresh. Diffusion `sigmas` end with the final level; flow `sigmas` are unshifted times."""
        config, plan, flow = self.config, self.plan, self._trained.kind == "flow"
        if timesteps is not None and sigmas is not None and not flow:
            raise ValueError("give timesteps or sigmas, not both")
        if timesteps is None and sigmas is None:
            steps = plan.rounds if plan and num_inference_steps is None else num_inference_steps
            steps = check_integer("num_inference_steps", steps)
        else:
            steps = len(timesteps) if timesteps is not None else max(0, len(sigmas) - (not flow))  # type: ignore[arg-type]
        schedule = self._schedule_for(mu)
        if plan is not None:
            if steps != plan.rounds:
                raise ValueError(
                    f"the plan makes {plan.rounds} calls; pass num_inference_steps={plan.rounds}"
                )
            given = (values for values in (timesteps, sigmas) if values is not None)
            if not all(
                flow and _is_even_from_the_top(values, config.num_train_timesteps) for values in given
            ):
                raise ValueError("the plan has its own grid; leave out sigmas and timesteps")
            plan.check_fits(schedule, None, None, config.use_dynamic_shifting)
        self._request = request = Request(
            steps, device, timesteps, sigmas, mu if config.use_dynamic_shifting else None
        )
        self._timeline = self._stepping = self._begin_index = None
        arguments = request.arguments_for(self._replaced, config)
        self._is_stock = (
            arguments is not None and steps <= MOST_DISTILLED_STEPS and not (plan or config.method)
        )
        if self._is_stock:
            super().set_timesteps(**arguments or {}, device=device)
            return
        self._timeline = timeline = Timeline(self, schedule, request)
        self.num_inference_steps, self.timesteps, self.sigmas = steps, timeline.timesteps, timeline.sigmas
        vars(self.timesteps)["run_number"] = next(_run_numbers)

    def _schedule_for(self, mu: float | None) -> NoiseSchedule:
        """Plans are cached on it, so it is kept."""
        config, shift = self.config, getattr(self, "_shift", self.config.shift)
        if config.use_dynamic_shifting:
            if mu is None:
                raise ValueError("this config has use_dynamic_shifting, so set_timesteps needs mu")
            shift = math.exp(mu) if config.time_shift_type == "exponential" else mu
        if shift not in self._schedules:
            flow = self._trained.kind == "flow"
            schedule = NoiseSchedule.flow(shift, config.num_train_timesteps) if flow else self._trained
            self._schedules[shift] = schedule.rounded() if config.integer_timesteps else schedule
        return self._schedules[shift]

    def _index_of(self, timestep: Tensor | float | None) -> int:
        if self.step_index is not None and self.step_index < self.timeline.steps:
            return self.step_index
        return self.timeline.index_of(timestep) if self._begin_index is None else self._begin_index

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        if self.config.stock_scheduler not in stock.UNSCALED:
            return sample
        if self._timeline is None:
            return super().scale_model_input(sample, timestep)
        return sample / self._timeline.latent_scale(self._index_of(timestep))

    def _marginals(self, timesteps: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """α and σ. If the replaced scheduler steps by `sigmas`, a timestep of the run stands for its own."""
        times, flow = torch.as_tensor(timesteps).flatten(), self._trained.kind == "flow"
        sigma = self._trained.sigma(times.float())
        if self._timeline is not None and self._timeline.steps and (flow or self._timeline.unscaled):
            own = self._timeline.timesteps, self._timeline.sigmas
            published, levels = (upload(part, times.device) for part in own)
            levels = self._trained.sigma(levels * self.config.num_train_timesteps) if flow else levels
            matches = times[:, None] == published
            sigma = torch.where(matches.any(1), levels[matches.int().argmax(1)], sigma)
        sigma = per_row(upload(sigma, like.device), like)
        return self._trained.alpha(sigma), sigma

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The latents at `timesteps`. It changes nothing in the scheduler."""
        if self._is_stock and hasattr(self._replaced, "add_noise"):
            return super().add_noise(original_samples, noise, timesteps)
        if not torch.as_tensor(timesteps).numel():  # a strength so small that no step is left
            return original_samples
        alpha, sigma = self._marginals(timesteps, noise)
        if self.config.stock_scheduler in stock.UNSCALED:
            alpha = (alpha * LARGEST_SCALE).clamp(max=1)
        return (alpha * original_samples + alpha * sigma * noise).to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """Flow pipelines' name for `add_noise`."""
        if self._is_stock and hasattr(self._replaced, "scale_noise"):
            return super().scale_noise(sample, timestep, noise)
        return self.add_noise(sample, noise, timestep)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The target of v-prediction, or of a flow model."""
        if self._trained.kind == "flow":
            return noise - sample
        alpha, sigma = self._marginals(timesteps, noise)
        return (alpha * noise - alpha * sigma * sample).to(sample.dtype)

    def convert_model_output(self, *arguments: Any, **options: Any) -> Tensor:
        """LEDITS++ calls the parts of DPM-Solver's step itself."""
        if not self._is_stock:
            raise ValueError(
                f"this pipeline runs {self.config.stock_scheduler}'s solver itself, without step"
            )
        return super().convert_model_output(*arguments, **options)

    def plan_for(self, sample: Tensor, timestep: Timestep = None, eta: float = 0.0) -> Plan:
        """The plan of a run that starts with `sample`. It settles `timeline` too."""
        if self._is_stock:
            if self.config.stock_scheduler not in (stock.DDIM, stock.EULER, stock.FLOW):
                raise ValueError(
                    f"up to {MOST_DISTILLED_STEPS} steps are {self.config.stock_scheduler}'s own, which "
                    "cannot run in parallel; if the model is not distilled, pass method='auto' to from_config"
                )
            self._timeline = Timeline(copy.copy(self), self._schedule_for(self._request.mu), self._request)
            self._is_stock = False
        else:
            self.timeline.follow_edits(self.timesteps, self.sigmas)
        self._stepping = None
        plan = self.timeline.plan_from(self._index_of(timestep), sample.dtype, check_eta(eta))
        if plan.fitted_for is not None:
            plan.check_fits(self.schedule, tuple(sample.shape[1:]), None, self.config.use_dynamic_shifting)
            self._link.check(plan.fitted_for)
        return plan

    @property
    def limits_every_step(self) -> bool:
        config = self.config
        usually = self._timeline is not None and (self._timeline.is_stock or self._trained.steep)
        return config.thresholding or (
            config.clip_sample and (usually if config.clip_every_step is None else config.clip_every_step)
        )

    @property
    def model_prediction(self) -> str:
        return "epsilon" if self.schedule.kind == "edm" else self._prediction

    @property
    def prediction(self) -> str:
        """What `engine_output` returns."""
        return "sample" if self.limits_every_step else self.model_prediction

    def _limited(self, denoised: Tensor) -> Tensor:
        config = self.config
        if not config.thresholding:
            return denoised.clamp(-config.clip_sample_range, config.clip_sample_range)
        bound = denoised.flatten(1).abs().quantile(config.dynamic_thresholding_ratio, dim=1)
        bound = per_row(bound.clamp(1, config.sample_max_value), denoised)
        return denoised.clamp(-bound, bound) / bound

    def engine_output(self, model_output: Tensor, x: Tensor, time: Tensor) -> Tensor:
        """A model's output for rows at different times, after any clipping or thresholding."""
        output = prediction_part(model_output, x)
        if not self.limits_every_step:
            return output
        sigma = per_row(self.schedule.sigma(time), x)
        return self._limited(to_denoised(self._prediction, x, output, sigma, self.schedule.alpha(sigma)))

    def result(self, samples: Tensor) -> Tensor:
        """A finished run's samples, within the config's range."""
        clips = self.config.clip_sample and not self.config.thresholding
        return self._limited(samples) if clips and self.timeline.levels[-1] == 0 else samples

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: Generators = None,
        return_dict: bool = True,
        **stock_options: Any,
    ) -> DiffsampOutput | tuple[Tensor, ...]:
        """One round. Gradients flow through it."""
        check_state(sample, "the sample")
        if self._is_stock:
            ours = {"eta": eta, "use_clipped_model_output": use_clipped_model_output, "generator": generator}
            options = stock.accepted(self._replaced.step, ours) | stock_options
            return super().step(model_output, timestep, sample, return_dict=return_dict, **options)
        token_times = stock_options.pop("per_token_timesteps", None)
        if chosen := [name for name, value in stock_options.items() if value is not None]:
            raise ValueError(f"step's {chosen[0]} is not supported")
        stepping, limit = (
            self._stepping_at(sample, timestep, generator, eta),
            self._limited if self.limits_every_step else None,
        )
        if token_times is None:
            outputs = stepping.advance(self.timeline, model_output, sample, limit, self.result)
        else:
            outputs = self._step_tokens(stepping, model_output, sample, token_times)
        return DiffsampOutput(*outputs) if return_dict else outputs

    def _stepping_at(self, sample: Tensor, timestep: Timestep, generator: Generators, eta: float) -> Stepping:
        timeline, stepping = self.timeline, self._stepping
        if stepping is not None and stepping.index < timeline.steps:
            stepping.check(timeline, timestep)
            return stepping
        # A loop may run again without `set_timesteps`, as it can with DDIM.
        if stepping is not None and (timeline.steps == 1 or timeline.index_of(timestep) != 0):
            raise RuntimeError("the run is over; call set_timesteps to start another")
        plan = self.plan_for(sample, timestep, eta)
        keys = generator_keys(generator, sample) if plan.noisy else None
        self._stepping = Stepping(
            timeline, plan, self.model_prediction, self.limits_every_step, sample, timestep, keys
        )
        return self._stepping

    def _step_tokens(
        self, stepping: Stepping, output: Tensor, sample: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor]:
        """LTX's conditioned tokens join the run late, so they take Euler's steps. Its sign is the other."""
        index = self._step_index = stepping.index
        held = ~torch.isclose(times.float(), self.sigmas[index] * self.config.num_train_timesteps, rtol=1e-5)
        stepping.held_tokens = held if stepping.held_tokens is None else held | stepping.held_tokens
        plain = super().step(output, self.timesteps[index], sample, per_token_timesteps=times).prev_sample
        ours, denoised = stepping.advance(self.timeline, -output, sample, None, self.result)
        return torch.where(stepping.held_tokens[..., None], plain, ours), denoised


@cache
def _mixed(ours: type, replaced: str) -> type:
    """Pipelines check their scheduler's class and read its attributes. Saving records this name."""
    stock_class = stock.class_of(replaced)
    members = {"__module__": "diffsamp.diffusers", "_ours": ours, "_replaced": stock_class}
    return type(configs.NAME, (ours, stock_class), members)


def _blank(ours: type, replaced: str) -> Any:
    return object.__new__(_mixed(ours, replaced))


def _is_even_from_the_top(values: Any, count: int) -> bool:
    """Many flow pipelines pass such a grid whenever their user gives none."""
    times = listed(values)
    times = times / count if times[0] > 1 else times
    even = np.linspace(1, times[-1], len(times))
    return np.allclose(times, even, rtol=0, atol=2e-3) and times[-1] <= 1 / len(times) + 2e-3


def generator_keys(generator: Generators, sample: Tensor) -> Tensor | None:
    """Each sample's key. Without a generator, the engine takes it from the sample's first latent."""
    if generator is None:
        return None
    sources = generator if isinstance(generator, list) else [generator]
    each = len(sample) // len(sources)
    if each * len(sources) != len(sample):
        raise ValueError(f"got {len(sources)} generators for {len(sample)} samples")
    keys = [torch.randint(2**62, (each,), generator=source, device=source.device) for source in sources]
    return torch.cat(keys).to(sample.device)
