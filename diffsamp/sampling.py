"""`sample`: from a model and a request to samples."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.engine import Run, nodes_a_round, start_run
from diffsamp.engine.driver import Driver
from diffsamp.engine.run import require_finite
from diffsamp.engine.widths import sweep_if_quicker
from diffsamp.errors import ConvergenceWarning, ModelOutputError, check_integer, check_positive
from diffsamp.methods import make_plan
from diffsamp.models.base import Model, default_device
from diffsamp.models.conditioning import Conditioning, check_rows, select
from diffsamp.plans import Plan
from diffsamp.seeds import resolve_seed, sample_keys, start_noise

MOST_PROCESSORS = 4096  # a sweep solves a triangular system of this size for each sample
CPU_SCHEDULES = 2**14  # a chunk's random schedules; more would not stay in a core's cache

_measured: WeakKeyDictionary[Model, dict[Hashable, int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Result:
    samples: Tensor
    rounds: int  # model calls that had to wait for each other, for the sample that needed the most
    evaluations: int  # model evaluations of that sample; guidance's two count as one
    converged: bool  # False only if a fixed number of `sweeps` ended above the tolerance
    seed: int | None  # None if noise came without a seed
    processors: int = 1  # noise levels in each model call


@dataclass(frozen=True)
class Preview:
    """What a callback sees after each model call."""

    first: int  # index of this chunk's first sample
    round: int  # counted from 0 in each chunk
    sigma: Tensor  # noise level of each sample
    x: Tensor  # the model's input there
    denoised: Tensor  # its estimate of the final samples


class Sampler:
    """A model with a plan and the way to run it. `sample` builds one for each call.

    Args:
        steps: model calls of a sequential run (default 20).
        method: auto (the default), midpoint, paper, ddim, dpm++2m, unipc or ipndm.
        plan: a calibrated or stored plan, in place of `method` and `steps`.
        processors: noise levels evaluated in one batched call. "auto" measures, once for each model and
            kind of run, and stays sequential unless sweeps prove quicker.
        tolerance: how far, relative to its noise level, an input may still move when its node is
            settled. At 0 a parallel run equals the sequential one.
        sweeps: a fixed number of sweeps for each window, as in the paper, in place of `tolerance`.
        max_rows: the most rows in one call of the model, guidance's copies included.
        device: by default the model's, else the noise's, else CUDA where present.
        precision: fp32, or fp16 or bf16 to call the model under autocast. The state stays float32.
        compile: call the model through `torch.compile`.
        graph: replay rounds as a CUDA graph. On by default for loaded and analytic models; turn it on
            for a wrapped one that has no Python side effects.
        check_finite: look for NaN at the end of each chunk, the one synchronisation of a sequential run.
        options: for the method; see `make_plan`.
    """

    group: "torch.distributed.ProcessGroup | None" = None  # ranks that share the rows of each model call

    def __init__(
        self,
        model: Model,
        *,
        steps: int | None = None,
        method: str | None = None,
        plan: Plan | None = None,
        processors: int | Literal["auto"] | None = None,
        tolerance: float | None = None,
        sweeps: int | None = None,
        max_rows: int | None = None,
        device: torch.device | str | None = None,
        precision: str = "fp32",
        compile: bool = False,
        graph: bool | None = None,
        check_finite: bool = True,
        **options: Any,
    ):
        if not isinstance(model, Model):
            raise TypeError(
                f"expected a diffsamp model, got {type(model).__name__}; use diffsamp.load for a checkpoint "
                "or diffsamp.wrap for a network"
            )
        if plan is None:
            plan = make_plan(model.schedule, "auto" if method is None else method, steps, **options)
        elif not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan, got {type(plan).__name__}; read a file with Plan.load")
        elif method is not None or options or steps not in (None, plan.rounds):
            raise ValueError(f"the plan already sets the method, its options and {plan.rounds} steps")
        self.measures = processors == "auto" and plan.processors == 1
        if processors == "auto":
            if sweeps is not None:
                raise ValueError("sweeps needs a number of processors, not 'auto'")
            processors = None
        if processors is not None:
            processors = check_integer("processors", processors, 1, MOST_PROCESSORS)
        if tolerance is not None:
            check_positive("tolerance", tolerance, or_zero=True)
        self.nodes = nodes_a_round(plan, processors)
        if sweeps is not None and self.nodes == plan.processors and processors != 1:
            raise ValueError("sweeps applies to a sequential method run on two or more processors")
        self.model, self.plan, self.check_finite = model, plan, check_finite
        self.max_rows = (
            None if max_rows is None else check_integer("max_rows", max_rows, model.rows_per_sample)
        )
        self.device = model.device if device is None else torch.device(device)
        self._driver = partial(Driver, model, precision=precision, compile=compile, graph=graph)
        self._start = partial(
            start_run,
            plan,
            model.schedule,
            model.prediction,
            tolerance=tolerance,
            sweeps=sweeps,
            input_dtype=model.input_dtype,
        )
        self._kind = type(plan), plan.rounds, tolerance, precision, compile, graph

    def device_for(self, noise: Tensor | None) -> torch.device:
        return self.device or (default_device() if noise is None else noise.device)

    def _rows(self, each: tuple[int, ...]) -> int:
        return (self.max_rows or self.model.default_rows(each)) // self.model.rows_per_sample

    def chunk_size(self, each: tuple[int, ...], device: torch.device) -> int:
        """How many samples of shape `each` run together."""
        size = max(1, self._rows(each) // self.nodes)
        cramped = self.plan.per_sample and device.type == "cpu" and self.max_rows is None
        return min(size, CPU_SCHEDULES) if cramped else size

    def chunks(
        self,
        shape: Sequence[int] | None = None,
        *,
        count: int | None = None,
        noise: Tensor | None = None,
        seed: int | None = None,
        first: int = 0,
        parts: Sequence[range] | None = None,
        progress: bool = False,
        callback: Callable[[Preview], None] | None = None,
    ) -> Iterator[Result]:
        """Yield the samples in order, as many at a time as fit in one model call. See `sample`.

        `parts` picks ranges of the `count` samples to draw, in place of all.
        """
        count, *rest = batch_shape(self.model, shape, count, noise)
        each = tuple(rest)
        self.plan.check_fits(self.model.schedule, each, self.model.guidance)
        check_rows(self.model.conditioning, count)
        check_integer("first", first, 0)
        seed = None if seed is None and noise is not None else resolve_seed(seed)
        parts = [range(count)] if parts is None else parts
        if any(part.step != 1 or part.start < 0 or part.stop > count for part in parts):
            raise ValueError(f"parts must be ranges of consecutive samples within range({count})")
        device = self.device_for(noise)
        driver, size = self._driver(self._rows(each), group=self.group), self.chunk_size(each, device)

        def start(part: slice, nodes: int) -> Run:
            keys = None
            if seed is not None and (noise is None or self.plan.stochastic):
                keys = sample_keys(seed, range(first, first + count)[part], device)
                if noise is None:
                    return self._start(start_noise(keys, each), keys, processors=nodes)
            assert noise is not None
            given = noise[part].detach().to(device, non_blocking=noise.is_cpu)
            return self._start(given, keys, processors=nodes)

        def begin(part: slice, conditioning: Conditioning) -> Run:
            if not self.measures:
                return start(part, self.nodes)
            known = _measured.setdefault(self.model, {})
            key = *self._kind, part.stop - part.start, each, device, driver.most_rows, torch.get_num_threads()
            if key not in known:
                swept = sweep_if_quicker(driver, partial(start, part), conditioning)
                known[key] = 1 if swept is None else len(swept.x)
                if swept is not None and callback is None:
                    return swept
            return start(part, known[key])

        def tick(done: int, run: Run) -> None:
            if bar is not None:
                bar.update(done + run.position - bar.n)

        total = self.plan.rounds * sum(math.ceil(len(part) / size) for part in parts)
        with tqdm(total=total, unit="step", leave=False) if progress else nullcontext() as bar:
            for number, piece in enumerate(pieces(parts, size)):
                part = slice(piece.start, piece.stop)
                conditioning = select(self.model.conditioning, part, device)
                with torch.no_grad():
                    run = begin(part, conditioning)
                    nodes = len(run.x)
                    watch = None if callback is None else partial(_report, callback, first + piece.start)
                    driver.finish(run, conditioning, partial(tick, number * self.plan.rounds, run), watch)
                    if self.check_finite and not run.samples.isfinite().all():
                        if noise is not None and not noise[part].isfinite().all():
                            raise ValueError("noise contains NaN or infinity")
                        driver.finish(start(part, nodes), conditioning, watch=require_finite)
                        raise ModelOutputError(
                            "the samples contain NaN or infinity, from the model or from overflow"
                        )
                if not run.converged:
                    message = "the sweeps ended above the tolerance; allow more, or leave `sweeps` out"
                    warnings.warn(message, ConvergenceWarning, stacklevel=2)
                yield Result(
                    self.model.decode(run.samples), run.rounds, run.evaluations, run.converged, seed, nodes
                )


def pieces(parts: Iterable[range], size: int) -> Iterator[range]:
    """`parts`, cut to at most `size` samples each."""
    return (part[low : low + size] for part in parts for low in range(0, len(part), size))


def _report(callback: Callable[[Preview], None], first: int, run: Run, output: Tensor) -> None:
    callback(
        Preview(first, run.rounds, run.sigma[0].expand(len(run.samples)), run.x[0], run.denoised(output))
    )


def batch_shape(
    model: Model, shape: Sequence[int] | None, count: int | None, noise: Tensor | None
) -> tuple[int, ...]:
    if shape is not None and not isinstance(shape, Sequence):
        raise ValueError(f"shape must be (count, ...), got {shape!r}")
    if noise is not None:
        if not isinstance(noise, Tensor) or not noise.is_floating_point():
            raise ValueError("noise must be a floating-point tensor of unit Gaussians")
        if shape is not None and tuple(shape) != noise.shape:
            raise ValueError(f"shape {tuple(shape)} differs from the noise's, {tuple(noise.shape)}")
        shape = noise.shape
    elif shape is None:
        if count is None or model.shape is None:
            raise ValueError("give shape=(count, ...), noise, or count for a model that knows its shape")
        shape = (check_integer("count", count), *model.shape)
    sizes = tuple(check_integer("each size in shape", size) for size in shape)
    if not sizes or count not in (None, sizes[0]):
        raise ValueError(f"shape must start with the number of samples, got {sizes}")
    if model.shape is not None and sizes[1:] != model.shape:
        expected = ", ".join(map(str, ("count", *model.shape)))
        raise ValueError(f"shape {sizes} does not fit this model, which needs ({expected})")
    return sizes


def sample(
    model: Model,
    shape: Sequence[int] | None = None,
    *,
    count: int | None = None,
    noise: Tensor | None = None,
    seed: int | None = None,
    first: int = 0,
    progress: bool = False,
    callback: Callable[[Preview], None] | None = None,
    **settings: Any,
) -> Result:
    """Draw samples from `model`.

    Args:
        shape: (count, ...). `count` alone does for a model that knows its shape.
        noise: unit Gaussians to start from, in place of `shape`. With float64 the whole run is float64.
        seed, first: sample i depends on `seed` and `first` + i, and on nothing else. Without a seed,
            one is drawn, or given `noise` decides any further randomness.
        progress: show a progress bar.
        callback: gets a `Preview` after each model call. An exception from it ends the run.
        settings: `steps`, `method`, `plan`, `processors` and the rest of `Sampler`'s arguments.
    """
    sampler = Sampler(model, **settings)
    return joined(
        sampler.chunks(
            shape, count=count, noise=noise, seed=seed, first=first, progress=progress, callback=callback
        )
    )


def joined(chunks: Iterable[Result]) -> Result:
    parts = list(chunks)
    if len(parts) == 1:
        return parts[0]
    return Result(
        torch.cat([part.samples for part in parts]),
        max(part.rounds for part in parts),
        max(part.evaluations for part in parts),
        all(part.converged for part in parts),
        parts[0].seed,
        max(part.processors for part in parts),
    )
