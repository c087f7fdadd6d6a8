"""CUDA graphs, and the buffers that they read."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from diffsamp.models.base import Model
from diffsamp.models.snapshot import Snapshot
from diffsamp.support import devices

Outcome = TypeVar("Outcome")

GRAPHS_KEPT = 4  # they share one pool for the model's activations, but each has its own state
CONSTANTS = (bool, int, float, complex, str, bytes, type(None), Enum, torch.dtype, torch.device)

_capturing = threading.Lock()  # a process can capture only one graph at a time


def can_capture(device: torch.device) -> bool:
    """Within the caller's own capture, our work joins that graph."""
    return (
        device.type == devices.ACCELERATOR
        and not torch.get_device_module(device).is_current_stream_capturing()
    )


class Inputs:
    """A tree of arguments, as the tensors that a graph copies and the rest, which it fixes."""

    def __init__(self, tree: Any):
        self.leaves, self.structure = tree_flatten(tree)
        first: dict[int, int] = {}  # a tensor that is given twice gets one buffer
        self.places = [
            first.setdefault(id(leaf), place) if isinstance(leaf, Tensor) else place
            for place, leaf in enumerate(self.leaves)
        ]

    def key(self) -> tuple[Any, ...] | None:
        """None if some argument is an object that could change unseen."""
        if not all(isinstance(leaf, (Tensor, *CONSTANTS)) for leaf in self.leaves):
            return None
        described = (
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else (type(leaf), leaf)
            for leaf in self.leaves
        )
        return self.structure, *described, *self.places


class Graph:
    def __init__(self) -> None:
        self.buffers: dict[Hashable, Tensor] = {}
        self.captured: Any = None
        self.result: Any = None  # of the captured work; each replay writes its tensors anew
        self.snapshot: Snapshot | None = None
        self.refused = False  # found unfit for capture

    def adopt(self, name: Hashable, tensor: Tensor, filled: bool = True) -> Tensor:
        """The buffer of this name, with the values of `tensor` if `filled`."""
        if name not in self.buffers:
            with torch.inference_mode(False):  # later runs may be outside inference mode
                self.buffers[name] = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        return self.buffers[name].copy_(tensor) if filled else self.buffers[name]

    def fill(self, inputs: Inputs) -> Callable[[], Any]:
        """Copy `inputs` into buffers. The function returned gives the same tree, made of those."""
        leaves = [
            self.adopt(place, leaf) if isinstance(leaf, Tensor) else leaf
            for place, leaf in zip(inputs.places, inputs.leaves, strict=True)
        ]
        return lambda: inputs.structure.unflatten(leaves)


class Graphs:
    """The graphs of one model on one device. One thread at a time may use them."""

    def __init__(self, device: torch.device):
        self._device, self._backend = device, torch.get_device_module(device)
        self._graphs: dict[Hashable, Graph] = {}
        self._lock = threading.RLock()
        self._side = self._backend.Stream(device)  # memory is reused only within a stream
        self._last_stream = self._backend.current_stream(device)

    @contextmanager
    def held(self, key: Hashable, model: Model) -> Iterator[Graph]:
        """The graph for `key`. It is a new one, if none was captured from `model` as that now is."""
        with self._lock:
            stream = self._backend.current_stream(self._device)
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            key = key, model.guidance, devices.arithmetic(self._device)
            graph = self._graphs.pop(key, None) or Graph()
            if graph.snapshot is not None and not graph.snapshot.holds(model.sources()):
                graph = Graph()
            self._graphs[key] = graph
            if len(self._graphs) > GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
            yield graph

    def warm_up(self, work: Callable[[], Outcome]) -> Outcome:
        """Do `work` for real, where it will be captured, so that libraries set themselves up there."""
        self._side.wait_stream(self._last_stream)
        try:
            with self._on_the_side():
                return work()
        finally:
            self._last_stream.wait_stream(self._side)

    def capture(self, graph: Graph, work: Callable[[], Any], model: Model) -> None:
        """Record `work`, without doing it."""
        captured = self._backend.CUDAGraph()
        pool = next((each.captured.pool() for each in self._graphs.values() if each.captured), None)
        with _capturing, self._on_the_side():
            self._backend.empty_cache()  # the pool cannot use what the warm-up left cached
            # Other threads, such as NCCL's watchdog or a data loader's, may go on using the device.
            captured.capture_begin(pool, capture_error_mode="thread_local")
            try:
                graph.result = work()
            finally:
                captured.capture_end()
        graph.captured, graph.snapshot = captured, Snapshot(model.sources())

    @contextmanager
    def _on_the_side(self) -> Iterator[None]:
        # Capture changes generator state in place, which fails later if that was made in inference mode.
        # Weights that the caller's autocast has cached would not outlive it.
        kind = self._device.type
        uncached = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)
        with self._backend.stream(self._side), uncached, torch.inference_mode(False), torch.no_grad():
            yield
