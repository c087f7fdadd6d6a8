"""Feeds a run with a model's outputs: batching, precision, compilation and CUDA graphs."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.graphs import RoundGraph, can_capture, graph_key
from diffsamp.engine.ranks import Call, shared_call
from diffsamp.engine.run import Run
from diffsamp.engine.stepper import Stepper
from diffsamp.errors import check_choice
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning, map_tensors, select

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
GRAPHS_KEPT = 2  # a job's full chunks and its remainder; each holds a call's activations


class Driver:
    """Calls `model` with at most `most_rows` rows at a time, not counting guidance's copies."""

    def __init__(
        self,
        model: Model,
        most_rows: int,
        precision: str = "fp32",
        compile: bool = False,
        graph: bool | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ):
        check_choice("precision", precision, PRECISIONS)
        self.model, self.most_rows, self.precision, self.compile = model, most_rows, precision, compile
        self.graph = model.replayable if graph is None else graph
        self.call: Call = model
        if compile:
            # Dynamo keeps compiled code on the function, so this costs nothing the second time.
            self.call = torch.compile(model.__call__)
        if group is not None:
            self.call, self.graph = partial(shared_call, self.call, group), False

    def evaluate(
        self, x: Tensor, time: Tensor, conditioning: Conditioning, needed: np.ndarray | None = None
    ) -> Tensor:
        """The model's outputs for inputs shaped (node, sample, ...); zeros where not `needed`."""
        nodes, count = time.shape
        rows, times = x.flatten(0, 1), time.flatten().contiguous()
        if nodes > 1:
            conditioning = map_tensors(
                lambda part: part if len(part) == 1 else torch.cat([part] * nodes), conditioning
            )
        if needed is None:
            return self._call_in_parts(rows, times, conditioning).unflatten(0, (nodes, count))
        chosen = torch.from_numpy(np.flatnonzero(needed)).to(x.device, non_blocking=True)
        outputs = self._call_in_parts(rows[chosen], times[chosen], select(conditioning, chosen))
        return outputs.new_zeros(rows.shape).index_copy_(0, chosen, outputs).view(x.shape)

    def _call_in_parts(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        # Autocast's cache of weights would not outlive a graph's capture.
        lowered = self.precision != "fp32"
        with (
            torch.autocast(x.device.type, PRECISIONS[self.precision], cache_enabled=False)
            if lowered
            else nullcontext()
        ):
            if len(x) <= self.most_rows:
                return self.call(x, time, conditioning)
            parts = (slice(first, first + self.most_rows) for first in range(0, len(x), self.most_rows))
            return torch.cat([self.call(x[part], time[part], select(conditioning, part)) for part in parts])

    def finish(
        self,
        run: Run,
        conditioning: Conditioning,
        tick: Callable[[], None] = lambda: None,
        watch: Callable[[Run, Tensor], None] | None = None,
    ) -> None:
        """Take `run` to its end. `watch` sees each round's outputs, and `tick` follows each round."""
        if self.graph and watch is None and isinstance(run, Stepper) and can_capture(run):
            self._round_graph(run, conditioning).finish(run, self.evaluate, conditioning, tick)
        while not run.done:
            output = self.evaluate(run.x, run.time, conditioning, run.needed)
            if watch is not None:
                watch(run, output)
            run.advance(output)
            tick()

    def _round_graph(self, run: Stepper, conditioning: Conditioning) -> RoundGraph:
        graphs: dict[Hashable, Any] = self.model.graphs
        key = graph_key(run, conditioning), self.model.graph_key, self.most_rows, self.precision, self.compile
        graphs[key] = graphs.pop(key, None) or RoundGraph(run, conditioning)
        while len(graphs) > GRAPHS_KEPT:
            del graphs[next(iter(graphs))]
        return graphs[key]
