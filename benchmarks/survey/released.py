"""Schedulers like those that models are released with, where diffusers' tests use a plainer one."""

from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import diffusers as d

from .first_order import rebuilt

_flow = d.FlowMatchEulerDiscreteScheduler
_dynamic = partial(_flow, use_dynamic_shifting=True)
_FLOW_SIGMAS = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
_cog = partial(
    d.CogVideoXDDIMScheduler,
    clip_sample=False,
    prediction_type="v_prediction",
    rescale_betas_zero_snr=True,
    timestep_spacing="trailing",
)
_ltx = partial(_dynamic, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1)

# By patterns of class names.
RELEASED = {
    "CogVideoX* CogView3* ConsisID*": _cog,
    "CogView4*": partial(_dynamic, base_shift=0.25, max_shift=0.75, time_shift_type="linear"),
    "Cosmos2_5*": partial(
        d.UniPCMultistepScheduler, **_FLOW_SIGMAS, use_karras_sigmas=True, sigma_min=0.01, sigma_max=200.0
    ),
    "ChronoEdit* Cosmos3* Lucy* SkyReels* Wan*": partial(
        d.UniPCMultistepScheduler, **_FLOW_SIGMAS, flow_shift=3.0
    ),
    "Flux*": partial(_dynamic, shift=3.0),
    "LTXPipeline LTXImageToVideo* LTXModular* LTX2*": _ltx,
    "Mochi*": partial(_flow, invert_sigmas=True),
    "QwenImage*": partial(_dynamic, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
    "SanaPipeline SanaPAG* SanaControlNet* SanaVideo*": partial(
        d.DPMSolverMultistepScheduler, **_FLOW_SIGMAS, flow_shift=3.0
    ),
}


def released_scheduler(name: str) -> Any:
    """None if the tests' own will do."""
    for patterns, make in RELEASED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return make()
    return None


def realistic_scheduler(name: str, components: dict[str, Any]) -> Any:
    scheduler = released_scheduler(name) or components["scheduler"]
    # Many tests leave DDIM's clipping on, which suits pixels only.
    unchosen = "clip_sample" in scheduler.config.get("_use_default_values", ())
    if unchosen and scheduler.config.clip_sample and components.keys() & {"vae", "vqvae", "movq"}:
        return rebuilt(scheduler, clip_sample=False)
    return scheduler
