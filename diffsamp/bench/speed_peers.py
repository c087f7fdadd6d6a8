"""Peers that are only timed: ParaDiGMS, plain PyTorch loops and the stock pipeline."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from diffsamp.engine.precision import PRECISIONS
from diffsamp.evaluation.peers import Loop, NoisePredictor, make_scheduler, peer_loops, training_levels
from diffsamp.methods.grids import named_grid
from diffsamp.models.analytic import Analytic, GaussianMixture
from diffsamp.models.base import Model
from diffsamp.models.conditioning import expand, placed
from diffsamp.models.network import Network
from diffsamp.sampling import Result

PARADIGMS_TOLERANCE = 0.1  # the default of diffusers' pipeline


def paradigms_loop(
    model: Model,
    noise: Tensor,
    steps: int,
    processors: int,
    tolerance: float = PARADIGMS_TOLERANCE,
    **execution: Any,
) -> Loop:
    """Shih et al. 2023: sliding-window Picard iteration on diffusers' parallel DDIM scheduler."""
    scheduler = make_scheduler("DDIMParallelScheduler", model.schedule, clip_sample=False)
    scheduler.set_timesteps(steps)
    levels = torch.tensor(training_levels(model.schedule))[scheduler.timesteps]
    predict = NoisePredictor(model, levels, noise, execution)
    # A state has settled once it moves by less than the tolerance times the noise of its DDPM step.
    variances = torch.stack([scheduler._get_variance(timestep) for timestep in scheduler.timesteps])
    limits = (tolerance**2 * variances.roll(-1)).to(noise)
    scheduler.alphas_cumprod = scheduler.alphas_cumprod.to(noise)
    timesteps = scheduler.timesteps.to(noise.device)[:, None].repeat(1, len(noise))

    def loop() -> Result:
        states, first, rounds, evaluations = torch.stack([noise] * (steps + 1)), 0, 0, 0
        while first < steps:
            end = min(first + processors, steps)
            x = states[first:end]
            rows = (part.flatten(0, 1) for part in (predict(x, first), timesteps[first:end], x))
            swept = x[0] + (scheduler.batch_step_no_noise(*rows).view_as(x) - x).cumsum(0)
            moved = (swept - states[first + 1 : end + 1]).square().flatten(2).mean(2).amax(1)
            states[first + 1 : end + 1], states[end + 1 : end + 1 + processors] = swept, swept[-1]
            first += min(len(x), 1 + int((moved <= limits[first:end]).cumprod(0).sum()))
            rounds, evaluations = rounds + 1, evaluations + len(x)
        return Result(states[-1].clone(), rounds, evaluations, True, None, processors)

    return loop


def plain_loop(attention: bool, model: Model, noise: Tensor, steps: int, **execution: Any) -> Loop:
    """DDIM as one writes it in eager PyTorch, with a mixture's denoiser written out too."""
    levels = named_grid("log", model.schedule, steps).tolist()
    denoise: Callable[..., Tensor] = model.denoise
    if isinstance(model, GaussianMixture):
        parts = model.weights.log().to(noise), model.means.flatten(1).to(noise), model.variances.to(noise)
        denoise = partial(_by_attention if attention else _by_softmax, *parts)
    if attention and not (isinstance(model, GaussianMixture) and len(model.variances.unique()) == 1):
        raise ValueError("the attention loop needs a mixture whose components have one variance")

    def loop() -> Result:
        x = levels[0] * noise
        with torch.autocast(noise.device.type, PRECISIONS[execution["precision"]], lowered):
            for sigma, next_sigma in pairwise(levels):
                x = torch.lerp(denoise(x, sigma).to(x.dtype), x, next_sigma / sigma)
        return Result(x, steps, steps, True, None)

    lowered = execution["precision"] != "fp32" and not isinstance(model, Analytic)
    return loop


def _by_softmax(log_weights: Tensor, means: Tensor, variances: Tensor, x: Tensor, sigma: float) -> Tensor:
    flat, spread = x.flatten(1), variances + sigma**2
    logits = log_weights - 0.5 * (flat.shape[1] * spread.log() + torch.cdist(flat, means) ** 2 / spread)
    pull = logits.softmax(1) / spread
    return (sigma**2 * (pull @ means) + (pull @ variances)[:, None] * flat).view_as(x)


def _by_attention(log_weights: Tensor, means: Tensor, variances: Tensor, x: Tensor, sigma: float) -> Tensor:
    flat, spread = x.flatten(1), variances[0] + sigma**2
    bias = log_weights - 0.5 * torch.linalg.vector_norm(means, dim=1).square() / spread
    queries, keys = (flat / spread)[None, None], means[None, None]
    centre = torch.nn.functional.scaled_dot_product_attention(queries, keys, keys, bias[None], scale=1.0)[
        0, 0
    ]
    return torch.lerp(centre, flat, variances[0] / spread).view_as(x)


def stock_ddim(model: Model, noise: Tensor, steps: int, **execution: Any) -> Loop:
    """A policy's loop as it is usually written: diffusers' DDIM around an eager float32 network."""
    if not (isinstance(model, Network) and model.prediction == "epsilon" and model.guidance == 1):
        raise ValueError("stock DDIM's loop needs a network that predicts noise, without guidance")
    scheduler = make_scheduler("DDIMScheduler", model.schedule)
    scheduler.alphas_cumprod = scheduler.alphas_cumprod.float()
    conditioning = expand(placed(model.conditioning["conditional"], noise.device), len(noise))

    def loop() -> Result:
        scheduler.set_timesteps(steps)
        x = noise
        for timestep in scheduler.timesteps:
            output = model.fn(x, x.new_full(x.shape[:1], timestep), **conditioning)
            x = scheduler.step(output, timestep, x).prev_sample
        return Result(x, steps, steps, True, None)

    return loop


def stock_pipeline(model: Model, noise: Tensor, steps: int, **execution: Any) -> Loop:
    """diffusers' DDPMPipeline with DPM-Solver++, as installed: eager, in float32, and with its own noise."""
    from diffusers import DDPMPipeline, DPMSolverMultistepScheduler

    unet = getattr(getattr(model, "fn", None), "unet", None)
    if unet is None:
        raise ValueError("the stock pipeline needs a diffusers UNet")
    pipe = DDPMPipeline(unet, DPMSolverMultistepScheduler(use_exponential_sigmas=True))
    pipe.set_progress_bar_config(disable=True)

    def loop() -> Result:
        generator = torch.Generator(noise.device).manual_seed(0)
        pipe(len(noise), generator=generator, num_inference_steps=steps, output_type="np")
        return Result(noise[:0], steps, steps, True, None)

    return loop


def speed_peers() -> dict[str, Callable[..., Loop]]:
    """By name. Each takes (model, noise, steps=, precision=, compile=, graph=) and its own options."""
    return {
        **peer_loops(),
        "ParaDiGMS": paradigms_loop,
        "plain loop": partial(plain_loop, False),
        "attention loop": partial(plain_loop, True),
        "stock DDIM": stock_ddim,
        "stock pipeline": stock_pipeline,
    }
