"""Other people's solvers, run on any of our models: diffusers' own schedulers, iPNDM, Euler and Heun."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.driver import Driver
from diffsamp.engine.graphs import Graph, Graphs, can_capture
from diffsamp.methods.grids import named_grid
from diffsamp.methods.references import heun
from diffsamp.models.base import Model
from diffsamp.models.conditioning import placed
from diffsamp.models.modes import evaluating
from diffsamp.sampling import Result, sample
from diffsamp.schedules import DiscreteSchedule, NoiseSchedule
from diffsamp.schedules.predictions import conversions
from diffsamp.support.seeds import keys_from_noise

Loop = Callable[[], Result]  # all that can be done ahead has been, so that timing it counts only its own work
Solver = Callable[[Model, Tensor, int], Tensor]  # (model, unit noise, model calls) → samples

SHIPPED = "Shipped scheduler"
MULTISTEP = {
    "DPM-Solver++": "DPMSolverMultistepScheduler",
    "UniPC": "UniPCMultistepScheduler",
    "DEIS": "DEISMultistepScheduler",
}
SPACINGS: dict[str, dict[str, bool]] = {
    "time": {},
    "karras": {"use_karras_sigmas": True},
    "log": {"use_exponential_sigmas": True},
}


def training_levels(schedule: NoiseSchedule) -> np.ndarray:
    """The ascending table of σ from which diffusers' schedulers take their grids."""
    if isinstance(schedule, DiscreteSchedule):
        return schedule.sigmas.clip(max=4096)  # diffusers' stand-in for zero SNR
    if schedule.kind == "edm":  # it has no time of its own; quadratic spacing adds a grid to try
        return np.linspace(schedule.sigma_min**0.5, schedule.sigma_max**0.5, 1000) ** 2
    return schedule.uniform_in_time(1000, top=min(schedule.sigma_max, 1e4)).flip(0).numpy()


def make_scheduler(name: str, schedule: NoiseSchedule, **options: Any) -> Any:
    """A diffusers scheduler that takes noise predictions at `schedule`'s levels."""
    import diffusers

    levels = training_levels(schedule)
    scheduler = getattr(diffusers, name)(num_train_timesteps=len(levels), **options)
    # Through float32 betas, the smallest levels would be several percent off.
    scheduler.alphas_cumprod = torch.from_numpy(1 / (1 + levels**2))
    return scheduler


class NoisePredictor:
    """The model at the `levels` of a variance-preserving sampler, with our precision, compiler and graphs.

    It is told the scheduler's exact level. Pipelines tell it a rounded timestep, which adds an error that
    is no fault of the solver.
    """

    def __init__(self, model: Model, levels: Tensor, noise: Tensor, execution: Mapping[str, Any]):
        self._driver = Driver(model, 2**62, **execution)
        self._call = self._driver.caller(placed(model.conditioning, noise.device), len(noise))
        self._native = model.schedule.kind == "vp" and model.prediction == "epsilon"
        sigma = levels.double().clamp(min=model.schedule.sigma_min)
        alpha = model.schedule.alpha(sigma)
        columns = (alpha * (1 + sigma**2).sqrt(), *conversions(model.prediction, sigma, alpha)[1])
        shape = -1, *[1] * noise.ndim
        self._weights = [(column + 0 * sigma).to(noise).view(shape) for column in columns]
        self._times = model.schedule.seen_time(sigma).to(noise)[:, None].repeat(1, len(noise))
        self._graphs = Graphs(noise.device) if self._driver.graph and can_capture(noise.device) else None
        self._captured: dict[int, Graph] = {}

    def __call__(self, x: Tensor, first: int) -> Tensor:
        """For inputs (node, sample, ...) at consecutive levels from `first`."""
        nodes = slice(first, first + len(x))
        if self._native:
            return self._evaluate(x, self._times[nodes])
        scale, from_input, from_output = (weight[nodes] for weight in self._weights)
        x = scale * x
        return torch.addcmul(from_input * x, from_output, self._evaluate(x, self._times[nodes]))

    def _evaluate(self, x: Tensor, time: Tensor) -> Tensor:
        rows, times = x.flatten(0, 1), time.flatten()
        if self._graphs is None:
            return self._call(rows, times).view_as(x)
        graph = self._captured.setdefault(len(x), Graph())
        work = partial(self._call, graph.adopt("x", rows), graph.adopt("time", times))
        if graph.captured is None:
            self._graphs.warm_up(work)
            self._graphs.capture(graph, work, self._driver.model)
        graph.captured.replay()
        return graph.result.view_as(x)


