"""What a stock scheduler's config means, and the grid that its users know."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import diffusers
import numpy as np
import torch

from diffsamp.schedules import NoiseSchedule, is_flow_config

EULER, FLOW = "EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"
DPM, UNIPC = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler"

# The schedulers whose configs we understand, each with the one that lays out its grid.
GRID_OF = {
    **{name: name for name in ("DDPMScheduler", "DDIMScheduler", "PNDMScheduler", EULER, FLOW, DPM, UNIPC)},
    "DDPMParallelScheduler": "DDPMScheduler",
    "DDIMParallelScheduler": "DDIMScheduler",
    "DEISMultistepScheduler": DPM,
    "DPMSolverSinglestepScheduler": DPM,
    "SASolverScheduler": DPM,
    "DPMSolverSDEScheduler": EULER,
    "EulerAncestralDiscreteScheduler": EULER,
    "HeunDiscreteScheduler": EULER,
    "KDPM2AncestralDiscreteScheduler": EULER,
    "KDPM2DiscreteScheduler": EULER,
    "LMSDiscreteScheduler": EULER,
    "FlowMatchHeunDiscreteScheduler": FLOW,
}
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
def _keys(name: str) -> dict[str, Any]:
    return defaults(getattr(diffusers, name))


def _source(config: Mapping[str, Any]) -> str:
    """A scheduler made by its constructor leaves no name in its config, but leaves all of its keys."""
    if name := config.get("_class_name"):
        if name not in GRID_OF:
            raise ValueError(f"{name}'s config is not supported; supported are {', '.join(sorted(GRID_OF))}")
        return GRID_OF[name]
    complete = [name for name in sorted(set(GRID_OF.values())) if _keys(name).keys() <= config.keys()]
    return max(complete, key=lambda name: len(_keys(name)), default=_usual(config))


def _usual(config: Mapping[str, Any]) -> str:
    return UNIPC if config.get("use_flow_sigmas") else FLOW if is_flow_config(config) else EULER


def spelled_out(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stock config, with what its scheduler's class implies."""
    name = _source(config)
    if name != FLOW and "beta_schedule" not in config:
        NoiseSchedule.from_config(config)  # refuses an EDM config, before defaults disguise it
    full = {**_keys(name), **config, "stock_scheduler": name}
    if name == FLOW:
        full["prediction_type"] = "flow_prediction"
    # Configs keep the keys of earlier schedulers, which the present one did not act on.
    return full | {key: False for key in ("clip_sample", "thresholding") if key not in _keys(name)}


def check_supported(config: Mapping[str, Any]) -> None:
    for key, inert in UNSUPPORTED.items():
        if config.get(key) not in (None, inert):
            raise ValueError(f"scheduler configs with {key}={config[key]!r} are not supported")


def _run(name: str, config: Mapping[str, Any], schedule: NoiseSchedule, **request: Any) -> np.ndarray:
    stock = getattr(diffusers, name)(**{key: config[key] for key in _keys(name) if key in config})
    if schedule.kind == "flow":
        accepted = inspect.signature(stock.set_timesteps).parameters
        stock.set_timesteps(**{key: value for key, value in request.items() if key in accepted})
        times = stock.sigmas[:-1].double().clamp(max=1) * config["num_train_timesteps"]
    else:
        stock.set_timesteps(request["num_inference_steps"])
        times = stock.timesteps.double().clamp(0, config["num_train_timesteps"] - 1)
    return schedule.sigma(times).numpy()


def stock_levels(
    config: Mapping[str, Any], schedule: NoiseSchedule, steps: int, mu: float | None
) -> np.ndarray:
    """The level of each of the stock scheduler's model calls. PNDM makes more than `steps`."""
    name = GRID_OF.get(config["stock_scheduler"], _usual(config))
    if any(config[key] and key not in _keys(name) for key in SPACINGS):
        name = _usual(config)
    single = {"shift_terminal": None} if steps == 1 else {}  # one node cannot be stretched
    mu = mu if config["use_dynamic_shifting"] else None
    return _run(name, {**config, **single}, schedule, num_inference_steps=steps, mu=mu)


def stock_grid(
    config: Mapping[str, Any], schedule: NoiseSchedule, steps: int, mu: float | None
) -> np.ndarray:
    """The config's own grid: `steps` levels, and then the final one."""
    levels = stock_levels(config, schedule, steps, mu)
    if len(levels) != steps:
        levels = stock_levels({**config, "stock_scheduler": EULER}, schedule, steps, mu)
    by_alpha = "set_alpha_to_one" in _keys(GRID_OF.get(config["stock_scheduler"], EULER))
    short = not config["set_alpha_to_one"] if by_alpha else config["final_sigmas_type"] == "sigma_min"
    return np.append(levels, min(schedule.sigma_min, levels[-1]) if short else 0.0)


def given_grid(
    config: Mapping[str, Any], schedule: NoiseSchedule, timesteps: Any, sigmas: Any, mu: float | None
) -> np.ndarray | None:
    """The grid that a pipeline's `timesteps` or `sigmas` stand for, if it passed either."""
    if timesteps is not None and sigmas is not None:
        raise ValueError("give timesteps or sigmas, not both")
    values = sigmas if timesteps is None else timesteps
    if values is None:
        return None
    listed = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, dtype=np.float64)
    if timesteps is not None:
        return np.append(schedule.sigma(torch.from_numpy(listed)).numpy(), 0.0)
    if not listed.any():
        return np.zeros(1)
    return _shifted(config, schedule, listed, mu) if schedule.kind == "flow" else listed


def _shifted(
    config: Mapping[str, Any], schedule: NoiseSchedule, times: np.ndarray, mu: float | None
) -> np.ndarray:
    if not ((times >= 0) & (times <= 1)).all():
        raise ValueError("a flow model's sigmas must lie between 0 and 1")
    times = np.trim_zeros(times, "b")
    plain = dict.fromkeys(SPACINGS if not config["keep_grid"] else (), False)
    single = {"shift_terminal": None} if len(times) == 1 else {}
    return np.append(_run(FLOW, {**config, **plain, **single}, schedule, sigmas=times, mu=mu), 0.0)
