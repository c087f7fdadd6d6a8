"""ComfyUI nodes. Install them with a file `custom_nodes/diffsamp_nodes.py` that holds one line:

from diffsamp.comfyui import NODE_CLASS_MAPPINGS
"""

import itertools
import math
import os
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.k_diffusion import plain_schedule, sample_diffsamp
from diffsamp.methods import METHODS, drop_in_method, make_plan
from diffsamp.methods.grids import restarted
from diffsamp.plans import Plan
from diffsamp.schedules import DiscreteSchedule, NoiseSchedule
from diffsamp.support.seeds import randn

CATEGORY = "sampling/custom_sampling/diffsamp"
DEFAULT = "default"  # auto, or Euler for a run so short that the model may be distilled
PLANS = "diffsamp_plans"  # a folder under ComfyUI's models/


def _trained_schedule(sampling: Any) -> NoiseSchedule:
    """The noise schedule that a `model_sampling` object describes."""
    from comfy.model_sampling import CONST

    for kind in type(sampling).__mro__:
        if kind.__name__.startswith("IMG_TO_IMG"):
            raise ValueError(f"this model's sampling is {kind.__name__}, which does not start from noise")
    table = sampling.sigmas.detach().cpu().double()
    if isinstance(sampling, CONST):
        middle = float(table[len(table) // 2 - 1])  # time ½, after the shift
        return NoiseSchedule.flow(middle / (1 - middle))
    if not sampling.timestep(sampling.sigmas[-1:]).is_floating_point():
        return DiscreteSchedule(table.numpy()).rounded()
    return NoiseSchedule.edm(float(table[0]), float(table[-1]), getattr(sampling, "sigma_data", 1.0) / 2)


def _nearest(table: Tensor, sigma: Tensor) -> Tensor:
    nearest = table[torch.bucketize(sigma.contiguous(), (table[1:] * table[:-1]).sqrt())]
    return torch.where(sigma > 0, nearest, sigma)


def _rounding_schedule(trained: DiscreteSchedule, sigmas: Tensor) -> NoiseSchedule:
    """For a denoiser that rounds σ to a training timestep."""
    given = sigmas.cpu().double()
    # The ends stay, since other nodes add and expect noise at exactly those levels.
    kept = (given > trained.sigma_max) | (given < trained.sigma_min)
    kept[[0, -1]] = True
    table = torch.cat([torch.from_numpy(trained.sigmas), given[kept & (given > 0)]]).unique()
    return plain_schedule(float(table[0]), float(table[-1])).rounded(partial(_nearest, table))


def _comfy_sigmas(levels: np.ndarray, schedule: NoiseSchedule) -> Tensor:
    sigmas = torch.from_numpy(levels)
    return (schedule.time(sigmas) if schedule.kind == "flow" else sigmas).float()


def sample(
    model: Any,
    x: Tensor,
    sigmas: Tensor,
    extra_args: dict[str, Any],
    plan: Plan | None = None,
    **options: Any,
) -> Tensor:
    """The function of a `KSAMPLER`."""
    if len(sigmas) < 2:
        return x
    sampling = model.inner_model.inner_model.model_sampling
    trained = _trained_schedule(sampling)
    if plan is not None:
        _check_fits(plan, trained, tuple(x.shape[1:]), getattr(model.inner_model, "cfg", 1))
        # A plan starts from unit noise, which ComfyUI only provides at the model's highest level.
        x = sampling.noise_scaling(sigmas[0], model.noise, model.latent_image, True)
    seed, draws = extra_args.get("seed") or 0, itertools.count(len(x), len(x))

    def noise(sigma: Tensor, next_sigma: Tensor) -> Tensor:
        return getattr(sampling, "noise_scale", 1.0) * randn(
            x.shape, seed, first=next(draws), device=x.device
        )

    schedule = trained if trained.kind == "flow" else None
    is_euler = options.get("method") is None and drop_in_method(len(sigmas) - 1) == "ddim"
    if plan is None and isinstance(trained, DiscreteSchedule) and not is_euler:
        schedule = _rounding_schedule(trained, sigmas)
    return sample_diffsamp(
        model, x, sigmas, extra_args, noise_sampler=noise, plan=plan, schedule=schedule, **options
    )


def _check_fits(plan: Plan, schedule: NoiseSchedule, shape: tuple[int, ...], cfg: float) -> None:
    fitted = shape if plan.fitted_for is None else plan.fitted_for.shape
    packed = len(fitted) == 2 and math.prod(fitted) == math.prod(shape)  # diffusers keeps Flux's as tokens
    # At cfg 1, any guidance is an input of the network, which a sampler cannot see.
    plan.check_fits(schedule, None if packed else shape, None if cfg == 1 else cfg)


def _sampler(**options: Any) -> Any:
    from comfy.samplers import KSAMPLER

    return KSAMPLER(sample, options)


class DiffsampSampler:
    DESCRIPTION = "A diffsamp method, on any sigmas. Segments add fresh noise, and apply to midpoint only."
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        # `paper` cannot follow given sigmas.
        methods = [DEFAULT, *(method for method in METHODS if method != "paper")]
        return {"required": {"method": (methods,), "segments": ("INT", {"default": 1, "min": 1, "max": 100})}}

    def build(self, method: str = DEFAULT, segments: int = 1) -> tuple[Any]:
        return (
            _sampler(
                method=None if method == DEFAULT else method, segments=None if segments == 1 else segments
            ),
        )


class DiffsampSigmas:
    DESCRIPTION = "The noise levels that suit the method auto."
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SIGMAS",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        steps = ("INT", {"default": 10, "min": 1, "max": 10000})
        denoise = ("FLOAT", {"default": 1.0, "min": 0.0, "max": 1.0, "step": 0.01})
        return {"required": {"model": ("MODEL",), "steps": steps, "denoise": denoise}}

    def build(self, model: Any, steps: int = 10, denoise: float = 1.0) -> tuple[Tensor]:
        if denoise <= 0:
            return (torch.empty(0),)
        sampling = model.get_model_object("model_sampling")
        schedule = _trained_schedule(sampling)
        levels = make_plan(schedule, "auto", steps).levels()
        if denoise < 1:  # start where ComfyUI's "simple" scheduler does
            start = sampling.sigmas[max(0, round(denoise * len(sampling.sigmas)) - 1)].cpu().double()
            level = float(schedule.sigma(start) if schedule.kind == "flow" else start)
            levels = np.append(restarted(levels[:-1], level, steps, schedule), 0.0)
        return (_comfy_sigmas(levels, schedule),)


class DiffsampPlan:
    DESCRIPTION = f"A calibrated plan from models/{PLANS}. Connect both outputs."
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER", "SIGMAS")

    @staticmethod
    def _folders() -> Any:
        import folder_paths

        folder_paths.add_model_folder_path(PLANS, os.path.join(folder_paths.models_dir, PLANS))
        return folder_paths

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = [name for name in cls._folders().get_filename_list(PLANS) if name.endswith(".json")]
        check = "BOOLEAN", {"default": True, "tooltip": "Refuse a run far from those that it was fitted for."}
        return {"required": {"model": ("MODEL",), "plan": (names,)}, "optional": {"check": check}}

    def build(self, model: Any, plan: str, check: bool = True) -> tuple[Any, Tensor]:
        loaded = Plan.load(self._folders().get_full_path_or_raise(PLANS, plan))
        schedule = _trained_schedule(model.get_model_object("model_sampling"))
        loaded.check_fits(schedule, None, None)
        return _sampler(plan=loaded if check else loaded.unchecked()), _comfy_sigmas(
            loaded.levels(), schedule
        )


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (DiffsampSampler, DiffsampSigmas, DiffsampPlan)}
