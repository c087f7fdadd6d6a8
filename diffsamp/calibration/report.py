"""What calibration measured, and whether that is a clear gain."""

import math

from torch import Tensor

from diffsamp.plans import TablePlan

# Errors are heavy-tailed, so a few samples mostly understate their mean. So this is more than 2.
STANDARD_ERRORS = 2.5
UNSEEN = (
    20  # the interval allows for one sample of a kind that the fit never met, with this many times its error
)


def is_clear_gain(ours: Tensor, baseline: Tensor) -> bool:
    gain = baseline - ours
    return bool(gain.mean() > gain.std() / math.sqrt(len(gain)))


def is_better(ours: Tensor, other: Tensor) -> bool:
    """Two good plans differ most on the few samples that change mode, which roots count less."""
    return is_clear_gain(ours.sqrt(), other.sqrt()) and not is_clear_gain(other, ours)


def is_gain(ours: Tensor, auto: Tensor) -> bool:
    """A few hard samples can leave the mean in doubt, though nearly all the others gain."""
    return is_clear_gain(ours, auto) or (
        is_clear_gain(ours.sqrt(), auto.sqrt()) and bool(ours.mean() < auto.mean())
    )


def ratio_of(after: Tensor, before: Tensor) -> tuple[float, float]:
    """That of the mean errors on the same samples, and its relative standard error."""
    ratio = after.mean() / before.mean()
    return float(ratio), float((after - ratio * before).std() / after.mean() / math.sqrt(len(after)))


def interval(errors: Tensor, doubt: float = 0.0) -> dict[str, float]:
    """From each sample's error. `doubt` is a further relative standard error."""
    error = float(errors.mean())
    own = float(errors.std()) / math.sqrt(len(errors)) / (error or 1)
    factor = math.exp(STANDARD_ERRORS * math.hypot(own, doubt))
    return {
        "error": error,
        "error_low": error / factor,
        "error_high": error * (factor + UNSEEN / len(errors)),
    }


def summary(ours: Tensor, auto: Tensor, doubt: float = 0.0) -> dict[str, float]:
    return interval(ours, doubt) | {"auto_error": float(auto.mean()), "held_out": len(ours)}


def describe(plan: TablePlan) -> str:
    report = plan.report
    outcome = (
        "no fit was clearly better, so this is auto"
        if report["error"] == report["auto_error"]
        else f"auto has {report['auto_error']:.3g}"
    )
    if "scheduler_error" in report:
        outcome += f", and the scheduler at {plan.rounds} steps {report['scheduler_error']:.3g}"
    if "ddim_error" in report:
        outcome += f", and DDIM or Euler {report['ddim_error']:.3g}"
    plain = f" In a scheduler, without heads, it has {report['plain_error']:.3g}." if plan.refinement else ""
    return (
        f"{plan.rounds} rounds × {plan.processors}: error {report['error']:.3g} "
        f"({report['error_low']:.3g} to {report['error_high']:.3g}), "
        f"cross-validated on {report['held_out']:.0f} samples; {outcome} "
        f"({report['evaluations']:,.0f} model evaluations).{plain}"
    )
