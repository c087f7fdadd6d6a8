"""The ways in which users call diffsamp, as loops to time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffsamp.engine.precision import PRECISIONS
from diffsamp.evaluation.peers import Loop, engine_loop
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning, expand, placed
from diffsamp.models.network import Network
from diffsamp.module import as_module
from diffsamp.sampling import Result


def _given(model: Model, noise: Tensor) -> Conditioning:
    """The model's conditioning as a user passes it: on the device, with a row a sample."""
    return expand(placed(model.conditioning.get("conditional", {}), noise.device), len(noise))


def module_loop(model: Model, noise: Tensor, precision: str, compile: bool, **settings: Any) -> Loop:
    module = as_module(model, **settings)
    run = torch.compile(module, fullgraph=True) if compile else module
    conditioning, plan = _given(model, noise), module.plan
    if precision != "fp32":
        run = torch.autocast(noise.device.type, PRECISIONS[precision])(run)
    return lambda: Result(run(noise, **conditioning), plan.rounds, plan.evaluations, True, None)


def conditioned_loop(model: Model, noise: Tensor, **settings: Any) -> Loop:
    """`sample`, with conditioning that is set anew at each call."""
    if not (isinstance(model, Network) and (conditioning := _given(model, noise))):
        return engine_loop(model, noise, **settings)
    guidance = model.conditioning.get("unconditional"), model.guidance
    return lambda: engine_loop(model.conditioned(conditioning, *guidance), noise, **settings)()


def bare_calls(model: Model, noise: Tensor, steps: int, **execution: Any) -> Loop:
    """What any sampler must pay: its calls of the network, in eager float32, with nothing between them."""
    if not isinstance(model, Network):
        raise ValueError("only a network has bare calls")
    time, conditioning = noise.new_ones(len(noise)), _given(model, noise)

    def loop() -> Result:
        for _ in range(steps):
            model.fn(noise, time, **conditioning)
        return Result(noise[:0], steps, steps, True, None)

    return loop


INTERFACES: dict[str, Callable[..., Loop]] = {
    "sample": conditioned_loop,
    "module": module_loop,
    "calls": bare_calls,
}
