"""One round, the model call and the fused kernel, as a CUDA graph that every round replays."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from diffsamp.engine import rounds
from diffsamp.engine.stepper import Stepper
from diffsamp.models.conditioning import Conditioning, map_tensors, tensors
from diffsamp_kernels.advance import TIME

Evaluate = Callable[[Tensor, Tensor, Conditioning], Tensor]  # inputs and times, (node, sample, ...)


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Do `work` once, which also warms it up, and return a function that replays it."""
    # Capture changes generator state in place, which fails later if that was made in inference mode.
    # Weights that the caller's autocast has cached would not outlive it.
    uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad(), uncached:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog or a data loader's, may go on using CUDA.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            work()
    return graph.replay


def can_capture(run: Stepper) -> bool:
    """Only the Triton kernel reads the round's number from the device."""
    return rounds.uses_triton(run.history.device, run.history.dtype)


def graph_key(run: Stepper, conditioning: Conditioning) -> Hashable:
    """What a graph fixes. Weights, schedules, seeds and the values of conditioning are data."""
    layout = repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype), conditioning))
    return (
        run.shape,
        run.history.shape,
        run.row.shape,
        run.state.device,
        run.input_dtype,
        bool(run.plan.noisy),
        run.plan.bands,
        layout,
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


class RoundGraph:
    """The fixed buffers of a captured round, which serve any run with the same `graph_key`."""

    def __init__(self, run: Stepper, conditioning: Conditioning):
        with torch.inference_mode(False):  # later runs may be outside inference mode
            self.history = torch.empty_like(run.history)
            self.state = torch.empty_like(self.history[0])
            self.input = self.state.to(run.input_dtype)
            self.row = run.row.new_empty(run.row.shape)
            self.keys = torch.empty_like(run.keys) if run.plan.noisy and run.keys is not None else None
            self.conditioning = map_tensors(torch.empty_like, conditioning)
        self.bands = run.binding.bands
        self.replay: Callable[[], None] | None = None

    def finish(
        self, run: Stepper, evaluate: Evaluate, conditioning: Conditioning, tick: Callable[[], None]
    ) -> None:
        """Take a fresh `run` to its end, calling `tick` after each round."""

        def work() -> None:
            x = self.input.view(len(self.state), *shape)
            time = self.row[:, : None if self.bands is None else 1, TIME].expand(x.shape[:2])
            output = evaluate(x, time, self.conditioning).reshape(self.state.shape)
            buffers = self.state, self.input
            rounds.advance_round(
                self.state, output, self.history, self.row, self.keys, 0, self.bands, x.dtype, buffers
            )

        shape = run.shape
        self.state.copy_(run.state)
        self.input.copy_(run.state)
        for fixed, given in zip(tensors(self.conditioning), tensors(conditioning), strict=True):
            fixed.copy_(given)
        if self.keys is not None and run.keys is not None:
            self.keys.copy_(run.keys)
        while not run.done:
            self.row.copy_(run.row)
            if self.replay is None:
                self.replay = capture(work, self.state.device)
            else:
                self.replay()
            run.next_round()
            tick()
        run.state = self.state.clone()
