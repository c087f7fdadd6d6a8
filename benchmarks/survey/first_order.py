"""The stock first-order deterministic sampler of a stock scheduler's own config."""

import inspect
from collections.abc import Iterable
from functools import wraps
from typing import Any

import diffusers as d
from torch import Tensor

ALREADY = ("CogVideoXDDIM", "EDMEuler", "FlowMapEulerDiscrete")
BY_DDIM = ("DDIM", "DDIMParallel", "DDPM", "DDPMParallel", "PNDM")
BY_EULER = (
    "DPMSolverSDE",
    "EulerAncestralDiscrete",
    "EulerDiscrete",
    "HeunDiscrete",
    "KDPM2AncestralDiscrete",
    "KDPM2Discrete",
    "LMSDiscrete",
)
BY_FLOW_EULER = ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete")
BY_LOWEST_ORDER = ("DEISMultistep", "DPMSolverMultistep", "DPMSolverSinglestep", "UniPCMultistep")


class ConsistentDDIM(d.DDIMScheduler):
    """DDIM that reads a network as DDPM does: no variance channels, and noise that agrees with the clipping.

    Stock DDIM pairs clipped data with unclipped noise, which solves no ODE and so has no limit to approach.
    """

    def step(
        self,
        model_output: Tensor,
        timestep: Any,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: Any = None,
        return_dict: bool = True,
    ) -> Any:
        clips = self.config.clip_sample or self.config.thresholding
        prediction = model_output[:, : sample.shape[1]]
        return super().step(prediction, timestep, sample, eta, clips, generator, return_dict=return_dict)


def _told_exact_times(kind: Any) -> type:
    """These cut a flow's timesteps to whole numbers, which a random network notices. Euler does not."""

    @wraps(kind.set_timesteps)
    def set_timesteps(self: Any, *arguments: Any, **options: Any) -> None:
        kind.set_timesteps(self, *arguments, **options)
        self.timesteps = self.sigmas[:-1] * self.config.num_train_timesteps

    def index_for_timestep(self: Any, timestep: Tensor, *others: Any) -> int:
        return int((self.timesteps - timestep).abs().argmin())

    members = {"set_timesteps": set_timesteps, "index_for_timestep": index_for_timestep}
    return type(f"Exact{kind.__name__}", (kind,), members)


def settings(scheduler: Any) -> dict[str, Any]:
    return {key: value for key, value in sorted(scheduler.config.items()) if not key.startswith("_")}


def identity(schedulers: Iterable[Any]) -> str:
    """A scheduler's own `repr` would write its class's name into its config."""
    return repr([(type(each).__name__, settings(each)) for each in schedulers])


def rebuilt(stock: Any, kind: Any = None, **changes: Any) -> Any:
    """A fresh scheduler with all of `stock`'s values. `from_config` would drop those left at a default."""
    kind = kind or type(stock)
    config = settings(stock)
    accepted = inspect.signature(kind.__init__).parameters
    scheduler = kind(**{key: value for key, value in (config | changes).items() if key in accepted})
    scheduler.register_to_config(**{key: value for key, value in config.items() if key not in accepted})
    return scheduler


def first_order(stock: Any) -> Any:
    """None where diffusers has no such sampler."""
    name = type(stock).__name__.removesuffix("Scheduler")
    if name in ALREADY:
        return rebuilt(stock)
    if name in BY_DDIM:
        return rebuilt(stock, ConsistentDDIM, **({"clip_sample": False} if name == "PNDM" else {}))
    if name in BY_EULER:
        return rebuilt(stock, d.EulerDiscreteScheduler)
    if name in BY_FLOW_EULER:
        return rebuilt(stock, d.FlowMatchEulerDiscreteScheduler, stochastic_sampling=False)
    if name in BY_LOWEST_ORDER:
        algorithm = stock.config.get("algorithm_type", "").removeprefix("sde-")
        every_step = list(range(stock.config.num_train_timesteps))
        kind = _told_exact_times(type(stock)) if stock.config.get("use_flow_sigmas") else None
        return rebuilt(stock, kind, solver_order=1, algorithm_type=algorithm, disable_corrector=every_step)
    return None
