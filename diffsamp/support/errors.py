"""Errors of our own, and the argument checks that several modules share."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class ModelOutputError(ValueError):
    """The model returned something unusable: the wrong shape, NaN or infinity."""


class UnsuitedPlanError(ValueError):
    """A calibrated plan would give wrong samples with this model, conditioning or guidance."""


class UnsuitedPlanWarning(RuntimeWarning):
    """A calibrated plan may not suit this run, and the model is out of reach to measure that."""


class ConvergenceWarning(RuntimeWarning):
    """A fixed number of sweeps ended above the tolerance."""


def check_integer(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {int(value):,}")
    return int(value)


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (value == 0 and not or_zero):
        raise ValueError(f"{name} must be a finite number {'≥' if or_zero else '>'} 0, got {value!r}")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