def _generator_for(noise: Tensor) -> torch.Generator:
    """Repeatable, and different for each batch."""
    return torch.Generator().manual_seed(int(keys_from_noise(noise[:1]).flatten()[0]))


def scheduler_loop(
    name: str, options: dict[str, Any], model: Model, noise: Tensor, steps: int, **execution: Any
) -> Loop:
    """The loop of a diffusers pipeline."""
    scheduler = make_scheduler(name, model.schedule, **options)
    scheduler.set_timesteps(steps)
    multistep = hasattr(scheduler, "set_begin_index")
    levels = (
        scheduler.sigmas if multistep else torch.tensor(training_levels(model.schedule))[scheduler.timesteps]
    )
    predict, top = NoisePredictor(model, levels, noise, execution), float(levels[0])
    start = noise * (top / (1 + top**2) ** 0.5) if model.schedule.kind == "edm" else noise

    def loop() -> Result:
        scheduler.set_timesteps(steps)
        if multistep:
            scheduler.set_begin_index(0)  # repeated timesteps would mislead its search
        x, fresh = start, {"generator": _generator_for(noise)} if name == "DDPMScheduler" else {}
        for index, timestep in enumerate(scheduler.timesteps):
            x = scheduler.step(predict(x[None], index)[0], timestep, x, return_dict=False, **fresh)[0]
        return Result(x, steps, steps, True, None)

    return loop


def engine_loop(model: Model, noise: Tensor, **settings: Any) -> Loop:
    return partial(sample, model, noise=noise, seed=0, **settings)


def heun_loop(grid: str, model: Model, noise: Tensor, steps: int, **execution: Any) -> Loop:
    plan = heun(named_grid(grid, model.schedule, steps // 2 + 1), model.schedule, steps)
    return engine_loop(model, noise, plan=plan, **execution)


def flow_euler_loop(model: Model, noise: Tensor, steps: int, **execution: Any) -> Loop:
    """On the grid of the scheduler that flow models ship with."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(shift=model.schedule.data_scale)
    scheduler.set_timesteps(steps)
    times = scheduler.sigmas.double()
    return engine_loop(model, noise, method="ddim", sigmas=times / (1 - times), **execution)


def shipped_loops(schedule: NoiseSchedule) -> dict[str, Callable[..., Loop]]:
    """The scheduler that models of this schedule come with. EDM's is Heun, and score_sde's are adaptive."""
    if isinstance(schedule, DiscreteSchedule):
        return {SHIPPED: partial(scheduler_loop, "DDPMScheduler", {"clip_sample": False})}
    return {SHIPPED: flow_euler_loop} if schedule.kind == "flow" else {}


def peer_loops() -> dict[str, Callable[..., Loop]]:
    """Every sensible order and grid. Each takes (model, noise, steps=) and `Driver`'s options."""
    loops: dict[str, Callable[..., Loop]] = {}
    for spacing in ("leading", "trailing"):
        options: dict[str, Any] = {"timestep_spacing": spacing, "clip_sample": False}
        loops[f"DDIM {spacing}"] = partial(scheduler_loop, "DDIMScheduler", options)
    for grid, spacing_options in SPACINGS.items():
        for label, name in MULTISTEP.items():
            for order in (2, 3):
                options = {"solver_order": order, **spacing_options}
                loops[f"{label}-{order} {grid}"] = partial(scheduler_loop, name, options)
        for order in (2, 3, 4):  # diffusers' own takes no grid, so it runs on our engine
            loops[f"iPNDM-{order} {grid}"] = partial(engine_loop, method="ipndm", order=order, grid=grid)
        loops[f"Euler {grid}"] = partial(engine_loop, method="ddim", grid=grid)
        loops[f"Heun {grid}"] = partial(heun_loop, grid)
    return loops


def peers(schedule: NoiseSchedule | None = None) -> dict[str, Solver]:
    """The same, to run once, and with a `schedule` the one that its models ship with."""

    @torch.no_grad()
    def solve(make_loop: Callable[..., Loop], model: Model, noise: Tensor, steps: int) -> Tensor:
        with evaluating(model.sources()):
            return model.undecoded().decode(make_loop(model, noise, steps=steps, graph=False)().samples)

    loops = peer_loops() | ({} if schedule is None else shipped_loops(schedule))
    return {name: partial(solve, make_loop) for name, make_loop in loops.items()}
