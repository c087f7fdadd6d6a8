"""A pipeline's guided prediction as a `Model`, for `diffsamp.sample` and `diffsamp.calibrate`.

The pipeline is called as its users call it, with a scheduler that asks one question and then leaves.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from typing_extensions import Self

from diffsamp.diffusers.calls import (
    bound_options,
    check_steps_alike,
    guidance,
    guidance_name,
    parameters_of,
    rescale,
)
from diffsamp.diffusers.link import guidance_shown
from diffsamp.diffusers.probes import Answer, Leave, Probe, Witness
from diffsamp.diffusers.scheduler import DiffsampScheduler
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning
from diffsamp.models.network import prediction_part
from diffsamp.support.memo import Memo

# The costly parts of a pipeline's preparation. The first runs once a prompt, the rest once a batch.
PREPARATIONS = ("encode_prompt", "prepare_image", "prepare_ip_adapter_image_embeds", "prepare_mask_latents")
BATCHES_KEPT = 32
ELEMENTS_A_CALL = 2**18  # 16 rows of Stable Diffusion's latents, or 4 of SDXL's
PICTURES = ("image", "mask_image", "control_image", "video")
# Arguments that choose the run, not the prediction.
ABOUT_THE_RUN = ("timesteps", "sigmas", "denoising_start", "denoising_end", "latents", "generator")
# The method plays no part: it only lays out the timesteps that the pipeline asks for.
LAID_OUT: dict[str, Any] = {"method": "ddim", "keep_grid": False}
WITNESSED_STEPS = 3


class PipelineModel(Model):
    """Each row of `conditioning` is the index of one of the pipeline's prompts."""

    shape: tuple[int, ...]
    _batches = True
    _clips = True  # as the pipeline's config says

    def __init__(self, pipe: Any, options: dict[str, Any]):
        options = bound_options(pipe, **options)
        check_steps_alike(pipe, options)
        self.pipe, self._accepted, self._given = pipe, parameters_of(pipe), dict(options)
        repeats = (
            options.pop("num_images_per_prompt", None) or options.pop("num_videos_per_prompt", None) or 1
        )
        self._options = {name: value for name, value in options.items() if name not in ABOUT_THE_RUN}
        self._grid = {
            name: options[name] for name in ("timesteps", "sigmas") if options.get(name) is not None
        }
        self._options |= {"num_inference_steps": 2} | (
            {"strength": 1.0} if "strength" in self._accepted else {}
        )
        given = (options.get(name) for name in ("prompt", "prompt_embeds", "class_labels"))
        listed = (len(prompts) for prompts in given if prompts is not None and not isinstance(prompts, str))
        self._prompts = next(listed, options.get("batch_size", 1))
        self._prepared = Memo(BATCHES_KEPT)
        self._scheduler = Probe.from_config(pipe.scheduler.config, **LAID_OUT)
        self._encoded: list[list[Any]] = []  # for each prompt, what each call of `encode_prompt` gave
        for index in range(self._prompts):
            asked, answer = self._ask((index,), None, None)
            self._encoded.append(self._results((index,)).get("encode_prompt", []))
        latents, self._scheduler = answer.sample[:1], asked.scheduler
        self._scheduler.plan_for(latents)
        super().__init__(self._scheduler.schedule, self._scheduler.prediction)
        self.shape, self.device = tuple(latents.shape[1:]), latents.device
        shown = guidance_shown(pipe) if hasattr(pipe, "guider") else None
        self.guidance, self.guidance_rescale = shown or (guidance(pipe, options), rescale(pipe, options))
        # Flux's `guidance_scale` is an input of its network.
        embedded = "true_cfg_scale" in self._accepted and guidance_name(pipe, options) == "guidance_scale"
        self.rows_per_sample = (
            2 if getattr(asked, "do_classifier_free_guidance", self.guidance > 1 and not embedded) else 1
        )
        self.rows_per_sample *= self._check_against_a_run()
        self.conditioning = {
            "prompt": torch.arange(self._prompts, device=self.device).repeat_interleave(repeats)
        }

    def _check_against_a_run(self) -> int:
        """Refuse a prediction that is no function of latents and time. Gives the steps that a call takes."""
        witness = Witness.from_config(self.pipe.scheduler.config, **LAID_OUT)
        options = self._options_for((0,)) | {"num_inference_steps": WITNESSED_STEPS}
        seen = _answer_of(self._copy_of_pipeline((0,), witness), options)
        theirs, tolerance = seen.output[:1].float(), max(1e-3, 8 * torch.finfo(seen.output.dtype).eps)

        def steps_if_same(rows: int) -> int:
            asked, answer = self._ask((0,) * rows, torch.cat([seen.sample[:1]] * rows), seen.time)
            same = (answer.output[rows - 1 : rows] - theirs).norm() <= tolerance * theirs.norm()
            return asked.scheduler.steps_taken if same else 0

        if not (steps := steps_if_same(1)):
            raise ValueError(
                f"{type(self.pipe).__name__}'s prediction depends on more than its latents and their "
                "timestep, such as the step's number or fresh noise, so no plan can follow it"
            )
        try:
            steps_if_same(2)
        except (RuntimeError, ValueError):  # many video pipelines take one sample at a time
            self._batches = False
        return steps

    def stock_scheduler(self) -> Any:
        scheduler = self.pipe.scheduler
        return scheduler if getattr(scheduler, "plan", None) is None else None

    def stock_levels(self, steps: int) -> Tensor:
        stock = DiffsampScheduler.from_config(self.pipe.scheduler.config, method="ddim", keep_grid=True)
        return torch.from_numpy(self.with_timesteps(stock, steps).timeline.levels[:-1])

    def with_guidance(self, guidance: float) -> Self:
        if (name := guidance_name(self.pipe, self._given)) not in self._accepted:
            raise ValueError(
                f"this pipeline's call takes no {name}; set its guidance beforehand, and leave it out"
            )
        return type(self)(self.pipe, self._given | {name: guidance})

    def unclipped(self) -> Self:
        model = copy.copy(self)
        model._clips, model.prediction = False, self._scheduler.model_prediction
        return model

    def with_timesteps(self, scheduler: Any, steps: int) -> Any:
        """A copy of a stock scheduler, as the pipeline would set it for that many steps."""
        scheduler = copy.deepcopy(scheduler)
        set_timesteps = scheduler.set_timesteps

        @wraps(set_timesteps)
        def set_and_leave(*arguments: Any, **options: Any) -> None:
            set_timesteps(*arguments, **options)
            raise Leave

        scheduler.set_timesteps = set_and_leave
        grid = {name: values for name, values in self._grid.items() if len(values) == steps}
        with suppress(Leave):
            options = self._options_for((0,)) | grid | {"num_inference_steps": steps}
            self._copy_of_pipeline((0,), scheduler)(**options, generator=torch.Generator().manual_seed(0))
        del scheduler.set_timesteps
        return scheduler

    def default_rows(
        self, shape: tuple[int, ...], device: torch.device | None = None, wanted: float = math.inf
    ) -> int:
        return max(self.rows_per_sample, min(256, ELEMENTS_A_CALL // math.prod(shape)))

    def _options_for(self, prompts: tuple[int, ...]) -> dict[str, Any]:
        options = dict(self._options)
        for name, value in self._options.items():
            if "prompt" in name and isinstance(value, str):
                options[name] = [value] * len(prompts)
            elif _is_per_prompt(name, value) and len(value) == self._prompts:
                rows = list(prompts)
                options[name] = (
                    value[rows] if isinstance(value, Tensor | np.ndarray) else [value[i] for i in rows]
                )
        return options | ({"batch_size": len(prompts)} if "batch_size" in self._accepted else {})

    def _results(self, prompts: tuple[int, ...]) -> dict[str, list[Any]]:
        """What each call of each preparation gives for this batch, as far as that is known."""
        return self._prepared.get(prompts, partial(self._encodings, prompts))

    def _encodings(self, prompts: tuple[int, ...]) -> dict[str, list[Any]]:
        if max(prompts) >= len(self._encoded):
            return {}
        encodings = [self._encoded[index] for index in prompts]
        if len(prompts) == 1:
            return {"encode_prompt": encodings[0]}
        forms = {repr(tree_map(lambda part: getattr(part, "shape", part), each)) for each in encodings}
        # Some pipelines pad to the batch's longest prompt, or keep a list. Those encode each batch once.
        listed = any(
            isinstance(part, list) for call in encodings[0] for part in (call, *call) if call is not None
        )
        if len(forms) > 1 or listed:
            return {}

        def batched(*parts: Any) -> Any:
            # Flux's position ids have no batch dimension.
            return torch.cat(parts) if isinstance(parts[0], Tensor) and len(parts[0]) == 1 else parts[0]

        return {"encode_prompt": tree_map(batched, *encodings)}

    def _copy_of_pipeline(self, prompts: tuple[int, ...], scheduler: Any) -> Any:
        """A shallow one, which prepares each batch of prompts once."""
        pipe, results = copy.copy(self.pipe), self._results(prompts)
        vars(pipe)["scheduler"] = scheduler
        if hasattr(pipe, "_blocks"):  # a modular pipeline keeps that setting in its blocks
            vars(pipe)["_blocks"] = _silenced(pipe.blocks)
        pipe.set_progress_bar_config(disable=True)
        for name in PREPARATIONS:
            if hasattr(pipe, name):
                vars(pipe)[name] = _remembering(getattr(pipe, name), results.setdefault(name, []))
        return pipe

    def _ask(self, prompts: tuple[int, ...], x: Tensor | None, time: float | None) -> tuple[Any, Answer]:
        """Call a copy of the pipeline, and return that copy with its answer."""
        probe, options = copy.copy(self._scheduler), self._options_for(prompts)
        probe.x, probe.time, probe.steps_taken = x, time, 0
        pipe = self._copy_of_pipeline(prompts, probe)
        if x is not None and not probe.scales_input and hasattr(pipe, "prepare_latents"):
            vars(pipe)["prepare_latents"] = _starting_at(pipe.prepare_latents, x)
        return pipe, _answer_of(pipe, options)

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        prompts, output = conditioning["prompt"].expand(len(x)).tolist(), torch.empty_like(x)
        rows_at: dict[float, list[int]] = {}
        for row, value in enumerate(time.tolist()):
            rows_at.setdefault(value, []).append(row)
        calls = rows_at.items() if self._batches else [(at, [row]) for row, at in enumerate(time.tolist())]
        for value, rows in calls:  # a pipeline gives its whole batch one time
            answer = self._ask(tuple(prompts[row] for row in rows), x[rows], value)[1]
            found = prediction_part(answer.output[: len(rows)], x[rows])
            found = self._scheduler.engine_output(found, x[rows], time[rows]) if self._clips else found
            output[rows] = found.to(x.dtype)
        return output


def _silenced(block: Any) -> Any:
    block._progress_bar_config = {"disable": True}
    for inner in block.sub_blocks.values():
        _silenced(inner)
    return block


def _answer_of(pipe: Any, options: dict[str, Any]) -> Answer:
    try:
        # A generator of its own leaves the global one alone, and keeps every call the same.
        pipe(**options, generator=torch.Generator().manual_seed(0))
    except Answer as answer:
        return answer.with_traceback(None)
    raise ValueError("with these options the pipeline never calls its network and then its scheduler")


def _starting_at(prepare: Callable[..., Any], x: Tensor) -> Callable[..., Any]:
    """`prepare`, with `x` for its latents, however they are packed. That spares the probe a step."""

    def prepared(*arguments: Any, **options: Any) -> Any:
        found = prepare(*arguments, **options)
        first = tree_leaves(found)[0]
        fits = isinstance(first, Tensor) and first.shape == x.shape
        return (
            tree_map(lambda leaf: x.to(leaf, copy=True) if leaf is first else leaf, found) if fits else found
        )

    return prepared


def _is_per_prompt(name: str, value: Any) -> bool:
    if not isinstance(value, Tensor | np.ndarray | list | tuple):
        return False
    if name in PICTURES:  # one by itself has three dimensions, or is a list of a video's frames
        return (
            isinstance(value[0], list)
            if name == "video" and isinstance(value, list)
            else getattr(value, "ndim", 4) > 3
        )
    return "prompt" in name or name == "class_labels"


def _remembering(method: Callable[..., Any], results: list[Any]) -> Callable[..., Any]:
    """`method`, whose nth call gives `results[n]` once there is one."""
    calls = itertools.count()

    def remembered(*arguments: Any, **options: Any) -> Any:
        if (number := next(calls)) == len(results):
            results.append(method(*arguments, **options))
        return results[number]

    return remembered


def pipeline_model(
    pipe: Any, prompts: str | Sequence[Any] | Tensor | None = None, **call_options: Any
) -> Model:
    """The prediction that `pipe(prompts, **call_options)` hands to its scheduler, on latents.

    Args:
        prompts: texts, embeddings, or DiT's class labels. Sample i takes prompt i, or all take the only one.
        call_options: the pipeline's own, such as `guidance_scale`, `height` or `negative_prompt`.
    """
    if prompts is not None:
        embedded = not isinstance(prompts, str) and isinstance(next(iter(prompts), None), Tensor)
        name = (
            "class_labels"
            if "class_labels" in parameters_of(pipe)
            else "prompt_embeds"
            if embedded
            else "prompt"
        )
        call_options[name] = prompts if isinstance(prompts, str | Tensor) else list(prompts)
    return PipelineModel(pipe, call_options)
