"""Feeds a run with a model's outputs: batching, precision, compilation and CUDA graphs."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diffsamp.engine.graphs import Graphs, Inputs, can_capture
from diffsamp.engine.precision import PRECISIONS, lowered
from diffsamp.engine.ranks import shared_call
from diffsamp.engine.run import Run
from diffsamp.models.base import Call, Model
from diffsamp.models.conditioning import Conditioning, select, tiled
from diffsamp.models.modes import evaluating
from diffsamp.support.errors import check_choice

NO_GRADIENTS = (
    "the model gives no gradient of its output; does it run under torch.no_grad, or outside PyTorch?"
)

_compiled = cache(torch.compile)


class Driver:
    """Calls `model` with at most `most_rows` rows at a time, not counting guidance's copies.

    Make one for each job: with a lower `precision`, it reads the model's weights when it is made.
    """

    def __init__(
        self,
        model: Model,
        most_rows: int,
        precision: str = "fp32",
        compile: bool = False,
        graph: bool | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        differentiable: bool = False,
    ):
        check_choice("precision", precision, PRECISIONS)
        self.most_rows, self.compile, self.group = most_rows, compile, group
        self.graph = (model.replayable if graph is None else graph) and group is None
        self.autocast = None if precision == "fp32" else PRECISIONS[precision]
        self.differentiable, pure = differentiable, (model.replayable or self.graph) and not differentiable
        self.model = lowered(model, self.autocast) if self.autocast and pure else model

    def caller(self, conditioning: Conditioning, count: int) -> Call:
        """The model, for any number of nodes of `count` samples with this conditioning."""
        calls: dict[int, Call] = {}

        def call(x: Tensor, time: Tensor) -> Tensor:
            rows = x.shape[0]
            if rows not in calls:
                calls[rows] = self._in_parts(tiled(conditioning, rows // count), rows)
            if self.autocast is None:
                return calls[rows](x, time)
            with torch.autocast(x.device.type, self.autocast):
                return calls[rows](x, time)

        return call

    def _in_parts(self, conditioning: Conditioning, rows: int) -> Call:
        most = self.most_rows
        if rows <= most:
            return self._at_once(conditioning, rows)
        parts = [slice(first, min(first + most, rows)) for first in range(0, rows, most)]
        calls = [(part, self._at_once(select(conditioning, part), part.stop - part.start)) for part in parts]
        return lambda x, time: torch.cat([call(x[part], time[part]) for part, call in calls])

    def _at_once(self, conditioning: Conditioning, rows: int) -> Call:
        call = self._direct(conditioning, rows)
        return partial(self._checkpointed, call) if self.differentiable else call

    def _checkpointed(self, call: Call, x: Tensor, time: Tensor) -> Tensor:
        def compute(x: Tensor, time: Tensor) -> Tensor:
            with evaluating(self.model.sources()):  # the backward pass comes after the run
                return call(x.clone(), time.clone())

        output = checkpoint(compute, x, time, use_reentrant=False)
        if x.requires_grad and torch.is_grad_enabled() and not output.requires_grad:
            raise ValueError(NO_GRADIENTS)
        return output

    def _direct(self, conditioning: Conditioning, rows: int) -> Call:
        if self.group is None and not self.compile:
            return self.model.caller(conditioning, rows)
        call = self._call_compiled if self.compile else self.model
        if self.group is not None:
            return partial(shared_call, call, self.group, conditioning=conditioning)
        return partial(call, conditioning=conditioning)

    def _call_compiled(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        def rehearse() -> bool:
            self.model(x[:1].clone(), time[:1].clone(), select(conditioning, slice(1)))
            return True

        # A cache that the first call fills would make the second compile again, within a capture.
        self.model.kept.get(("rehearsed", x.device, x.dtype), rehearse)
        return _compiled(type(self.model).__call__)(self.model, x, time, conditioning)

    def graphs(self, device: torch.device) -> Graphs:
        """They stay with the model's family, since `sample` has no other place to keep them between calls."""
        return self.model.kept.get(("graphs", device), lambda: Graphs(device))

    def finish(
        self,
        run: Run,
        conditioning: Conditioning,
        tick: Callable[[], None] | None = None,
        watch: Callable[[Run, Tensor], None] | None = None,
    ) -> Tensor:
        """Take a fresh `run` to its samples. `watch` sees each round's outputs; `tick` follows it."""
        with evaluating(self.model.sources()):
            return self.tapped(run.tap)._finish(run, conditioning, tick, watch)

    def tapped(self, layer: int | None) -> "Driver":
        if layer is None:
            return self
        driver = copy.copy(self)
        driver.model = self.model.tapped(layer)
        return driver

    def _finish(
        self,
        run: Run,
        conditioning: Conditioning,
        tick: Callable[[], None] | None,
        watch: Callable[[Run, Tensor], None] | None,
    ) -> Tensor:
        if self.graph and watch is None and run.fused and can_capture(run.device):
            inputs = Inputs(conditioning)
            if (key := inputs.key()) is not None:
                return self._replay(run, inputs, key, tick)
        run.fixed_width = self.compile
        call = self.caller(conditioning, run.shape[0])
        # Autocast keeps the weights that it has cast until its outermost block ends.
        with nullcontext() if self.autocast is None else torch.autocast(run.device.type, enabled=False):
            if tick is None and watch is None:
                return run.finish(call)
            while not run.done:
                output = call(run.x, run.time)
                if watch is not None:
                    watch(run, output)
                run.advance(output)
                if tick is not None:
                    tick()
        return run.samples

    def _replay(self, run: Run, inputs: Inputs, key: object, tick: Callable[[], None] | None) -> Tensor:
        graphs, run.fixed_width = self.graphs(run.device), True
        with graphs.held(
            (run.graph_key(), key, self.most_rows, self.autocast, self.compile), self.model
        ) as graph:
            run.move_into(graph.adopt)
            conditioning = graph.fill(inputs)

            def work() -> None:
                run.launch(self.caller(conditioning(), run.shape[0])(run.x, run.time))

            while not run.done:
                if graph.captured is None:  # the first round is the warm-up, so no evaluation is added
                    graphs.warm_up(work)
                    graphs.capture(graph, work, self.model)
                else:
                    graph.captured.replay()
                run.count_round()
                if tick is not None:
                    tick()
            return run.samples
