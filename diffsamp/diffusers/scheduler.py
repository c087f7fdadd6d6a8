"""The engine's step-at-a-time form as a diffusers scheduler."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers
from diffusers.utils import BaseOutput
from torch import Tensor

from diffsamp.diffusers import stock
from diffsamp.diffusers.calls import current_call, guidance
from diffsamp.engine import Stepper
from diffsamp.engine.coefficients import state_dtype
from diffsamp.errors import check_choice, check_integer, check_positive
from diffsamp.methods import METHODS, RANDOM_METHODS, make_plan
from diffsamp.methods.grids import restarted
from diffsamp.methods.randomized import SegmentedPlan
from diffsamp.models.base import per_row
from diffsamp.models.network import prediction_part
from diffsamp.plan_files import from_record, to_record
from diffsamp.plans import Plan, TablePlan
from diffsamp.predictions import check_prediction, conversions, prediction_from_config
from diffsamp.schedules import NoiseSchedule

VERSION = 1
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

    The other arguments mean what they do in diffusers' schedulers.
    """

    order = 1
    init_noise_sigma = 1.0
    _compatibles: ClassVar[list[str]] = [scheduler.name for scheduler in KarrasDiffusionSchedulers]

    @register_to_config
    def __init__(
        self,
        num_train_timesteps: int = 1000,
        beta_start: float = 0.0001,
        beta_end: float = 0.02,
        beta_schedule: str = "linear",
        trained_betas: Sequence[float] | np.ndarray | None = None,
        rescale_betas_zero_snr: bool = False,
        prediction_type: str | None = None,
        clip_sample: bool = False,
        clip_sample_range: float = 1.0,
        thresholding: bool = False,
        dynamic_thresholding_ratio: float = 0.995,
        sample_max_value: float = 1.0,
        timestep_spacing: str = "linspace",
        steps_offset: int = 0,
        use_karras_sigmas: bool = False,
        use_exponential_sigmas: bool = False,
        use_beta_sigmas: bool = False,
        final_sigmas_type: str = "zero",
        set_alpha_to_one: bool = True,
        shift: float = 1.0,
        use_flow_sigmas: bool = False,
        flow_shift: float = 1.0,
        use_dynamic_shifting: bool = False,
        time_shift_type: str = "exponential",
        shift_terminal: float | None = None,
        method: str | None = None,
        plan: TablePlan | dict[str, Any] | str | os.PathLike[str] | None = None,
        segments: int | None = None,
        seed: int = 0,
        keep_grid: bool = False,
        clip_every_step: bool = False,
        integer_timesteps: bool = False,
        stock_scheduler: str | None = None,
        diffsamp_version: int = VERSION,
    ):
        if diffsamp_version != VERSION:
            raise ValueError(
                f"the config's format version is {diffsamp_version!r}; this release reads {VERSION}"
            )
        check_choice("method", "auto" if method is None else method, METHODS)
        check_choice("time_shift_type", time_shift_type, ("exponential", "linear"))
        if plan is not None and (method is not None or segments is not None or keep_grid):
            raise ValueError("the plan already sets the method and the grid")
        if segments is not None and method not in RANDOM_METHODS:
            raise ValueError(f"segments applies to the methods {' and '.join(RANDOM_METHODS)}")
        self.plan = None if plan is None else _opened(plan)
        flow = use_flow_sigmas or use_dynamic_shifting or shift != 1
        shift = flow_shift if use_flow_sigmas else shift
        self.register_to_config(
            plan=self.plan and to_record(self.plan),
            prediction_type=prediction_type or ("flow_prediction" if flow else "epsilon"),
            shift=shift,
            flow_shift=shift,
        )
        self._trained = self.schedule = NoiseSchedule.from_config(self.config)
        self._schedules: dict[tuple[float, torch.dtype | None], NoiseSchedule] = {}
        self._prediction = prediction_from_config(self.config.prediction_type, self.schedule)
        check_prediction(self._prediction, self.schedule)
        if self.plan is not None and not use_dynamic_shifting:
            self.plan.check_fits(self.schedule, None, None)
        self.timesteps = torch.arange(num_train_timesteps - 1, -1, -1.0)
        self.num_inference_steps: int | None = None
        self._forget_run()

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any
    ) -> Any:
        """Unlike diffusers' own, this reads the values that the source left at its defaults too."""
        ours = stock.defaults(cls)
        full = (
            dict(config) if "diffsamp_version" in config and _is_ours(config) else stock.spelled_out(config)
        )
        unused = {key: options.pop(key) for key in list(options) if key not in ours and key not in full}
        if unused and not return_unused_kwargs:
            raise TypeError(f"DiffsampScheduler has no option {', '.join(map(repr, unused))}")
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
        self.begin_index: int | None = None
        self._first: int | None = None  # where the run starts, once that is settled
        self._moved: tuple[float, float] | None = None  # that timestep, before and after `add_noise`
        self._run: Stepper | None = None

    @property
    def step_index(self) -> int | None:
        return None if self._run is None else (self._first or 0) + self._run.position

    @property
    def alphas_cumprod(self) -> Tensor:
        return (1 / (1 + torch.from_numpy(self._trained.sigmas) ** 2)).float()  # type: ignore[attr-defined]

    @property
    def betas(self) -> Tensor:
        return 1 - self.alphas_cumprod / torch.cat([torch.ones(1), self.alphas_cumprod[:-1]])

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def set_begin_index(self, begin_index: int = 0) -> None:
        self.begin_index = check_integer("begin_index", begin_index, 0)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """Start afresh. Diffusion `sigmas` end with the final level; flow `sigmas` are unshifted times."""
        config, steps = self.config, num_inference_steps
        self._forget_run()
        self.num_inference_steps, self._mu, self._given = None, mu, None
        if config.use_dynamic_shifting and mu is None:
            raise ValueError("this config has use_dynamic_shifting, so set_timesteps needs mu")
        self.schedule = schedule = self._schedule_for(None)
        if timesteps is not None and sigmas is not None:
            raise ValueError("give timesteps or sigmas, not both")
        if timesteps is not None:
            self._given = np.append(schedule.sigma(_on_host(timesteps)).numpy(), 0.0)
        elif sigmas is not None and schedule.kind == "flow":
            self._given = stock.shifted_grid(config, schedule, sigmas, mu)
        elif sigmas is not None:
            self._given = _on_host(sigmas if len(sigmas) else [0]).numpy()
        else:
            steps = check_integer(
                "num_inference_steps", self.plan.rounds if self.plan and not steps else steps
            )
            if self.plan is None and (config.keep_grid or config.shift_terminal):
                self._given = stock.stock_grid(config, schedule, steps, mu)
        self._steps = steps = int(steps or 0) if self._given is None else len(self._given) - 1
        if self.plan is not None:
            self._check_plan_request(self.plan, sigmas)
        self._levels = self._whole_plan().levels() if steps else np.zeros(1)
        dtype = torch.int64 if config.integer_timesteps else torch.float32
        self.timesteps = self._timesteps = torch.empty(steps, dtype=dtype, device=device)
        self._publish()
        self.num_inference_steps = steps

    def _check_plan_request(self, plan: Plan, sigmas: Sequence[float] | None) -> None:
        steps = self._steps
        if steps != plan.rounds:
            raise ValueError(f"the plan makes {plan.rounds} calls; pass num_inference_steps={plan.rounds}")
        # Flux passes these whenever its user gives none.
        routine = sigmas is not None and np.array_equal(sigmas, np.linspace(1, 1 / steps, steps))
        if self._given is not None and not routine:
            raise ValueError("the plan has its own grid; leave out sigmas and timesteps")
        self._given = None
        plan.check_fits(self.schedule, None, None)

    def _schedule_for(self, dtype: torch.dtype | None) -> NoiseSchedule:
        """The schedule as a model with such latents sees it. Plans are cached by it, so it is kept."""
        config, schedule, shift = self.config, self._trained, self.config.shift
        if config.use_dynamic_shifting and self._mu is not None:
            shift = math.exp(self._mu) if config.time_shift_type == "exponential" else self._mu
        coarse = dtype if schedule.kind == "flow" and dtype in (torch.float16, torch.bfloat16) else None
        if (shift, coarse) not in self._schedules:
            if schedule.kind == "flow":
                schedule = NoiseSchedule.flow(check_positive("the shift", shift), config.num_train_timesteps)
            if coarse or config.integer_timesteps:
                schedule = schedule.rounded(partial(_cast_time, coarse) if coarse else torch.round)
            self._schedules[shift, coarse] = schedule
        return self._schedules[shift, coarse]

    def _method_plan(self, levels: np.ndarray | None) -> Plan:
        config = self.config
        options = {} if config.segments is None else {"segments": config.segments}
        steps, method = self._steps if levels is None else None, config.method or "auto"
        return make_plan(self.schedule, method, steps, sigmas=levels, schedule_seed=config.seed, **options)

    def _whole_plan(self) -> Plan:
        return self.plan or self._method_plan(self._given)

    def _publish(self) -> None:
        """Write in place: by now the pipeline may hold slices of `timesteps`."""
        levels = torch.from_numpy(self._levels)
        times = self.schedule.seen_time(levels[:-1])
        self._times = times.to(self._timesteps.dtype)
        self._timesteps.copy_(self._times, non_blocking=True)
        self.sigmas = (levels / (1 + levels) if self.schedule.kind == "flow" else levels).float()

    def _index_of(self, timestep: Tensor | float | None) -> int:
        if self.begin_index is not None:
            return self.begin_index
        if timestep is None or (isinstance(timestep, Tensor) and timestep.is_meta):
            return self._first or 0
        distance = (self._times - _on_host(timestep).flatten()[0]).abs()
        if distance.min() > 0.004 * self.config.num_train_timesteps:  # bf16 moves a timestep this far
            raise ValueError(f"timestep {timestep} is not one of those that set_timesteps chose")
        known = self._first is not None and distance[self._first] == distance.min()
        return (self._first or 0) if known else int(distance.argmin())

    def _settle(self, first: int, dtype: torch.dtype, noised: bool) -> None:
        """Plan the run from index `first`, for latents that `add_noise` made or that are already there."""
        self.schedule = self._schedule_for(dtype)
        plan = self._whole_plan()
        levels = self._levels if self._moved else plan.levels()
        if first and plan.noisy:
            raise ValueError("a run with several segments raises the noise again, so it cannot start midway")
        if first and self.plan is not None:
            if plan.processors > 1:
                raise ValueError("a parallel plan starts from pure noise, so it cannot start midway")
            warnings.warn("the plan starts from pure noise, so this partial run uses 'auto'", stacklevel=2)
        stop = self._hand_over(levels) if noised else None
        random = isinstance(plan, SegmentedPlan)
        if noised and not plan.noisy and (first or self.plan is None) and not (random and stop):
            levels = self._given if self._given is not None else self._from_stock_level(levels, first, stop)
            plan = self._method_plan(levels[first:])
        elif isinstance(plan, SegmentedPlan) and not self._moved:
            plan = plan.from_round(first)
        elif first or self._moved:
            plan = self._method_plan(levels[first:])
        self._first, self._remaining = first, plan
        self._levels = np.append(levels[:first], plan.levels())
        self._publish()

    def _from_stock_level(self, levels: np.ndarray, first: int, stop: int | None) -> np.ndarray:
        """Strength is an index into the stock grid. Nodes from `stop` on are a refiner's, and stay."""
        arguments = self.config, self.schedule, self._steps, self._mu
        known, end = stock.stock_levels(*arguments), self._steps if stop is None else stop
        if stop is not None and (stop - first < 2 or known[first] <= levels[stop - 1]):
            return levels
        nodes = restarted(levels[:end], known[first], end - first, self.schedule)
        return np.concatenate([known[:first], nodes, levels[end:]])

    def _hand_over(self, levels: np.ndarray) -> int | None:
        """The index at which a refiner will take over, if one will."""
        end = current_call().get("denoising_end")
        if not isinstance(end, float) or not 0 < end < 1:
            return None
        cutoff = round(self.config.num_train_timesteps * (1 - end))
        return int((self.schedule.seen_time(torch.from_numpy(levels[:-1])).float() >= cutoff).sum())

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Before the first step, this also moves the start of the run to the stock scheduler's level."""
        times = torch.as_tensor(timesteps).flatten()
        if not len(times):  # a strength so small that no step is left
            return original_samples
        if self.num_inference_steps and self._run is None and not times.is_meta:
            times = self._start_times(times.cpu().float(), original_samples.dtype)
        sigma = self.schedule.sigma(times.float())
        alpha = self.schedule.alpha(sigma)
        data, spread = (
            per_row(weight.to(noise.device, non_blocking=True), noise) for weight in (alpha, alpha * sigma)
        )
        return (data * original_samples + spread * noise).to(original_samples.dtype)

    def _start_times(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        matches = (self._times[:, None] == times).all(1).nonzero().flatten().tolist()
        if self._first is None and matches and self.begin_index in (None, *matches):
            first, before = self.begin_index or matches[0], float(times[0])
            self._settle(first, dtype, noised=True)
            self._moved = before, float(self._times[first])
            return torch.full_like(times, self._moved[1])
        return times if self._moved is None else torch.where(times == self._moved[0], self._moved[1], times)

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """Flow pipelines' name for `add_noise`."""
        return self.add_noise(sample, noise, timestep)

    def plan_for(self, sample: Tensor, timestep: Tensor | float | None = None) -> Plan:
        """The plan of a run that starts with `sample`. It settles `schedule` too."""
        if not self.num_inference_steps:
            raise RuntimeError("there are no steps to take; call set_timesteps first")
        first = check_integer("begin_index", self._index_of(timestep), 0, self._steps - 1)
        if first != self._first:
            self._settle(first, sample.dtype, noised=False)
        if self._remaining.fitted_for is not None:
            call = current_call()
            scale = guidance(call["self"], call) if call else None
            self._remaining.check_fits(self.schedule, tuple(sample.shape[1:]), scale)
        return self._remaining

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
        from_input, from_output = conversions(self._prediction, sigma, self.schedule.alpha(sigma))[0]
        return self._limited(from_input * x + from_output * output)

    def result(self, samples: Tensor) -> Tensor:
        """A finished run's samples, within the config's range."""
        clips = self.config.clip_sample and not self.config.thresholding
        return self._limited(samples) if clips and self._levels[-1] == 0 else samples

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
        x, output = sample.detach(), prediction_part(model_output, sample).detach()
        if x.dtype != state_dtype(x):  # keep the state's precision wherever the pipeline changed nothing
            x = torch.where(run.samples.to(x.dtype) == x, run.samples, x)
        from_input, from_output = self._to_data[run.position]
        denoised = (x * from_input).add_(output, alpha=from_output)
        if self.limits_every_step:
            output = denoised = self._limited(denoised)
        run.advance(output, x)
        state = self.result(run.samples) if run.done else run.samples
        outputs = state.to(sample.dtype), denoised.to(sample.dtype)
        return DiffsampOutput(*outputs) if return_dict else outputs

    def _start(self, sample: Tensor, timestep: Tensor | float, generator: Generators) -> Stepper:
        plan = self.plan_for(sample, timestep)
        if plan.processors > 1:
            raise ValueError(
                f"this plan evaluates {plan.processors} noise levels at once; call the pipeline through "
                "diffsamp.diffusers.parallel"
            )
        sigma = torch.from_numpy(self._levels[self._first : -1])
        weights = conversions(self._prediction, sigma, self.schedule.alpha(sigma))[0]
        self._to_data = torch.stack([torch.zeros_like(sigma) + weight for weight in weights], 1).tolist()
        keys = generator_keys(generator, sample) if plan.noisy else None
        self._run = Stepper(plan, self.schedule, self.prediction, sample, keys, scaled=True)
        return self._run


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


def _is_ours(config: Mapping[str, Any]) -> bool:
    return config.get("_class_name") not in stock.GRID_OF


def _opened(plan: Any) -> TablePlan:
    if isinstance(plan, TablePlan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    try:
        return from_record(plan)
    except ValueError as error:
        raise ValueError(f"the scheduler's plan is not usable: {error}") from error


def _on_host(values: Any) -> Tensor:
    return (
        values.detach().cpu().double()
        if isinstance(values, Tensor)
        else torch.tensor(np.array(values, float))
    )


def _cast_time(dtype: torch.dtype, time: Tensor) -> Tensor:
    """Flux's arithmetic on its timestep. Its results survive a plain cast too, so they suit any pipeline."""
    return (time.to(dtype) / 1000 * 1000).to(time.dtype)
