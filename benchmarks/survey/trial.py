"""One pipeline with random weights, run on the same seeds under different schedulers."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import diffusers as d
import torch
from torch import Tensor, nn

Swap = Callable[[Any], Any]
TIME_EMBEDDINGS = re.compile(
    r"(Timesteps|TimestepEmbedder|TimeEmbeddings|(Krea2|AudioDiT)TimestepEmbedding|FourierFeatures)$"
)
SLOWDOWN = 200


class Trial:
    """`call(pipe, steps)` returns the final latents, and seeds any generator that it passes."""

    def __init__(self, pipe: Any, call: Callable[[Any, int], Tensor]):
        self.pipe, self.call = pipe, call
        parts = list(_parts(pipe))
        self.slots = [each for each in parts if isinstance(each[2], d.SchedulerMixin)]
        networks = nn.ModuleList(part for _, _, part in parts if isinstance(part, nn.Module)).eval()
        _fill_blank_weights(networks)
        self.clocks = [each for each in networks.modules() if TIME_EMBEDDINGS.search(type(each).__name__)]

    @property
    def schedulers(self) -> list[Any]:
        return [stock for _, _, stock in self.slots]

    def run(self, swap: Swap, steps: int, smooth: bool = False) -> Tensor:
        """The result with `swap(stock)` in place of each scheduler.

        A random network swings wildly from one timestep to the next, as no trained one does, and then no
        sampler converges. `smooth` slows its time embeddings down.
        """
        for owner, name, stock in self.slots:
            replacement = swap(stock)
            if isinstance(owner, d.ModularPipeline):
                owner.update_components(**{name: replacement})
            else:
                setattr(owner, name, replacement)
        with ExitStack() as stack, torch.random.fork_rng(devices=[]), torch.no_grad():
            for clock in self.clocks if smooth else ():
                stack.enter_context(clock.register_forward_pre_hook(_slowed))
            torch.manual_seed(0)
            return self.call(self.pipe, steps).double()


def _parts(pipe: Any) -> Iterator[tuple[Any, str, Any]]:
    """Combined pipelines hand their work to inner ones, which hold their own references."""
    for name, part in vars(pipe).items():
        if isinstance(part, d.DiffusionPipeline):
            yield from _parts(part)
        else:
            yield pipe, name, part


@torch.no_grad()
def _fill_blank_weights(networks: nn.Module) -> None:
    """Layers that start at zero would hide a fault, and some tokens start as uninitialised memory."""
    generator = torch.Generator().manual_seed(0)
    for weight in networks.parameters():
        if weight.numel() and ((weight.ndim > 1 and not weight.any()) or not weight.isfinite().all()):
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.5 / weight[0].numel() ** 0.5)


def _slowed(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (arguments[0] / SLOWDOWN, *arguments[1:]) if arguments else arguments
