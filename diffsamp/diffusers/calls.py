"""What a pipeline call asks for, and which calls can evaluate several timesteps at once."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

# Pipelines whose loops treat every step alike, unless `check_call` objects.
PIPELINES = frozenset(
    f"{name}Pipeline"
    for name in (
        *("DDPM", "DDIM", "DiT", "PixArtAlpha", "PixArtSigma", "Wan", "WanVideoToVideo"),
        *(family + task for family in ("StableDiffusion3", "Flux") for task in ("", "Img2Img")),
        *(
            family + task
            for family in ("StableDiffusion", "StableDiffusionXL")
            for task in ("", "Img2Img", "Inpaint", "ControlNet")
        ),
    )
)
STEP_DEPENDENT = {
    "control_guidance_start": 0,
    "control_guidance_end": 1,
    "skip_guidance_layers": None,
    "callback": None,
    "callback_on_step_end": None,
}
# diffusers' hooks that move or cast weights. The others reuse features from earlier steps.
STATELESS_HOOKS = ("offloading", "casting", "layer_execution_tracker", "context_parallel", "cp_", "peft")


def denoiser(pipe: Any) -> Any:
    networks = (getattr(pipe, name, None) for name in ("unet", "transformer", "transformer_2"))
    return next(network for network in networks if network is not None)


def check_pipeline(pipe: Any) -> None:
    owner = next((kind for kind in type(pipe).__mro__ if "__call__" in vars(kind)), type(pipe))
    if owner.__name__ not in PIPELINES or not owner.__module__.startswith("diffusers."):
        raise ValueError(f"{owner.__name__} is not supported; supported are {', '.join(sorted(PIPELINES))}")


def check_steps_alike(pipe: Any, options: Mapping[str, Any]) -> None:
    """Refuse what is known to make the prediction depend on more than the latents and their time."""
    for name, inert in STEP_DEPENDENT.items():
        value = options.get(name)
        listed = value if isinstance(value, list | tuple) else [value]
        if any(entry not in (None, inert) for entry in listed):
            raise ValueError(f"{name} depends on the step's number, and here steps are not taken one by one")
    networks = (part for part in pipe.components.values() if isinstance(part, nn.Module))
    for module in (module for network in networks for module in network.modules()):
        for name in getattr(getattr(module, "_diffusers_hook", None), "hooks", ()):
            if not any(kind in name for kind in STATELESS_HOOKS):
                raise ValueError(f"the hook {name!r} may cache features between steps; disable it")


def check_call(pipe: Any, options: Mapping[str, Any]) -> None:
    """Refuse whatever keeps several timesteps from sharing a call."""
    check_steps_alike(pipe, options)
    if pipe.config.get("boundary_ratio") is not None:
        raise ValueError("two experts (boundary_ratio) cannot share a call that holds several timesteps")
    network = denoiser(pipe)
    if options.get("mask_image") is not None and network.config.in_channels == network.config.out_channels:
        raise ValueError(
            "inpainting (mask_image) with this network edits the latents between steps, and several steps "
            "are evaluated at once; a network trained for inpainting works"
        )


def parameters_of(pipe: Any) -> Mapping[str, Any]:
    """The arguments of its call, with their defaults."""
    if hasattr(pipe, "default_call_parameters"):  # a modular pipeline
        return pipe.default_call_parameters
    return {name: each.default for name, each in inspect.signature(pipe.__call__).parameters.items()}


def bound_options(pipe: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
    """The call's arguments, all by name."""
    named = dict(inspect.signature(pipe.__call__).bind(*arguments, **options).arguments)
    return {**named.pop("kwargs", {}), **named}


def guidance_name(pipe: Any, options: Mapping[str, Any]) -> str:
    """Some pipelines keep `guidance_scale` for an input of their network."""
    parameters = parameters_of(pipe)
    negative = any(options.get(name) is not None for name in ("negative_prompt", "negative_prompt_embeds"))
    true = (options.get("true_cfg_scale") or parameters.get("true_cfg_scale") or 1) > 1
    return "true_cfg_scale" if negative and true else "guidance_scale"


def guidance(pipe: Any, options: Mapping[str, Any]) -> float:
    """The guidance scale in force, which a calibrated plan records."""
    name = guidance_name(pipe, options)
    return max(1.0, float(options.get(name, parameters_of(pipe).get(name)) or 1))


def rescale(pipe: Any, options: Mapping[str, Any]) -> float:
    """The `guidance_rescale` in force, which does nothing without guidance."""
    return float(options.get("guidance_rescale") or 0) if guidance(pipe, options) > 1 else 0.0
