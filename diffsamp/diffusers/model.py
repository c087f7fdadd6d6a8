"""A pipeline's guided prediction as a `Model`, for `diffsamp.sample` and `diffsamp.calibrate`."""

import inspect
import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffsamp.diffusers.calls import bound_options, check_call, check_pipeline, guidance
from diffsamp.diffusers.relay import Relay, Request, follow
from diffsamp.diffusers.scheduler import DiffsampScheduler
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning

# The costly parts of a pipeline's preparation. They run once, and their results are replayed.
PREPARATIONS = ("encode_prompt", "prepare_image", "prepare_ip_adapter_image_embeds", "prepare_mask_latents")
ELEMENTS_A_CALL = 2**18  # 16 rows of Stable Diffusion's latents, or 4 of SDXL's


class _Found(Exception):
    """Leaves the pipeline with what we came for."""

    def __init__(self, value: Tensor):
        self.value = value


class PipelineModel(Model):
    """Each row of `conditioning` is the index of one of the pipeline's prompts."""

    shape: tuple[int, ...]

    def __init__(self, pipe: Any, options: dict[str, Any]):
        check_pipeline(pipe)
        self.pipe = pipe
        self.options = {"num_inference_steps": 20} | bound_options(pipe, **options)
        check_call(pipe, self.options)
        # The method plays no part: it only lays out the timesteps that the pipeline asks for.
        self._scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, method="ddim")
        self._prepared: dict[str, list[Any]] = {name: [] for name in PREPARATIONS if hasattr(pipe, name)}
        relay = self._relay()
        for name, results in self._prepared.items():
            follow(relay.pipe, name, results.append)
        latents = _outcome(relay, None)
        relay.scheduler.plan_for(latents)
        super().__init__(relay.scheduler.schedule, relay.scheduler.prediction)
        self.shape, self.device = tuple(latents.shape[1:]), latents.device
        self.guidance, self.rows_per_sample = guidance(pipe, self.options), relay.copies
        self.conditioning = {"prompt": torch.arange(len(latents), device=latents.device)}

    def _relay(self) -> Relay:
        # A generator of its own leaves the global one alone, and keeps every call the same.
        options = self.options | {"generator": torch.Generator().manual_seed(0)}
        relay = Relay(self.pipe, self._scheduler, options)
        relay.pipe.set_progress_bar_config(disable=True)
        return relay

    def default_rows(self, shape: tuple[int, ...]) -> int:
        return max(self.rows_per_sample, min(256, ELEMENTS_A_CALL // math.prod(shape)))

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        relay = self._relay()
        for name, results in self._prepared.items():
            vars(relay.pipe)[name] = partial(_replay, iter(results))
        return _outcome(relay, Request(x, time, conditioning["prompt"].expand(len(x))))


def _replay(results: Any, /, *args: Any, **kwargs: Any) -> Any:
    return next(results)


def _outcome(relay: Relay, request: Request | None) -> Tensor:
    """The output for `request`, or without one the pipeline's first latents."""

    def loop(start: Tensor) -> Generator[Request, Tensor, Tensor]:
        raise _Found(start if request is None else (yield request))

    try:
        relay(loop)
    except _Found as found:
        return found.value
    raise ValueError("with these options the pipeline never calls its network")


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
