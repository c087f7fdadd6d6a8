"""`as_module`: a model and a plan as one module, to call often, train through, compile or export."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from diffsamp.engine import Binding, Run, start_run
from diffsamp.engine.binding import state_dtype
from diffsamp.engine.driver import Driver
from diffsamp.engine.graphs import Graphs, Inputs, can_capture
from diffsamp.engine.host_watch import HostWatch
from diffsamp.engine.refined import table_binding
from diffsamp.engine.run import check_state
from diffsamp.methods import MethodOptions, chosen_plan
from diffsamp.methods.registry import RANDOM_METHODS
from diffsamp.models.base import Model, check_model
from diffsamp.models.conditioning import Conditioning, placed, spread, tiled
from diffsamp.models.modes import in_eval_mode, outermost_modules
from diffsamp.models.network import Network
from diffsamp.models.snapshot import Snapshot
from diffsamp.plans import Plan
from diffsamp.plans.refined import RefinedPlan
from diffsamp.plans.signature import traits_of
from diffsamp.sampling.guard import Guard, best_form
from diffsamp.sampling.request import check_shape
from diffsamp.support.devices import ACCELERATOR
from diffsamp.support.errors import UnsuitedPlanError
from diffsamp.support.memo import Memo, is_tracing

CHECKED_CALLS = 8  # that bring their own conditioning; later ones must not wait for the device


class SamplerModule(nn.Module):
    """See `as_module`. Its parameters are the network's; no cast or `state_dict` touches the plan."""

    def __init__(self, model: Model, plan: Plan, graph: bool | None):
        super().__init__()
        if plan.per_sample:
            raise ValueError("a module's samples share their noise levels; make the plan with schedule_seed=")
        plan.check_fits(model.schedule, model.shape, model.guidance)
        plan = best_form(plan, model)
        self.model, self.plan, self.graph = model, plan, graph
        heads = plan.parts.heads if isinstance(plan, RefinedPlan) else None
        self._called = model if heads is None else model.tapped(heads.layer)
        if isinstance(model, Network) and isinstance(model.fn, nn.Module):
            self.network = model.fn
            self.training = model.fn.training
        self._graphs, self._networks = Memo(), outermost_modules(model.sources())
        with torch.inference_mode(False):
            self._binding = Binding(plan, model.schedule, model.prediction, plan.rounds)
        self._place_plan()
        # Compiled code reads only the flag, so that the count does not make it compile again.
        self._checking, self._checks_left = plan.signature is not None, CHECKED_CALLS
        self._trusted = plan.signature is None or bool(Guard(model, plan).known)
        vars(self)["forward"] = MethodType(_forward_naming(model.argument_names()), self)

    def _place_plan(self) -> None:
        """Ahead of time, since a compiler would otherwise repeat the copy to the device at every call."""
        device = self.model.device or torch.device("cpu")
        self._binding.block(0, None, device, torch.float32)
        if (bands := self.plan.bands) is not None:
            bands.on(self.model.shape or bands.shape).transform(device, torch.float32)
        if self.plan.path is not None and self.plan.path.lengths:
            self._binding.path(device)
        if isinstance(self.plan, RefinedPlan):
            table_binding(self._binding).block(0, None, device, torch.float32)
            self.plan.parts.placed(device, torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._place_plan()
        return self

    def extra_repr(self) -> str:
        return f"rounds={self.plan.rounds}, processors={self.plan.processors}"

    def _inputs(self, noise: Tensor, conditioning: Conditioning) -> Conditioning:
        model = self.model
        check_shape(model, check_state(noise, "noise").shape)
        if self.plan.fitted_for is not None:
            self.plan.fitted_for.check_shape(noise.shape[1:])
        return spread(placed(model.conditioning_with(conditioning), noise.device), noise.shape[0])

    def check(self, noise: Tensor, /, **conditioning: Any) -> None:
        """Raise `UnsuitedPlanError` if a calibrated plan does not suit this call. It waits for the device."""
        model, inputs = self.model, self._inputs(noise, conditioning)
        if self.plan.signature is None:
            return
        with torch.no_grad():
            run = start_run(self._binding, noise, plain=True)
            samples, rows = self._finish(run, inputs), len(noise) * run.width
            rows = max(rows, model.default_rows(noise.shape[1:], noise.device) // model.rows_per_sample)
            plain = partial(Driver, model, rows, graph=False)
            Guard(model, self.plan).check(plain, inputs, samples, traits_of(run.trail()))
        self._trusted = True

    def _check_if_early(self, noise: Tensor, conditioning: Conditioning) -> None:
        if is_tracing() or (noise.device.type == ACCELERATOR and not can_capture(noise.device)):
            if not self._trusted:
                raise UnsuitedPlanError(
                    "the plan was fitted for other weights, and cannot be measured while the module is "
                    "traced or captured; call the module once before that"
                )
        elif len(noise):
            self.check(noise, **conditioning)
            self._checks_left -= 1
            self._checking = bool(conditioning) and self._checks_left > 0

    def forward(self, noise: Tensor, **conditioning: Any) -> Tensor:
        """The samples that unit Gaussian `noise`, (count, ...), leads to."""
        inputs = self._inputs(noise, conditioning)
        if self._checking:
            self._check_if_early(noise, conditioning)
        if noise.is_cpu or torch.is_grad_enabled() or is_tracing():
            samples = self._finish(start_run(self._binding, noise, plain=True), inputs)
        elif self.graph is False or not can_capture(noise.device):
            samples = self._fused(noise, inputs)
        else:
            samples = self._replayed(noise, inputs)
        return self.model.decode(samples)

    def _finish(self, run: Run, conditioning: Conditioning) -> Tensor:
        call = self._called.caller(tiled(conditioning, run.width), run.shape[0] * run.width)
        return in_eval_mode(self._networks, lambda: run.finish(call))

    def _fused(self, noise: Tensor, conditioning: Conditioning) -> Tensor:
        return self._finish(start_run(self._binding, noise, input_dtype=self.model.input_dtype), conditioning)

    def _replayed(self, noise: Tensor, conditioning: Conditioning) -> Tensor:
        """The first call of a kind runs as it is. The second is watched and then captured, if it can be."""
        inputs, model = Inputs((noise, conditioning)), self.model
        if (key := inputs.key()) is None:
            return self._fused(noise, conditioning)
        graphs = self._graphs.get(noise.device, lambda: Graphs(noise.device))
        with graphs.held(key, model) as graph:
            if graph.snapshot is None or graph.refused:
                samples = self._fused(noise, conditioning)
                graph.snapshot = graph.snapshot or Snapshot(model.sources())
                return samples
            arguments = graph.fill(inputs)
            if graph.captured is not None:
                graph.captured.replay()
                return graph.result[0].clone()
            with HostWatch() as watch:
                samples = graphs.warm_up(lambda: self._fused(*arguments())).clone()
            graph.refused = watch.used_the_host or not (self.graph or graph.snapshot.holds(model.sources()))
            if not graph.refused:
                # The graph reads the plan's table, which must outlive its place in a cache.
                table = self._binding.block(0, None, noise.device, state_dtype(noise))
                graphs.capture(graph, lambda: (self._fused(*arguments()), table), model)
            return samples


def _forward_naming(names: Iterable[str]) -> Callable[..., Tensor]:
    """`forward`, with these keywords in its signature: `torch.export` has no dynamic shapes for `**`."""
    forward = FunctionType(SamplerModule.forward.__code__, globals())
    *first, rest = inspect.signature(forward).parameters.values()
    free = (name for name in names if name.isidentifier() and name not in ("self", "noise"))
    named = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in free)
    vars(forward)["__signature__"] = inspect.Signature([*first, *named, rest.replace(name="other_keywords")])
    return forward


def as_module(
    model: Model,
    *,
    steps: int | None = None,
    method: str | None = None,
    plan: Plan | None = None,
    graph: bool | None = None,
    **options: Unpack[MethodOptions],
) -> SamplerModule:
    """`as_module(model, steps=5)(noise, obs=obs)` is `sample` for that noise and conditioning, at once.

    Keywords go to the wrapped network, in place of or beside its own conditioning. The first few calls
    check that a calibrated plan suits them. Nothing else waits for the device, so nothing looks for NaN.

    Args:
        steps, method, plan, options: as for `sample`. A random method's samples share one schedule.
        graph: on CUDA with gradients off, replay a whole run as one graph. By default, unless the network is
            seen to use the host or to change its own attributes.
    """
    if method in RANDOM_METHODS and plan is None and options.get("schedule_seed") is None:
        options["schedule_seed"] = 0
    return SamplerModule(model, chosen_plan(check_model(model).schedule, plan, method, steps, options), graph)
