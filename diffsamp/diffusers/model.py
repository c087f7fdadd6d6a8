"""A pipeline's guided prediction as a `Model`, for `diffsamp.sample` and `diffsamp.calibrate`.

The pipeline is called as its users call it, with a scheduler that asks one question and then leaves.
"""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from diffsamp.diffusers.calls import bound_options, check_call, check_pipeline, guidance, rescale
from diffsamp.diffusers.scheduler import DiffsampOutput, DiffsampScheduler, refuse_eta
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


class _Answer(Exception):
    """Leaves the pipeline with what we came for."""

    def __init__(self, output: Tensor, sample: Tensor):
        self.output, self.sample = output, sample


class _Prepared(Exception):
    """Leaves the pipeline once it has set its scheduler's timesteps."""


class _Probe(DiffsampScheduler):
    """Has the pipeline evaluate `x` at `time`, or without them its own first latents."""

    x: Tensor | None = None
    time: float | None = None
    scales_input = False  # whether the pipeline lets its scheduler choose the network's input

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[float] | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        super().set_timesteps(num_inference_steps, device, timesteps, sigmas, mu)
        if self.time is not None:
            self.timesteps = torch.full_like(
                self.timesteps,
                self.time,
                dtype=torch.int64 if self.config.integer_timesteps else torch.float32,
            )

    def _in_place_of(self, sample: Tensor) -> Tensor:
        """Guidance's copies included."""
        return sample if self.x is None else torch.cat([self.x.to(sample)] * (len(sample) // len(self.x)))

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        self.scales_input = True
        return self._in_place_of(sample)

    def step(  # type: ignore[override]
        self, model_output: Tensor, timestep: Any, sample: Tensor, eta: float = 0.0, **options: Any
    ) -> Any:
        refuse_eta(eta)
        wanted = self._in_place_of(sample)
        if self.scales_input or torch.equal(wanted, sample):
            raise _Answer(model_output, sample)
        self.x = None  # the pipeline drew its own noise, so our input goes in at its second step
        return DiffsampOutput(wanted, wanted)


class PipelineModel(Model):
    """Each row of `conditioning` is the index of one of the pipeline's prompts."""

    shape: tuple[int, ...]
    _clips = True  # as the pipeline's config says

    def __init__(self, pipe: Any, options: dict[str, Any]):
        check_pipeline(pipe)
        options = bound_options(pipe, **options)
        check_call(pipe, options)
        self.pipe, self._accepted = pipe, inspect.signature(pipe.__call__).parameters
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
        # The method plays no part: it only lays out the timesteps that the pipeline asks for.
        self._scheduler = _Probe.from_config(pipe.scheduler.config, method="ddim", keep_grid=False)
        self._encoded: list[list[Any]] = []  # for each prompt, what each call of `encode_prompt` gave
        for index in range(self._prompts):
            asked, answer = self._ask((index,), None, None)
            self._encoded.append(self._results((index,)).get("encode_prompt", []))
        latents, self._scheduler = answer.sample[:1], asked.scheduler
        self._scheduler.plan_for(latents)
        super().__init__(self._scheduler.schedule, self._scheduler.prediction)
        self.shape, self.device, self._latents_dtype = tuple(latents.shape[1:]), latents.device, latents.dtype
        self.guidance = guidance(pipe, options)
        self.guidance_rescale = rescale(pipe, options)
        # Flux's `guidance_scale` is an input of its network.
        embedded = "true_cfg_scale" in self._accepted and self.guidance != options.get("true_cfg_scale")
        self.rows_per_sample = (
            2 if getattr(asked, "do_classifier_free_guidance", self.guidance > 1 and not embedded) else 1
        )
        if not (self._scheduler.scales_input or "latents" in self._accepted):
            self.rows_per_sample *= 2
        self.conditioning = {
            "prompt": torch.arange(self._prompts, device=self.device).repeat_interleave(repeats)
        }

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
            raise _Prepared

        scheduler.set_timesteps = set_and_leave
        grid = {name: values for name, values in self._grid.items() if len(values) == steps}
        with suppress(_Prepared):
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

        def batched(*parts: Any) -> Any:
            # Flux's position ids have no batch dimension.
            return torch.cat(parts) if isinstance(parts[0], Tensor) and len(parts[0]) == 1 else parts[0]

        return {"encode_prompt": tree_map(batched, *(self._encoded[index] for index in prompts))}

    def _copy_of_pipeline(self, prompts: tuple[int, ...], scheduler: Any) -> Any:
        """A shallow one, which prepares each batch of prompts once."""
        pipe, results = copy.copy(self.pipe), self._results(prompts)
        vars(pipe)["scheduler"] = scheduler
        pipe.set_progress_bar_config(disable=True)
        for name in PREPARATIONS:
            if hasattr(pipe, name):
                vars(pipe)[name] = _remembering(getattr(pipe, name), results.setdefault(name, []))
        return pipe

    def _ask(self, prompts: tuple[int, ...], x: Tensor | None, time: float | None) -> tuple[Any, _Answer]:
        """Call a copy of the pipeline, and return that copy with its answer."""
        probe, options = copy.copy(self._scheduler), self._options_for(prompts)
        probe.x, probe.time = x, time
        pipe = self._copy_of_pipeline(prompts, probe)
        if x is not None and "latents" in self._accepted and not probe.scales_input:
            options["latents"] = x.to(self._latents_dtype)
        try:
            # A generator of its own leaves the global one alone, and keeps every call the same.
            pipe(**options, generator=torch.Generator().manual_seed(0))
        except _Answer as answer:
            return pipe, answer.with_traceback(None)
        raise ValueError("with these options the pipeline never calls its network")

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        prompts, output = conditioning["prompt"].expand(len(x)).tolist(), torch.empty_like(x)
        rows_at: dict[float, list[int]] = {}
        for row, value in enumerate(time.tolist()):
            rows_at.setdefault(value, []).append(row)
        for value, rows in rows_at.items():  # a pipeline gives its whole batch one time
            answer = self._ask(tuple(prompts[row] for row in rows), x[rows], value)[1]
            found = prediction_part(answer.output[: len(rows)], x[rows])
            found = self._scheduler.engine_output(found, x[rows], time[rows]) if self._clips else found
            output[rows] = found.to(x.dtype)
        return output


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
        labelled = "class_labels" in inspect.signature(pipe.__call__).parameters
        name = "class_labels" if labelled else "prompt_embeds" if isinstance(prompts, Tensor) else "prompt"
        call_options[name] = prompts if isinstance(prompts, str | Tensor) else list(prompts)
    return PipelineModel(pipe, call_options)
