"""A sampler in k-diffusion's convention. It does not import k-diffusion."""

from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import trange

from diffsamp.engine import Stepper, bind
from diffsamp.engine.run import check_state
from diffsamp.methods import drop_in_method, make_plan
from diffsamp.methods.inverse import inverse_on
from diffsamp.methods.registry import STOCHASTIC_METHODS
from diffsamp.plans import Plan
from diffsamp.plans.signature import traits_of
from diffsamp.schedules import PURE_NOISE, EDMSchedule, NoiseSchedule
from diffsamp.support.devices import upload
from diffsamp.support.seeds import resolve_seed, sample_keys

NoiseSampler = Callable[[Tensor, Tensor], Tensor]


@lru_cache(maxsize=8)
def plain_schedule(lowest: float, highest: float) -> NoiseSchedule:
    """For a denoiser of data + σ·noise. It is kept, since its plans are cached on it."""
    return EDMSchedule(min(lowest, highest / 2), highest, bounded=False)


@torch.no_grad()
def sample_diffsamp(
    model: Callable[..., Tensor],
    x: Tensor,
    sigmas: Tensor,
    extra_args: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], None] | None = None,
    disable: bool | None = None,
    noise_sampler: NoiseSampler | None = None,
    *,
    method: str | None = None,
    segments: int | None = None,
    eta: float | None = None,
    s_noise: float = 1.0,
    seed: int | None = None,
    plan: Plan | None = None,
    schedule: NoiseSchedule | None = None,
) -> Tensor:
    """Take `x` from `sigmas[0]` to `sigmas[-1]`, with one call of the denoiser `model` for each interval.

    Rising `sigmas` invert: they take data, or a state, to the state that leads to it.

    Args:
        method: auto, ddim, dpm++2m, unipc or ipndm, which call the model at `sigmas`; or midpoint, which
            takes from them their range and number. By default auto, but up to 8 calls Euler's method,
            since the model may be distilled for those.
        eta, s_noise: for sde, which `eta` alone also selects: how much fresh noise, and a factor on it.
            It asks a `noise_sampler` for several short pieces of each step.
        segments: for midpoint.
        seed: of fresh noise. Without it or a `noise_sampler`, each row's noise follows from `x`.
        plan: a calibrated plan, in place of `method`; `sigmas` must be its `levels()`.
        schedule: for a model of another convention, such as `NoiseSchedule.flow()`; `sigmas` are its times.
    """
    check_state(x, "x")
    times = torch.as_tensor(sigmas).detach().cpu().double()
    if len(times) < 2:
        return x
    levels = (times if schedule is None else schedule.sigma(times)).numpy().clip(max=PURE_NOISE)
    rising = levels[0] < levels[-1]
    falling = levels[::-1] if rising else levels
    if not (falling[:-1] > 0).all() or (np.diff(falling) > 0).any():
        raise ValueError("sigmas must descend or rise all the way, and only the lowest may be zero")
    schedule = schedule or plain_schedule(float(falling[:-1].min()), float(levels.max()))
    seed = (extra_args or {}).get("seed") if seed is None else seed
    if rising:
        if plan is not None or segments or eta or method in STOCHASTIC_METHODS:
            raise ValueError(
                "rising sigmas invert a run, and a stochastic method or a plan cannot be inverted"
            )
        plan = inverse_on(levels, schedule, method or drop_in_method(len(levels) - 1))
        x = x * float(torch.div(*schedule.alpha(torch.tensor([plan.levels()[0], levels[0]]))))
    elif plan is None:
        options: dict[str, Any] = {
            name: value for name, value in {"segments": segments, "eta": eta}.items() if value is not None
        }
        method = method or ("sde" if eta is not None else drop_in_method(len(levels) - 1))
        plan = make_plan(schedule, method, sigmas=levels, schedule_seed=seed or 0, **options)
    elif method is not None or segments is not None or eta is not None:
        raise ValueError("the plan already sets the method")
    else:
        _check_grid(plan, schedule, times)
    keys = (
        None if seed is None or not plan.noisy else sample_keys(resolve_seed(seed), range(len(x)), x.device)
    )
    run = Stepper(bind(plan, schedule, "sample"), x, keys, scaled=True, input_dtype=x.dtype)
    called_at = schedule.seen_time(torch.from_numpy(plan.levels()))
    extra_args = _listing(extra_args or {}, called_at)
    fresh = noise_sampler and _from_sampler(noise_sampler, plan, schedule, run.time)
    for index in trange(plan.rounds, disable=disable):
        x, sigma, noise = run.x, run.time, None
        denoised = model(x, sigma, **extra_args)
        if callback is not None:
            callback({"x": x, "i": index, "sigma": sigma[0], "sigma_hat": sigma[0], "denoised": denoised})
        if fresh is not None and index in plan.noisy:
            noise = fresh(index)
        if s_noise != 1 and index in plan.noisy:
            noise = s_noise * (run.fresh_noise() if noise is None else noise)
        run.advance(denoised, noise)
    if plan.signature is not None:
        plan.signature.check(traits_of(run.trail()))
    return run.samples.to(x.dtype)


def _from_sampler(
    noise_sampler: NoiseSampler, plan: Plan, schedule: NoiseSchedule, like: Tensor
) -> Callable[[int], Tensor]:
    """Each round's unit noise. The sampler is asked once for each piece of the plan's path, in order."""
    path, draws = plan.path, dict[int, Tensor]()
    levels = torch.from_numpy(plan.levels() if path is None else path.levels)
    times = upload(schedule.time(levels), like.device, like.dtype)

    def of_round(index: int) -> Tensor:
        nonlocal draws
        # The higher level first, as in any step: Brownian samplers sign their noise by the order.
        if path is None:
            return noise_sampler(times[index + 1], times[index])
        blend = path.blends[index]
        draws = {
            piece: draws[piece] if piece in draws else noise_sampler(times[piece], times[piece + 1])
            for piece in blend.pieces
        }
        return reduce(torch.add, map(torch.mul, draws.values(), blend.weights))

    return of_round


def _listing(extra_args: Mapping[str, Any], sigmas: Tensor) -> Mapping[str, Any]:
    """ComfyUI looks each call's level up in a list that it passes, so that must hold the levels as moved."""
    options = extra_args.get("model_options", {})
    listed = options.get("transformer_options", {}).get("sample_sigmas")
    if listed is None or (
        listed.shape == sigmas.shape and torch.allclose(listed.cpu().double(), sigmas, rtol=1e-5)
    ):
        return extra_args
    inner = options["transformer_options"] | {"sample_sigmas": sigmas.to(listed)}
    return {**extra_args, "model_options": options | {"transformer_options": inner}}


def _check_grid(plan: Plan, schedule: NoiseSchedule, times: Tensor) -> None:
    if plan.processors > 1:
        raise ValueError(f"this plan evaluates {plan.processors} noise levels at once; use diffsamp.sample")
    own = schedule.time(torch.from_numpy(plan.levels()))
    if own.shape != times.shape or not np.allclose(own, times, rtol=1e-4, atol=0):
        raise ValueError("a plan runs on its own sigmas only, and these differ from them")
