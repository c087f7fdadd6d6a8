"""ComfyUI nodes. Install them with a file `custom_nodes/diffsamp_nodes.py` that holds one line:

from diffsamp.comfyui import NODE_CLASS_MAPPINGS
"""

import sys
from functools import partial
from typing import Any

from diffsamp.comfyui.nodes import DiffsampCalibrate, DiffsampPlan, DiffsampSampler, DiffsampSigmas
from diffsamp.comfyui.sampling import auto_sigmas, sample

NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (DiffsampSampler, DiffsampSigmas, DiffsampPlan, DiffsampCalibrate)
}
LISTED = {"diffsamp": None, "diffsamp_auto": "auto", "diffsamp_sde": "sde"}


def join_lists(samplers: Any) -> None:
    """Put our samplers and grid in KSampler's own lists. Other nodes hold those, so they grow in place."""
    for name, method in LISTED.items():
        setattr(samplers.k_diffusion_sampling, f"sample_{name}", partial(sample, method=method))
        for names in (samplers.KSAMPLER_NAMES, samplers.SAMPLER_NAMES, samplers.KSampler.SAMPLERS):
            names += [name] * (name not in names)
    if hasattr(samplers, "SCHEDULER_HANDLERS"):  # earlier releases have no place for a grid
        samplers.SCHEDULER_HANDLERS["diffsamp"] = samplers.SchedulerHandler(auto_sigmas)
        for names in (samplers.SCHEDULER_NAMES, samplers.KSampler.SCHEDULERS):
            names += ["diffsamp"] * ("diffsamp" not in names)


if hasattr(sys.modules.get("comfy.samplers"), "KSAMPLER_NAMES"):  # ComfyUI has it open before any custom node
    join_lists(sys.modules["comfy.samplers"])
