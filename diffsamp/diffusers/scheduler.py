"""The engine's step-at-a-time form as a diffusers scheduler."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers
from diffusers.utils import BaseOutput
from torch import Tensor

from diffsamp.diffusers import stock
from diffsamp.diffusers.calls import current_call, guidance
from diffsamp.diffusers.timeline import Timeline
from diffsamp.engine import Stepper, bind
from diffsamp.methods import METHODS, RANDOM_METHODS
from diffsamp.models.base import per_row
from diffsamp.models.network import prediction_part
from diffsamp.plans import Plan, TablePlan
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import check_prediction, conversions, prediction_from_config, to_denoised
from diffsamp.support.devices import upload
from diffsamp.support.errors import check_choice, check_integer

VERSION = 1
CONFIG_DEFAULTS: dict[str, Any] = stock.KEYS_READ | {"stock_scheduler": None, "diffsamp_version": VERSION}
Generators = torch.Generator | list[torch.Generator] | None


@dataclass
class DiffsampOutput(BaseOutput):
    prev_sample: Tensor
    pred_original_sample: Tensor


class DiffsampScheduler(SchedulerMixin, ConfigMixin):
    """`pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, method=..., plan=...)`.

    Args:
        method: auto (the default), midpoint, paper, ddim, dpm++2m, unipc or ipndm.
        plan: a calibrated plan or the path of one, in place of `method`. It is saved with the config.
        segments, seed: for midpoint and paper. `seed` draws the timesteps, which a batch shares.
        keep_grid: use the config's own spacing in place of the method's.
        clip_every_step: apply `clip_sample` to each estimate of the data, not just to the result.
        integer_timesteps: for networks that look their time embedding up in a table.
        stock_config: the keys in `stock.KEYS_READ`, which mean what they do in diffusers' schedulers.
    """

    order = 1
    init_noise_sigma = 1.0
    _compatibles: ClassVar[list[str]] = [scheduler.name for scheduler in KarrasDiffusionSchedulers]

    def __init__(
        self,
        *,
        method: str | None = None,
        plan: TablePlan | dict[str, Any] | str | os.PathLike[str] | None = None,
        segments: int | None = None,
        seed: int = 0,
        keep_grid: bool = False,
        clip_every_step: bool = False,
        integer_timesteps: bool = False,
        **stock_config: Any,
    ):
        _refuse_unknown(stock_config.keys() - CONFIG_DEFAULTS.keys())
        config = CONFIG_DEFAULTS | stock_config
        diffsamp_version = config["diffsamp_version"]
        if diffsamp_version != VERSION:
            raise ValueError(
                f"the config's format version is {diffsamp_version!r}; this release reads {VERSION}"
            )
        check_choice("method", "auto" if method is None else method, METHODS)
        check_choice("time_shift_type", config["time_shift_type"], ("exponential", "linear"))
        if plan is not None and (method is not None or segments is not None or keep_grid):
            raise ValueError("the plan already sets the method and the grid")
        if segments is not None and method not in RANDOM_METHODS:
            raise ValueError(f"segments applies to the methods {' and '.join(RANDOM_METHODS)}")
        self.plan = None if plan is None else _opened(plan)
        flow = config["use_flow_sigmas"] or config["use_dynamic_shifting"] or config["shift"] != 1
        config["shift"] = config["flow_shift"] = config[
            "flow_shift" if config["use_flow_sigmas"] else "shift"
        ]
        config["prediction_type"] = config["prediction_type"] or ("flow_prediction" if flow else "epsilon")
        self.register_to_config(
            **config,
            method=method,
            plan=self.plan and self.plan.to_record(),
            segments=segments,
            seed=seed,
            keep_grid=keep_grid,
            clip_every_step=clip_every_step,
            integer_timesteps=integer_timesteps,
        )
        self._trained = NoiseSchedule.from_config(self.config)
        self._schedules: dict[tuple[float, torch.dtype | None], NoiseSchedule] = {}
        self._forget_run()
        self._prediction = prediction_from_config(self.config.prediction_type, self.schedule)
        check_prediction(self._prediction, self.schedule)
        if self.plan is not None and not config["use_dynamic_shifting"]:
            self.plan.check_fits(self.schedule, None, None)
        self.timesteps = torch.arange(config["num_train_timesteps"] - 1, -1, -1.0)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any
    ) -> Any:
        """Unlike diffusers' own, this reads the values that the source left at its defaults too."""
        ours = CONFIG_DEFAULTS | stock.defaults(cls)
        is_ours = "diffsamp_version" in config and config.get("_class_name", cls.__name__) == cls.__name__
        full = dict(config) if is_ours else stock.spelled_out(config)
        unused = {key: options.pop(key) for key in list(options) if key not in ours and key not in full}
        if not return_unused_kwargs:
            _refuse_unknown(unused)
        if options.get("plan") is not None:
            full |= {"method": None, "segments": None, "keep_grid": False}
        elif options.get("method") is not None:
            full |= {"plan": None, "segments": None}
        for name in options.keys() & {"shift", "flow_shift"}:
            full["shift"] = full["flow_shift"] = options[name]
        full |= options
        stock.check_supported(full)
        scheduler = cls(**{key: full.get(key, default) for key, default in ours.items()})
        # Pipelines read the other keys, and the next scheduler must see which ones nobody chose.
        kept = {key: value for key, value in full.items() if key not in ours and key in {*config, *options}}
        unchosen = {*kept.pop("_use_default_values", ()), *(ours.keys() - config.keys())} - options.keys()
        kept |= {"_class_name": cls.__name__} if "_class_name" in kept else {}
        scheduler.register_to_config(
            **kept, **({"_use_default_values": sorted(unchosen)} if unchosen else {})
        )
        return (scheduler, unused) if return_unused_kwargs else scheduler

    def _forget_run(self) -> None:
        self.num_inference_steps: int | None = None
        self._timeline: Timeline | None = None
        self._run: Stepper | None = None
        self._rounded_off: Tensor | None = None

    @property
    def _current(self) -> Timeline:
        if self._timeline is None:
            raise RuntimeError("call set_timesteps first")
        return self._timeline

    @property
    def schedule(self) -> NoiseSchedule:
        return self._trained if self._timeline is None else self._timeline.schedule

    @property
    def step_index(self) -> int | None:
        return None if self._run is None else (self._current.first or 0) + self._run.position

    @property
    def alphas_cumprod(self) -> Tensor:
        return (1 / (1 + torch.from_numpy(self._trained.sigmas) ** 2)).float()  # type: ignore[attr-defined]

    @property
    def betas(self) -> Tensor:
        return 1 - self.alphas_cumprod / torch.cat([torch.ones(1), self.alphas_cumprod[:-1]])

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def set_begin_index(self, begin_index: int = 0) -> None:
        self._current.begin_index = check_integer("begin_index", begin_index, 0)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """Start afresh. Diffusion `sigmas` end with the final level; flow `sigmas` are unshifted times."""
        self._forget_run()
        config, plan, steps = self.config, self.plan, num_inference_steps
        schedule_for = partial(self._schedule_for, mu)
        schedule = schedule_for(None)
        given = stock.given_grid(config, schedule, timesteps, sigmas, mu)
        if given is not None:
            steps = len(given) - 1
        else:
            steps = check_integer("num_inference_steps", plan.rounds if plan and steps is None else steps)
        if plan is not None:
            if steps != plan.rounds:
                raise ValueError(
                    f"the plan makes {plan.rounds} calls; pass num_inference_steps={plan.rounds}"
                )
            # Flux passes these sigmas whenever its user gives none.
            if given is not None and not np.array_equal(np.array(sigmas), np.linspace(1, 1 / steps, steps)):
                raise ValueError("the plan has its own grid; leave out sigmas and timesteps")
            plan.check_fits(schedule, None, None)
            given = None
        elif given is None and (config.keep_grid or config.shift_terminal):
            given = stock.stock_grid(config, schedule, steps, mu)
        self._timeline = timeline = Timeline(config, schedule_for, steps, given, plan, mu, device)
        self.num_inference_steps, self.timesteps, self.sigmas = steps, timeline.timesteps, timeline.sigmas

    def _schedule_for(self, mu: float | None, dtype: torch.dtype | None) -> NoiseSchedule:
        """The schedule as a model with such latents sees it. Plans are cached by it, so it is kept."""
        config, schedule, shift = self.config, self._trained, self.config.shift
        if config.use_dynamic_shifting:
            if mu is None:
                raise ValueError("this config has use_dynamic_shifting, so set_timesteps needs mu")
            shift = math.exp(mu) if config.time_shift_type == "exponential" else mu
        coarse = dtype if schedule.kind == "flow" and dtype in (torch.float16, torch.bfloat16) else None
        if (shift, coarse) not in self._schedules:
            if schedule.kind == "flow":
                schedule = NoiseSchedule.flow(shift, config.num_train_timesteps)
            if coarse or config.integer_timesteps:
                schedule = schedule.rounded(partial(_cast_time, coarse) if coarse else torch.round)
            self._schedules[shift, coarse] = schedule
        return self._schedules[shift, coarse]

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Before the first step, this also moves the start of the run to the stock scheduler's level."""
        times = torch.as_tensor(timesteps).flatten()
        if not len(times):  # a strength so small that no step is left
            return original_samples
        if self.num_inference_steps and self._run is None and not times.is_meta:
            times = self._current.noising_times(times.cpu().float(), original_samples.dtype)
        sigma = self.schedule.sigma(times.float())
        alpha = self.schedule.alpha(sigma)
        data, spread = (per_row(upload(weight, noise.device), noise) for weight in (alpha, alpha * sigma))
        return (data * original_samples + spread * noise).to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """Flow pipelines' name for `add_noise`."""
        return self.add_noise(sample, noise, timestep)

    def plan_for(self, sample: Tensor, timestep: Tensor | float | None = None) -> Plan:
        """The plan of a run that starts with `sample`. It settles `schedule` too."""
        plan = self._current.plan_from(timestep, sample.dtype)
        if plan.fitted_for is not None:
            call = current_call()
            plan.check_fits(
                self.schedule, tuple(sample.shape[1:]), guidance(call["self"], call) if call else None
            )
        return plan

    @property
    def limits_every_step(self) -> bool:
        return self.config.thresholding or (self.config.clip_sample and self.config.clip_every_step)

    @property
    def prediction(self) -> str:
        """What `engine_output` returns."""
        return "sample" if self.limits_every_step else self._prediction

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
        return self._limited(samples) if clips and self._current.levels[-1] == 0 else samples

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: Generators = None,
        return_dict: bool = True,
    ) -> DiffsampOutput | tuple[Tensor, Tensor]:
        """One round. Steps are counted, so only the first reads `timestep`. No gradient flows through."""
        refuse_eta(eta)
        run = self._run or self._start(sample.detach(), timestep, generator)
        if run.done:
            raise RuntimeError("the run is over; call set_timesteps to start another")
        x = sample.detach().to(run.dtype)
        output = prediction_part(model_output, sample).detach().to(x.dtype)
        if self._rounded_off is not None:
            x = self._rounded_off.add_(x)
        from_input, from_output = self._to_data[run.position]
        denoised = (x * from_input).add_(output, alpha=from_output)
        if self.limits_every_step:
            output = denoised = self._limited(denoised)
        run.replace_inputs(x)
        run.advance(output)
        state = self.result(run.samples) if run.done else run.samples
        outputs = state.to(sample.dtype), denoised.to(sample.dtype)
        # Half-precision latents get back what they lose here, so rounding does not add up over the steps.
        self._rounded_off = None if sample.dtype == state.dtype else state - outputs[0]
        return DiffsampOutput(*outputs) if return_dict else outputs

    def _start(self, sample: Tensor, timestep: Tensor | float, generator: Generators) -> Stepper:
        plan = self.plan_for(sample, timestep)
        if plan.processors > 1:
            raise ValueError(
                f"this plan evaluates {plan.processors} noise levels at once; call the pipeline through "
                "diffsamp.diffusers.parallel"
            )
        sigma = torch.from_numpy(self._current.levels[self._current.first : -1])
        weights = conversions(self._prediction, sigma, self.schedule.alpha(sigma))[0]
        self._to_data = torch.stack([torch.zeros_like(sigma) + weight for weight in weights], 1).tolist()
        keys = generator_keys(generator, sample) if plan.noisy else None
        self._run = Stepper(bind(plan, self.schedule, self.prediction), sample, keys, scaled=True)
        return self._run


def _refuse_unknown(names: Collection[str]) -> None:
    if names:
        raise TypeError(f"DiffsampScheduler has no option {', '.join(map(repr, names))}")


def refuse_eta(eta: float) -> None:
    if eta:
        raise ValueError("eta is not supported; for fresh noise use method='midpoint' with segments")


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


def _opened(plan: Any) -> TablePlan:
    if isinstance(plan, TablePlan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    try:
        return TablePlan.from_record(plan)
    except ValueError as error:
        raise ValueError(f"the scheduler's plan is not usable: {error}") from error


def _cast_time(dtype: torch.dtype, time: Tensor) -> Tensor:
    """Flux's arithmetic on its timestep. Its results survive a plain cast too, so they suit any pipeline."""
    return (time.to(dtype) / 1000 * 1000).to(time.dtype)
