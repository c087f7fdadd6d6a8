"""Run a pipeline parallel in time."""

from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffsamp.diffusers.calls import bound_options, check_call, check_pipeline, guidance, rescale
from diffsamp.diffusers.relay import Relay, Request
from diffsamp.diffusers.scheduler import DiffsampScheduler, generator_keys
from diffsamp.engine import MOST_PROCESSORS, bind, start_run
from diffsamp.plans import Plan, Rounds
from diffsamp.plans.signature import traits_of
from diffsamp.support.errors import check_integer, check_positive


class FirstRounds(Plan):
    """The part of a sequential plan that comes before a refiner's."""

    def __init__(self, plan: Plan, rounds: int):
        self.whole, self.rounds, self.depth, self.basis = plan, rounds, plan.depth, plan.basis
        self.path, self.noisy = plan.path, frozenset(index for index in plan.noisy if index < rounds)

    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        return self.whole.at(index, keys, dtype)


class ParallelPipeline:
    """Takes the pipeline's own arguments. `rounds` and `evaluations` describe the latest call."""

    rounds = evaluations = 0

    def __init__(self, pipe: Any, processors: int | None, tolerance: float | None, plan: Any):
        check_pipeline(pipe)
        self.pipe = pipe
        self.processors = (
            None if processors is None else check_integer("processors", processors, 1, MOST_PROCESSORS)
        )
        self.tolerance = None if tolerance is None else check_positive("tolerance", tolerance, or_zero=True)
        self._planned = (
            None if plan is None else DiffsampScheduler.from_config(pipe.scheduler.config, plan=plan)
        )
        if processors is None and self.scheduler.plan is None:
            raise ValueError("give processors, or a parallel plan")

    @property
    def scheduler(self) -> DiffsampScheduler:
        scheduler = self._planned or self.pipe.scheduler
        if not isinstance(scheduler, DiffsampScheduler):
            raise ValueError(
                f"{type(scheduler).__name__} cannot run parallel in time; first set "
                "pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config)"
            )
        return scheduler

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        options = bound_options(self.pipe, *arguments, **options)
        check_call(self.pipe, options)
        if self.scheduler.plan is not None:
            options.setdefault("num_inference_steps", self.scheduler.plan.rounds)
        relay = Relay(self.pipe, self.scheduler, options)
        relay.scheduler.link(guidance(self.pipe, options), rescale(self.pipe, options))
        return relay(partial(self._loop, relay))

    def _loop(self, relay: Relay, start: Tensor) -> Generator[Request, Tensor, Tensor]:
        scheduler = relay.scheduler
        # Wan's video-to-video tells where it starts only by how many timesteps it takes.
        left = getattr(relay.pipe, "_num_timesteps", None) if "video" in relay.options else None
        first = None if left is None else scheduler.timesteps[-left]
        whole = plan = scheduler.plan_for(start, first, relay.options.get("eta") or 0.0)
        if relay.options.get("denoising_end") is not None and relay.pipe.num_timesteps < plan.rounds:
            if (plan.noisy and not plan.path) or plan is scheduler.plan:
                raise ValueError("denoising_end cannot cut short a calibrated plan or a run with segments")
            plan = FirstRounds(plan, relay.pipe.num_timesteps)
        binding = bind(plan, scheduler.schedule, scheduler.prediction)
        timeline = scheduler.timeline
        run = start_run(
            binding,
            start / timeline.latent_scale(timeline.first),
            processors=self.processors,
            tolerance=self.tolerance,
            scaled=True,
        )
        while not run.done:
            output = yield Request(run.x, run.time)
            if plan.noisy and not run.rounds and relay.generator is not None:
                run.keys = generator_keys(relay.generator, start)
            run.advance(output)
        if plan.signature is not None and (trail := run.trail()):
            plan.signature.check(traits_of(trail))
        self.rounds, self.evaluations = run.rounds, run.evaluations
        samples = scheduler.result(run.samples) if plan is whole else run.samples
        return samples * timeline.latent_scale(timeline.first + plan.rounds)


def parallel(
    pipe: Any, processors: int | None = None, *, tolerance: float | None = None, plan: Any = None
) -> ParallelPipeline:
    """`parallel(pipe, processors=8)(prompt, ...)` evaluates several timesteps in each network call.

    Args:
        processors: timesteps in one call. A parallel plan sets its own.
        tolerance: as in `diffsamp.sample`; at 0 the result is the sequential pipeline's.
        plan: a calibrated plan or the path of one, in place of the scheduler's method or plan.
    """
    return ParallelPipeline(pipe, processors, tolerance, plan)
