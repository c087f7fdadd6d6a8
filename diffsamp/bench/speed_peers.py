"""The peers as loops to time. All that can be done ahead is, so that only their own work counts."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from diffsamp.bench.peers import make_scheduler, peers, run_ipndm, training_levels
from diffsamp.engine import graphs
from diffsamp.engine.driver import PRECISIONS, Driver
from diffsamp.methods.grids import named_grid
from diffsamp.models.analytic import Analytic, GaussianMixture
from diffsamp.models.base import Model
from diffsamp.models.conditioning import select
from diffsamp.predictions import conversions
from diffsamp.sampling import Result, sample

Loop = Callable[[], Result]
PARADIGMS_TOLERANCE = 0.1  # the default of diffusers' pipeline


class NoisePredictor:
    """The model at the `levels` of a variance-preserving sampler, with our precision, compiler and graphs."""

    def __init__(self, model: Model, levels: Tensor, noise: Tensor, execution: dict[str, Any]):
        self.driver = Driver(model, 2**62, **execution)
        self.conditioning = select(model.conditioning, slice(None), noise.device)
        self.native = model.schedule.kind == "vp" and model.prediction == "epsilon"
        sigma = levels.double().clamp(min=model.schedule.sigma_min)
        alpha = model.schedule.alpha(sigma)
        columns = (alpha * (1 + sigma**2).sqrt(), *conversions(model.prediction, sigma, alpha)[1])
        shape = -1, *[1] * noise.ndim
        self.weights = [(column + 0 * sigma).to(noise).view(shape) for column in columns]
        self.times = model.schedule.seen_time(sigma).to(noise)[:, None].repeat(1, len(noise))
        self.captured: dict[int, tuple[Tensor, Tensor, list[Tensor], Callable[[], None]]] = {}

    def __call__(self, x: Tensor, first: int) -> Tensor:
        """For inputs (node, sample, ...) at consecutive levels from `first`."""
        nodes = slice(first, first + len(x))
        call = (
            self._replayed
            if self.driver.graph
            else partial(self.driver.evaluate, conditioning=self.conditioning)
        )
        if self.native:
            return call(x, self.times[nodes])
        scale, from_input, from_output = (weight[nodes] for weight in self.weights)
        x = scale * x
        return torch.addcmul(from_input * x, from_output, call(x, self.times[nodes]))

    def _replayed(self, x: Tensor, time: Tensor) -> Tensor:
        if len(x) not in self.captured:
            inputs, latest = (x.clone(), time.clone()), [x]

            def work() -> None:
                latest[0] = self.driver.evaluate(*inputs, self.conditioning)

            self.captured[len(x)] = *inputs, latest, graphs.capture(work, x.device)
        fixed_x, fixed_time, outputs, replay = self.captured[len(x)]
        fixed_x.copy_(x)
        fixed_time.copy_(time)
        replay()
        return outputs[0]


def scheduler_loop(
    name: str, options: dict[str, Any], model: Model, noise: Tensor, steps: int, **execution: Any
) -> Loop:
    scheduler = make_scheduler(name, model.schedule, **options)
    scheduler.set_timesteps(steps)
    multistep = hasattr(scheduler, "set_begin_index")
    levels = (
        scheduler.sigmas if multistep else torch.tensor(training_levels(model.schedule))[scheduler.timesteps]
    )
    predict = NoisePredictor(model, levels, noise, execution)

    def loop() -> Result:
        scheduler.set_timesteps(steps)
        if multistep:
            scheduler.set_begin_index(0)  # spares it a search
        x = noise
        for index, timestep in enumerate(scheduler.timesteps):
            x = scheduler.step(predict(x[None], index)[0], timestep, x, return_dict=False)[0]
        return Result(x, steps, steps, True, None)

    return loop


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


def engine_loop(model: Model, noise: Tensor, **settings: Any) -> Loop:
    return partial(sample, model, noise=noise, seed=0, **settings)


def speed_peers() -> dict[str, Callable[..., Loop]]:
    """By name. Each takes (model, noise, steps=, precision=, compile=, graph=) and its own options."""
    loops: dict[str, Callable[..., Loop]] = {
        "ParaDiGMS": paradigms_loop,
        "plain loop": partial(plain_loop, False),
        "attention loop": partial(plain_loop, True),
        "stock pipeline": stock_pipeline,
    }
    for name, solver in peers().items():
        assert isinstance(solver, partial)
        if solver.func is run_ipndm:  # diffusers' own takes no grid, so it runs on our engine
            loops[name] = partial(engine_loop, method="ipndm", order=solver.args[0], grid=solver.args[1])
        else:
            loops[name] = partial(scheduler_loop, *solver.args)
    return loops
