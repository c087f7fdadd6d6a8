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


def interval(errors: Tensor) -> dict[str, float]:
    """From each sample's error."""
    error = float(errors.mean())
    factor = math.exp(STANDARD_ERRORS * float(errors.std()) / math.sqrt(len(errors)) / (error or 1))
    return {
        "error": error,
        "error_low": error / factor,
        "error_high": error * (factor + UNSEEN / len(errors)),
    }


def summary(ours: Tensor, auto: Tensor) -> dict[str, float]:
    return interval(ours) | {"auto_error": float(auto.mean()), "held_out": len(ours)}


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
