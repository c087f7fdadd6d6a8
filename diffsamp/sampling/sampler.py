"""Runs a request chunk by chunk."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from typing_extensions import Unpack

from diffsamp.engine import MOST_PROCESSORS, Run, bind, nodes_a_round, start_run
from diffsamp.engine.driver import Driver
from diffsamp.engine.run import require_finite
from diffsamp.engine.widths import round_seconds, sweep_if_quicker
from diffsamp.methods import MethodOptions, chosen_plan
from diffsamp.methods.midway import midway_plan
from diffsamp.models.base import Model, check_model, per_row
from diffsamp.models.conditioning import Conditioning, placed, select
from diffsamp.plans import Plan
from diffsamp.plans.signature import traits_of
from diffsamp.sampling.guard import Guard, best_form
from diffsamp.sampling.request import Request, check_data, pieces
from diffsamp.sampling.results import Preview, Result
from diffsamp.support.devices import upload
from diffsamp.support.errors import ConvergenceWarning, ModelOutputError, check_integer, check_positive
from diffsamp.support.seeds import keys_from_noise

CPU_SCHEDULES = 2**14  # a chunk's random schedules; more would not stay in a core's cache
MOST_SWEPT_ROUNDS = 2**20  # sweeps tabulate every round of a chunk's random schedules

Callback = Callable[[Preview], None]


class Sampler:
    """A model with a plan and the way to run it. `sample` builds one for each call.

    Args:
        steps: model calls of a sequential run (default 20).
        method: auto (the default), sde, midpoint, paper, ddim, dpm++2m, unipc or ipndm.
        plan: a calibrated or stored plan, in place of `method` and `steps`. One that does not suit the model
            raises `UnsuitedPlanError`.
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
        check_finite: look for NaN at the end of each chunk. That and a calibrated plan's check are all that
            a sequential run waits for.
        strength: from 0 to 1, how far toward pure noise a `start` is taken. `steps` calls bring it back.
        differentiable: let gradients reach the noise, `start`, the conditioning and the network. Each call
            is computed again in the backward pass, so that only one call's activations are held at a time.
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
        strength: float | None = None,
        differentiable: bool = False,
        **options: Unpack[MethodOptions],
    ):
        self.model = check_model(model)
        if strength is None:
            plan = chosen_plan(model.schedule, plan, method, steps, options)
        else:
            plan = midway_plan(model.schedule, strength, plan, method, steps, options)
        self.plan, self.strength, self.differentiable = plan, strength, differentiable
        self._has_grid = options.get("sigmas") is not None
        self.measures = processors == "auto" and plan.processors == 1 and not differentiable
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
        if differentiable and self.nodes > plan.processors:
            raise ValueError("sweeps give no gradients; leave out processors, or differentiable")
        if self.nodes == plan.processors and not self.measures:  # sweeps know no heads
            self.plan = best_form(plan, model)
        self.max_rows = (
            None if max_rows is None else check_integer("max_rows", max_rows, model.rows_per_sample)
        )
        self.device = model.device if device is None else torch.device(device)
        self.tolerance, self.sweeps, self.check_finite = tolerance, sweeps, check_finite
        self._execution = precision, compile, False if differentiable else graph

    def chunks(
        self,
        shape: Sequence[int] | None = None,
        *,
        count: int | None = None,
        noise: Tensor | None = None,
        seed: int | None = None,
        first: int = 0,
        start: Tensor | None = None,
        parts: Sequence[range] | None = None,
        progress: bool = False,
        callback: Callback | None = None,
    ) -> Iterator[Result]:
        """Yield the samples in order, as many at a time as fit in one model call. See `sample`.

        `parts` picks ranges of the `count` samples to draw, in place of all.
        """
        if start is None and self.strength is not None:
            raise ValueError("strength applies to a start; pass start=")
        if start is not None:
            if self.strength is None and not self._has_grid:
                raise ValueError(
                    "start needs a strength from 0 to 1, or sigmas whose first level it is taken to"
                )
            check_data(start, "start")
        request = Request(self.model, shape, count, noise, seed, first, parts, self.device, start)
        self.plan.check_fits(self.model.schedule, request.each, self.model.guidance)
        return self._share_out(request, progress, callback)

    def round_seconds(self, count: int) -> float:
        """What one round of `count` samples takes."""
        request = Request(self.model, None, count, None, 0, 0, None, self.device)
        driver, piece = Driver(self.model, self._rows(request), *self._execution), range(count)
        with torch.no_grad():
            run = self._start(request, piece, self.nodes)
            return round_seconds(driver.tapped(run.tap), run, self._conditioning(request, piece, run.device))

    def _rows(self, request: Request) -> int:
        """In one call, without guidance's copies."""
        copies = self.model.rows_per_sample
        wanted = math.inf if self.measures else request.count * self.nodes * copies
        return (self.max_rows or self.model.default_rows(request.each, request.device, wanted)) // copies

    def _chunk_size(self, request: Request, rows: int) -> int:
        size = rows // self.nodes
        if self.plan.per_sample and self.nodes > 1:
            size = min(size, MOST_SWEPT_ROUNDS // self.plan.rounds)
        if self.plan.per_sample and request.device.type == "cpu" and self.max_rows is None:
            size = min(size, CPU_SCHEDULES)
        return max(1, size)

    def _share_out(self, request: Request, progress: bool, callback: Callback | None) -> Iterator[Result]:
        rows = self._rows(request)
        return self._draw(request, request.parts, self._chunk_size(request, rows), rows, progress, callback)

    def _draw(
        self,
        request: Request,
        parts: Sequence[range],
        size: int,
        rows: int,
        progress: bool,
        callback: Callback | None,
    ) -> Iterator[Result]:
        """`parts`, `size` samples at a time, in calls of at most `rows` rows."""

        driver = Driver(self.model, rows, *self._execution, self.group, self.differentiable)
        total = self.plan.rounds * sum(math.ceil(len(part) / size) for part in parts)
        with tqdm(total=total, unit="step", leave=False) if progress else nullcontext() as bar:
            for number, piece in enumerate(pieces(parts, size)):
                tick = None if bar is None else partial(_show, bar, number * self.plan.rounds)
                yield self._in_memory(driver, request, piece, tick, callback)

    def _in_memory(
        self,
        driver: Driver,
        request: Request,
        piece: range,
        tick: Callable[[Run], None] | None,
        callback: Callback | None,
    ) -> Result:
        """A chunk. The default rows are only an estimate, so they are halved until they fit."""
        while True:
            try:
                with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
                    return self._chunk(driver, request, piece, tick, callback)
            except torch.OutOfMemoryError:
                rows = min(driver.most_rows, len(piece) * self.nodes)
                if rows == 1 or self.max_rows is not None or self.group is not None:
                    raise
                driver.most_rows = rows // 2

    def _chunk(
        self,
        driver: Driver,
        request: Request,
        piece: range,
        tick: Callable[[Run], None] | None,
        callback: Callback | None,
    ) -> Result:
        if self.strength == 0 and request.data is not None:
            kept = request.data[piece.start : piece.stop].to(request.device, copy=True)
            return Result(self.model.decode(kept), 0, 0, True, request.seed)
        start = partial(self._start, request, piece)
        run = start(self.nodes)
        conditioning, nodes, samples = self._conditioning(request, piece, run.device), self.nodes, None
        if self.measures:
            known: dict[Hashable, int] = self.model.kept.get("widths", dict)
            kind = (
                type(self.plan),
                self.plan.rounds,
                self.tolerance,
                self._execution,
                self.model.rows_per_sample,
            )
            key = *kind, run.shape, run.device, driver.most_rows, torch.get_num_threads()
            swept = None if key in known else sweep_if_quicker(driver, start, conditioning)
            nodes = known.setdefault(key, 1 if swept is None else swept[0].width)
            run, samples = swept if swept and callback is None else (start(nodes), None)
        traits: list[Tensor] = []
        if self.plan.signature is not None:
            tick = partial(_note_traits, traits, tick)
        if samples is None:
            watch = callback and partial(_report, callback, request.first + piece.start)
            samples = driver.finish(run, conditioning, tick and partial(tick, run), watch)
        if self.check_finite and not math.isfinite(samples.detach().sum()):
            if not request.start(piece, False)[0].isfinite().all():
                raise ValueError("noise contains NaN or infinity")
            driver.finish(start(nodes), conditioning, watch=require_finite)
            raise ModelOutputError("the samples contain NaN or infinity, from the model or from overflow")
        if self.plan.signature is not None:
            # A trial is too short to repay a capture or a compilation at its own batch size.
            plain = partial(Driver, self.model, driver.most_rows, self._execution[0], graph=False)
            with torch.no_grad():
                Guard(self.model, self.plan).check(
                    plain, conditioning, samples, traits[0] if traits else None
                )
        if not run.converged:
            message = "the sweeps ended above the tolerance; allow more, or leave `sweeps` out"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return Result(
            self.model.decode(samples), run.rounds, run.evaluations, run.converged, request.seed, nodes
        )

    def _conditioning(self, request: Request, piece: range, device: torch.device) -> Conditioning:
        whole = request.conditioning
        return placed(
            whole if len(piece) == request.count else select(whole, slice(piece.start, piece.stop)), device
        )

    def _start(self, request: Request, piece: range, nodes: int) -> Run:
        x, keys = request.start(piece, self.plan.stochastic)
        if request.data is not None:
            keys = keys_from_noise(x) if keys is None and self.plan.stochastic else keys
            data = upload(request.data[piece.start : piece.stop], x.device)
            x = x.to(torch.promote_types(torch.promote_types(x.dtype, data.dtype), torch.float32))
            sigma = self.plan.at(np.zeros((1, 1), np.int64), keys, x.dtype).sigma[0, :1, 0]
            sigma = per_row(upload(sigma, x.device, x.dtype), x)
            x = self.model.schedule.alpha(sigma) * (data + sigma * x)
        return start_run(
            bind(self.plan, self.model.schedule, self.model.prediction),
            x if self.differentiable else x.detach(),
            keys,
            processors=nodes,
            tolerance=self.tolerance,
            sweeps=self.sweeps,
            scaled=request.data is not None,
            input_dtype=self.model.input_dtype,
            plain=self.differentiable,
        )


def _show(bar: tqdm, done: int, run: Run) -> None:
    bar.update(done + run.position - bar.n)


def _note_traits(traits: list[Tensor], tick: Callable[[Run], None] | None, run: Run) -> None:
    """As a tick, since a graph's buffers are another thread's as soon as the run returns."""
    if run.rounds == run.plan.rounds and (trail := run.trail()):
        traits.append(traits_of(trail))
    if tick is not None:
        tick(run)


def _report(callback: Callback, first: int, run: Run, output: Tensor) -> None:
    callback(Preview(first, run.rounds, run.sigma[: run.shape[0]], run.samples.clone(), run.denoised(output)))
