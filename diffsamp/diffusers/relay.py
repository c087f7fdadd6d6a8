"""Borrow a pipeline's loop to evaluate rows of our choosing, with the pipeline's own guidance.

The pipeline prepares its batch as always. Hooks on its networks then swap in our inputs and times, and
give each row the conditioning of its sample. Guidance acts row by row, so `step` receives our outputs.
A scheduler never sees the network, so there is no gentler way. Only `parallel` may use this.
"""

import copy
import functools
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffsamp.diffusers.calls import denoiser
from diffsamp.diffusers.scheduler import DiffsampOutput, Generators
from diffsamp.models.conditioning import map_tensors

# Network arguments that have no row a sample, or that a ControlNet already made for our rows.
UNTOUCHED = (
    "txt_ids",
    "img_ids",
    "cross_attention_kwargs",
    "down_block_additional_residuals",
    "mid_block_additional_residual",
)


class Request(NamedTuple):
    x: Tensor  # the pipeline's batch, once for each noise level
    time: Tensor


# Given the pipeline's first latents, yields requests, is sent their outputs, and returns the last latents.
Loop = Callable[[Tensor], Generator[Request, Tensor, Tensor]]


class Relay:
    """One call of `pipe`, on shallow copies, in which `loop` decides what the networks evaluate."""

    generator: Generators = None  # what the pipeline passes to `step`

    def __init__(self, pipe: Any, scheduler: Any, options: Mapping[str, Any]):
        self.pipe, self.scheduler, self.options = copy.copy(pipe), copy.copy(scheduler), options
        self._latents: Tensor | None = options.get("latents")
        self._request: Request | None = None
        self._has_interrupt = hasattr(type(pipe), "interrupt")
        vars(self.pipe)["scheduler"] = self.scheduler
        self.scheduler.step = self._step
        _follow(self.scheduler, "set_timesteps", self._list_timesteps)
        _follow(self.pipe, "prepare_latents", self._keep_latents)

    def __call__(self, loop: Loop) -> Any:
        self._loop, self._thread = loop, threading.get_ident()
        with ExitStack() as hooks:
            for network in (denoiser(self.pipe), getattr(self.pipe, "controlnet", None)):
                if network is not None:
                    hooks.enter_context(
                        network.register_forward_pre_hook(self._swap, prepend=True, with_kwargs=True)
                    )
            return self.pipe(**self.options)

    def _list_timesteps(self, _: None) -> None:
        if not self._has_interrupt:  # emptying a list ends the loop over it
            self.scheduler.timesteps = list(self.scheduler.timesteps)

    def _keep_latents(self, prepared: Tensor | tuple[Tensor, ...]) -> None:
        self._latents = prepared if isinstance(prepared, Tensor) else prepared[0]

    def _swap(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if threading.get_ident() != self._thread:  # another request, on the same network
            return args, kwargs
        names = ("hidden_states", "timestep")
        given, timestep = (*args, *(kwargs[name] for name in names[len(args) :]))
        if self._request is None:
            if self._latents is None:  # DDPM, DDIM and DiT draw their noise themselves
                self._latents = given[: len(self.options.get("class_labels", given))]
            self._count = len(self._latents)
            self._requests = self._loop(self._latents)
            self._request = next(self._requests)
        (x, time), copies = self._request, len(given) // self._count
        samples = torch.arange(len(x), device=x.device) % self._count
        rows = torch.cat([samples + copy * self._count for copy in range(copies)])

        def select(tensor: Tensor) -> Tensor:
            return tensor[rows.to(tensor.device)] if len(tensor) == len(given) else tensor

        inputs = select(given)
        inputs[:, : x.shape[1]] = torch.cat([x] * copies)  # an inpainting network has further channels
        time = time.repeat(copies)
        # A stock grid may come as integers, but a parallel plan's other nodes need not be whole.
        if timestep.is_floating_point() or self.scheduler.config.integer_timesteps:
            time = time.to(timestep.dtype)
        if timestep.ndim == 2:  # one for each token
            time = time[:, None].expand(-1, timestep.shape[1])
        swapped = inputs, time / 1000 if "img_ids" in kwargs else time
        kwargs = {
            name: value if name in UNTOUCHED else map_tensors(select, value) for name, value in kwargs.items()
        }
        return swapped[: len(args)], kwargs | dict(zip(names[len(args) :], swapped[len(args) :], strict=True))

    def _step(
        self,
        output: Tensor,
        _: Tensor,
        sample: Tensor,
        eta: float = 0.0,
        generator: Generators = None,
        **options: Any,
    ) -> DiffsampOutput | tuple[Tensor, Tensor]:
        assert self._request is not None
        self.generator, (x, time) = generator, self._request
        try:
            # DiT carries guidance's copies through `step`.
            self._request = self._requests.send(self.scheduler.engine_output(output[: len(x)], x, time))
        except StopIteration as end:
            sample = torch.cat([end.value.to(sample.dtype)] * (len(sample) // self._count))
            if self._has_interrupt:
                self.pipe._interrupt = True
            else:
                self.scheduler.timesteps.clear()
        return DiffsampOutput(sample, sample) if options.get("return_dict", True) else (sample, sample)


def _follow(owner: Any, name: str, listener: Callable[[Any], None]) -> None:
    """Show `listener` each result of a method of this one object, if it has that method."""
    if method := getattr(owner, name, None):

        @functools.wraps(method)
        def followed(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            listener(result)
            return result

        vars(owner)[name] = followed
