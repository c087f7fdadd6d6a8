"""The nodes."""

import os
import re
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffsamp.calibration import BUDGET, MOST_ROUNDS, describe
from diffsamp.comfyui.calibrating import calibrated
from diffsamp.comfyui.sampling import auto_sigmas, comfy_sigmas, level_at, sample, trained_schedule
from diffsamp.methods.midway import plan_from
from diffsamp.methods.registry import method_names
from diffsamp.plans import Plan
from diffsamp.support.files import check_writable

CATEGORY = "sampling/custom_sampling/diffsamp"
DEFAULT = "default"  # auto, or Euler for a run so short that the model may be distilled
PLANS = "diffsamp_plans"  # a folder under ComfyUI's models/
DENOISE = "FLOAT", {"default": 1.0, "min": 0.0, "max": 1.0, "step": 0.01}


def _sampler(**options: Any) -> Any:
    from comfy.samplers import KSAMPLER

    return KSAMPLER(sample, options)


class DiffsampSampler:
    DESCRIPTION = "A diffsamp method, on any sigmas. Segments add fresh noise, and apply to midpoint only."
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        # `paper` cannot follow given sigmas.
        methods = [DEFAULT, *(method for method in method_names() if method != "paper")]
        required = {"method": (methods,), "segments": ("INT", {"default": 1, "min": 1, "max": 100})}
        eta = "FLOAT", {"default": 1.0, "min": 0.0, "max": 2.0, "step": 0.05, "tooltip": "For sde."}
        return {"required": required, "optional": {"eta": eta}}

    def build(self, method: str = DEFAULT, segments: int = 1, eta: float = 1.0) -> tuple[Any]:
        options = {"segments": None if segments == 1 else segments, "eta": eta if method == "sde" else None}
        return (_sampler(method=None if method == DEFAULT else method, **options),)


class DiffsampSigmas:
    DESCRIPTION = "The noise levels that suit the method auto."
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SIGMAS",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        steps = ("INT", {"default": 10, "min": 1, "max": 10000})
        return {"required": {"model": ("MODEL",), "steps": steps, "denoise": DENOISE}}

    def build(self, model: Any, steps: int = 10, denoise: float = 1.0) -> tuple[Tensor]:
        if denoise <= 0:
            return (torch.empty(0),)
        return (auto_sigmas(model.get_model_object("model_sampling"), steps, denoise),)


def _folders() -> Any:
    import folder_paths

    folder_paths.add_model_folder_path(PLANS, os.path.join(folder_paths.models_dir, PLANS))
    return folder_paths


def _outputs(model: Any, plan: Plan, denoise: float = 1.0) -> tuple[Any, Tensor]:
    sampling = model.get_model_object("model_sampling")
    schedule = trained_schedule(sampling)
    plan.check_fits(schedule, None, None)
    if denoise <= 0:
        return _sampler(), torch.empty(0)
    if denoise < 1:
        plan = plan_from(plan, schedule, level_at(sampling, denoise), denoise)
    return _sampler(plan=plan, midway=denoise < 1), comfy_sigmas(plan.levels(), schedule)


class DiffsampPlan:
    DESCRIPTION = f"A calibrated plan from models/{PLANS}. Connect both outputs."
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER", "SIGMAS")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = [name for name in _folders().get_filename_list(PLANS) if name.endswith(".json")]
        check = "BOOLEAN", {"default": True, "tooltip": "Refuse a run far from those that it was fitted for."}
        return {
            "required": {"model": ("MODEL",), "plan": (names,)},
            "optional": {"check": check, "denoise": DENOISE},
        }

    def build(self, model: Any, plan: str, check: bool = True, denoise: float = 1.0) -> tuple[Any, Tensor]:
        loaded = Plan.load(_folders().get_full_path_or_raise(PLANS, plan))
        return _outputs(model, loaded if check else loaded.unchecked(), denoise)


class DiffsampCalibrate:
    DESCRIPTION = (
        f"Fits a plan to the model, and saves it in models/{PLANS}. A batch of several prompts is best. "
        "With match_sigmas, the plan follows Euler's run on those, as a distilled model needs."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER", "SIGMAS", "STRING")
    RETURN_NAMES, OUTPUT_NODE = ("sampler", "sigmas", "report"), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": ("MODEL",),
            "positive": ("CONDITIONING",),
            "negative": ("CONDITIONING",),
            "latent_image": ("LATENT", {"tooltip": "Only its size is used."}),
            "cfg": ("FLOAT", {"default": 5.0, "min": 0.0, "max": 100.0, "step": 0.1}),
            "steps": ("INT", {"default": 10, "min": 1, "max": MOST_ROUNDS}),
            "budget": ("INT", {"default": BUDGET // 10, "min": 100, "max": 10**7}),
            "name": ("STRING", {"default": "mine"}),
        }
        return {
            "required": required,
            "optional": {"img2img": ("BOOLEAN", {"default": False}), "match_sigmas": ("SIGMAS",)},
        }

    def build(self, model: Any, name: str, **settings: Any) -> tuple[Any, Tensor, str]:
        if not re.fullmatch(r"\w[\w .-]*", name):
            raise ValueError(
                f"name must be a plain file name, of letters, digits, spaces, dots and dashes; got {name!r}"
            )
        folder, stem = Path(_folders().get_folder_paths(PLANS)[0]), name.removesuffix(".json")
        check_writable(folder / f"{stem}.json")
        plan = calibrated(model, **settings)
        # A plan is dear to make, so none is replaced.
        paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.json" for number in count(1))
        plan.save(path := next(path for path in paths if not path.exists()))
        return (*_outputs(model, plan), f"{describe(plan)} Saved as {path.name}.")
