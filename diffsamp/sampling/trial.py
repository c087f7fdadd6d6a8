"""Measures a plan against `auto` on a few samples, each compared with a longer run."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from diffsamp.engine import Run, bind, start_run
from diffsamp.engine.driver import Driver
from diffsamp.methods import make_plan
from diffsamp.models.conditioning import Conditioning, placed, select, tensors
from diffsamp.plans import Plan
from diffsamp.plans.signature import traits_of
from diffsamp.support.errors import ModelOutputError, UnsuitedPlanError
from diffsamp.support.seeds import randn

WORST_RATIO = 1.5  # of the plan's error to auto's
UNSURE_RATIO = 1.25  # the limit when the samples run out before the answer is clear
BATCHES = 8
EXACT = 1e-4  # of the samples' size: a smaller error is rounding
FIRST = 2**49  # far from the indices that `sample` and calibration reach


class Verdict(NamedTuple):
    errors: Tensor
    auto_errors: Tensor
    traits: Tensor


class Trial:
    """Of `plan` on samples shaped like `like`, (count, ...), whose rows of conditioning it goes round."""

    def __init__(self, driver: Driver, plan: Plan, conditioning: Conditioning, like: Tensor):
        self.driver, self.plan, self.conditioning, self.like = driver, plan, conditioning, like
        # Small samples are cheap, and their errors vary more.
        self.size = min(128, max(8, 2**14 // math.prod(like.shape[1:])))
        rows = max((len(tensor) for tensor in tensors(conditioning)), default=1)
        self._rows = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")

    def _run(self, plan: Plan, batch: int) -> Run:
        model, like, first = self.driver.model, self.like, batch * self.size
        noise = randn((self.size, *like.shape[1:]), 0, first=FIRST + first, device=like.device).to(like.dtype)
        rows = self._rows[torch.arange(first, first + self.size, device="cpu") % len(self._rows)]
        run = start_run(bind(plan, model.schedule, model.prediction), noise, input_dtype=model.input_dtype)
        self.driver.finish(run, placed(select(self.conditioning, rows), like.device))
        return run

    def traits(self) -> Tensor:
        """Of one batch, at the cost of the plan alone."""
        return traits_of(self._run(self.plan, 0).trail())

    def passed(self, least_batches: int = 1) -> Verdict:
        """Runs batches until the answer is clear, and refuses a plan that loses."""
        model, rounds = self.driver.model.undecoded(), self.plan.rounds
        others = [make_plan(model.schedule, "auto", steps) for steps in (rounds, max(32, 3 * rounds))]
        found, traits = [], []
        for batch in range(BATCHES):
            runs = [self._run(plan, batch) for plan in (self.plan, *others)]
            samples = torch.stack([model.decode(run.samples).reshape(self.size, -1) for run in runs]).cpu()
            if not samples[1:].isfinite().all():
                raise ModelOutputError("the model returned NaN or infinity while the plan was being checked")
            distances = (samples[:2] - samples[2]).double().square().mean(2).sqrt()
            found.append(distances.clamp(min=EXACT * float(samples[2].square().mean().sqrt())))
            traits.append(traits_of(runs[0].trail()))
            ours, auto = torch.cat(found, 1)
            excess = ours - WORST_RATIO * auto
            clear = bool(excess.mean().abs() > 3 * excess.std() / math.sqrt(len(excess)))
            if clear and batch + 1 >= least_batches:
                break
        error, auto_error = float(ours.mean()), float(auto.mean())
        if not error <= (WORST_RATIO if clear else UNSURE_RATIO) * auto_error:
            raise UnsuitedPlanError(
                f"the plan does not suit this model and conditioning: its error on {len(ours)} samples is "
                f"{error:.3g}, where auto has {auto_error:.3g}. Calibrate for this use, or "
                f"take auto's {rounds} steps"
            )
        return Verdict(ours, auto, torch.cat(traits))
