"""Which stock scheduler a config comes from, and what it means."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import diffusers

from diffsamp.schedules import NoiseSchedule, is_flow_config
from diffsamp.support.errors import check_choice

EULER, FLOW, DDIM = "EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler", "DDIMScheduler"
DPM, UNIPC = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler"

# These hold latents as data + σ·noise, and scale them for the network.
UNSCALED = (
    EULER,
    "EulerAncestralDiscreteScheduler",
    "HeunDiscreteScheduler",
    "LMSDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "DPMSolverSDEScheduler",
)
# Of two that a config cannot tell apart, the earlier is taken.
SUPPORTED = (
    *(DDIM, "DDPMScheduler", "PNDMScheduler", "DDIMParallelScheduler", "DDPMParallelScheduler"),
    *(DPM, UNIPC, "DEISMultistepScheduler", "DPMSolverSinglestepScheduler", "SASolverScheduler"),
    *(FLOW, "FlowMatchHeunDiscreteScheduler", *UNSCALED),
)
SPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")
# The keys that we act on, with their defaults.
KEYS_READ: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "beta_start": 0.0001,
    "beta_end": 0.02,
    "beta_schedule": "linear",
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
    "prediction_type": None,
    "clip_sample": False,
    "clip_sample_range": 1.0,
    "thresholding": False,
    "dynamic_thresholding_ratio": 0.995,
    "sample_max_value": 1.0,
    "timestep_spacing": "linspace",
    "steps_offset": 0,
    **dict.fromkeys(SPACINGS, False),
    "final_sigmas_type": "zero",
    "set_alpha_to_one": True,
    "shift": 1.0,
    "use_flow_sigmas": False,
    "flow_shift": 1.0,
    "use_dynamic_shifting": False,
    "time_shift_type": "exponential",
    "shift_terminal": None,
}
# Keys that describe another kind of model or sampler, with the value at which they do nothing.
UNSUPPORTED = {
    "invert_sigmas": False,
    "stochastic_sampling": False,
    "snr_shift_scale": 1.0,
    "timestep_scaling": None,
    "timestep_type": "discrete",
}


def defaults(scheduler: Any) -> dict[str, Any]:
    parameters = inspect.signature(scheduler).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


@cache
def keys_of(name: str) -> dict[str, Any]:
    return defaults(getattr(diffusers, name))


@cache
def _installed() -> list[str]:
    """diffusers has placeholders for the schedulers whose own dependencies are missing."""
    names = (name for name in dir(diffusers) if name.endswith("Scheduler") and not name.startswith("Flax"))
    return [name for name in names if issubclass(getattr(diffusers, name), diffusers.SchedulerMixin)]


def _source(config: Mapping[str, Any]) -> str | None:
    """A scheduler made by its constructor leaves no name in its config, but leaves its own keys first."""
    names = [config["_class_name"]] if config.get("_class_name") else []
    if not names:
        listed = [key for key in config if not key.startswith("_")]
        fitting = [name for name in _installed() if set(listed[: len(keys_of(name))]) == keys_of(name).keys()]
        most = max((len(keys_of(name)) for name in fitting), default=0)
        names = [name for name in fitting if len(keys_of(name)) == most]
    if unknown := [name for name in names if name not in SUPPORTED]:
        check_supported(config)
        choice = "; if it is one of these, name it with stock_scheduler=" if len(unknown) < len(names) else ""
        raise ValueError(
            f"{unknown[0]}'s config is not supported; supported are {', '.join(sorted(SUPPORTED))}{choice}"
        )
    return min(names, key=SUPPORTED.index, default=None)


def usual(config: Mapping[str, Any]) -> str:
    """The scheduler to stand in for, where the config names none."""
    if is_flow_config(config):
        return UNIPC if config.get("use_flow_sigmas") else FLOW
    return DPM if any(map(config.get, SPACINGS)) else DDIM


def class_of(name: str) -> Any:
    check_choice("stock_scheduler", name, SUPPORTED)
    return getattr(diffusers, name if name in _installed() else EULER)


def spelled_out(config: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """A stock config, with what its scheduler's class implies."""
    name = name or _source(config)
    if name is None:
        NoiseSchedule.from_config(config)  # refuses an EDM config, before defaults disguise it
        return {**config, "stock_scheduler": usual(config)}
    keys = keys_of(class_of(name).__name__)
    full = {**keys, **config, "stock_scheduler": name}
    if name.startswith("Flow"):
        full["prediction_type"] = "flow_prediction"
    # Configs keep the keys of earlier schedulers, which the present one did not act on.
    return full | {key: False for key in ("clip_sample", "thresholding", *SPACINGS) if key not in keys}


def check_supported(config: Mapping[str, Any]) -> None:
    for key, inert in UNSUPPORTED.items():
        if config.get(key) not in (None, inert):
            raise ValueError(f"scheduler configs with {key}={config[key]!r} are not supported")


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `arguments` that are set, and that `function` takes."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and name in _parameters(function)
    }


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def plain_scheduler(config: Mapping[str, Any]) -> Any:
    """Euler's method for this config. Its grid has one call a step, in any spacing."""
    name = FLOW if is_flow_config(config) else EULER
    return getattr(diffusers, name)(**{key: config[key] for key in keys_of(name) if key in config})
