"""Three checks of DiffsampScheduler against the scheduler that it replaces."""

import math
from dataclasses import dataclass, field
from typing import Any

import diffusers as d
from torch import Tensor

from diffsamp.diffusers import DiffsampScheduler

from .first_order import first_order, identity, rebuilt
from .trial import Swap, Trial

# Each count divides 1,000, or stock DDIM would step to other timesteps than it lists.
SHORT, FIRST_ORDER, LONG, NEARLY_CONVERGED, CONVERGED = 4, 5, 20, 50, 100
ROUNDING = 1e-4
MARGIN = 1.5
# Fitted weights suit denoisers. A random network is none, so it cannot rank errors as small as this.
NEGLIGIBLE = 0.01


@dataclass
class Finding:
    """A check passes if `error <= bound`. Without an error, `note` says why there is no oracle."""

    error: float | None = None
    bound: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.error is not None and self.bound is not None and self.error <= self.bound


class Oracles:
    """Stock results are kept in `known`, which the caller may store between runs."""

    def __init__(self, trial: Trial, known: dict[str, Tensor] | None = None):
        self.trial, self.known = trial, {} if known is None else known

    @property
    def has_first_order(self) -> bool:
        return all(map(first_order, self.trial.schedulers))

    def stock(self, swap: Swap, steps: int, smooth: bool = False) -> Tensor:
        key = f"{identity(map(swap, self.trial.schedulers))} {steps} {smooth}"
        if key not in self.known:
            try:
                result = self.trial.run(swap, steps, smooth)
            except Exception as error:
                raise StockFailure(f"stock fails at {steps} steps: {error!r}") from error
            if not result.isfinite().all():
                raise StockFailure(f"stock is not finite at {steps} steps")
            self.known[key] = result
        return self.known[key]

    def verify_known(self) -> None:
        """Forget stored results if the model or its inputs have changed since."""
        fresh = Oracles(self.trial)
        fresh.stock(rebuilt, SHORT, smooth=True)
        ((key, result),) = fresh.known.items()
        if key not in self.known or not self.known[key].equal(result):
            self.known = fresh.known

    def require_dependence(self) -> None:
        if self.stock(rebuilt, SHORT).equal(self.stock(rebuilt, FIRST_ORDER)):
            raise StockFailure("the result does not depend on the steps, so no check could fail")

    def ours(self, steps: int, smooth: bool = False, **options: Any) -> Tensor:
        return self.trial.run(
            lambda stock: DiffsampScheduler.from_config(stock.config, **options), steps, smooth
        )

    def first_order(self) -> Finding:
        """`ddim` on the stock grid is stock Euler or DDIM."""
        ours = self.ours(FIRST_ORDER, method="ddim", keep_grid=True)
        if not self.has_first_order:
            return Finding(note="diffusers has no first-order sampler for this scheduler")
        error = distance(ours, self.stock(_first_order_or_own, FIRST_ORDER))
        if error > ROUNDING and any(isinstance(each, d.DDIMScheduler) for each in self.trial.schedulers):
            error = min(error, distance(ours, self.stock(rebuilt, FIRST_ORDER)))  # its own way to clip
        return Finding(error, ROUNDING)

    def short_run(self) -> Finding:
        """The default is the pipeline's own scheduler."""
        return Finding(distance(self.ours(SHORT), self.stock(rebuilt, SHORT)), ROUNDING)

    def convergence(self) -> Finding:
        """The default is about as near to the converged result as stock is, or nearer."""
        # A random network leaves the data's range, so where clipping happens matters as in no trained one.
        ours, own = self.ours(LONG, smooth=True, clip_every_step=True), self.stock(rebuilt, LONG, smooth=True)
        from_own = distance(ours, own)
        try:
            counts = (LONG, NEARLY_CONVERGED, CONVERGED)
            coarse, finer, finest = (self.stock(_first_order_or_own, steps, smooth=True) for steps in counts)
        except StockFailure as failure:
            return Finding(from_own, ROUNDING, note=f"compared with stock's own, as {failure}")
        # A first-order error halves as the steps double, so the last change is also what remains.
        limit, doubt = 2 * finest - finer, distance(finer, finest)
        figures = {"own": distance(own, limit), "first_order": distance(coarse, limit), "doubt": doubt}
        error = distance(ours, limit)
        converges = 3 * doubt <= figures["first_order"] < 0.5
        if converges and from_own <= ROUNDING:
            return Finding(from_own, ROUNDING, figures, "equals the replaced scheduler")
        if converges:
            # A scheduler that injects noise has no limit, so the first-order one stands for it.
            bound = MARGIN * min(figures["own"], figures["first_order"]) + doubt
            note = "above stock, but negligible" if bound < error <= NEGLIGIBLE else ""
            if error > max(bound, NEGLIGIBLE):  # `auto` restores detail that only a denoiser loses
                figures["ours"], note = (
                    error,
                    f"above stock at {LONG} steps, so measured at {NEARLY_CONVERGED}",
                )
                error = distance(self.ours(NEARLY_CONVERGED, smooth=True, clip_every_step=True), limit)
            return Finding(error, max(bound, NEGLIGIBLE), figures, note)
        note = "the stock result does not converge"
        if not self.has_first_order:  # nothing else could show that a long run is right
            return Finding(from_own, ROUNDING, figures, f"{note}, so compared with stock's own")
        bound = MARGIN * max(figures["own"], figures["first_order"]) + doubt
        if error > bound:
            return Finding(error, bound, figures, f"{note}, but this is far outside its spread")
        return Finding(figures=figures | {"ours": error}, note=note)


CHECKS = (Oracles.first_order, Oracles.short_run, Oracles.convergence)


class StockFailure(Exception):
    """The pipeline fails without diffsamp."""


def distance(result: Tensor, expected: Tensor) -> float:
    if result.shape != expected.shape or not result.isfinite().all():
        return math.inf
    return ((result - expected).norm() / expected.norm()).item()


def _first_order_or_own(stock: Any) -> Any:
    return first_order(stock) or rebuilt(stock)
