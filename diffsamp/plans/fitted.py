"""What a calibrated plan was fitted for."""

import math
from dataclasses import dataclass

from typing_extensions import Self

from diffsamp.plans.signature import Signature
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.errors import UnsuitedPlanError

PROBES = 9


def _probes(schedule: NoiseSchedule) -> tuple[float, ...]:
    """σ at evenly spaced times, which tell schedules apart whatever their units of time."""
    return tuple(schedule.uniform_in_time(PROBES).tolist())


def _named(kind: str, sigmas: tuple[float, ...]) -> str:
    return "{} with σ from {:.4g} through {:.4g} to {:.4g}".format(kind, *sigmas[:: PROBES // 2])


@dataclass(frozen=True)
class Least:
    """The other end of a portable plan's range."""

    shape: tuple[int, ...]
    guidance: float


@dataclass(frozen=True)
class FittedFor:
    schedule: str
    sigmas: tuple[float, ...]
    shape: tuple[int, ...]
    guidance: float
    signature: Signature | None = None
    least: Least | None = None  # with this, `shape` and `guidance` are the most that it serves

    @classmethod
    def of(
        cls,
        schedule: NoiseSchedule,
        shape: tuple[int, ...],
        guidance: float,
        signature: Signature | None = None,
    ) -> Self:
        return cls(schedule.kind, _probes(schedule), tuple(shape), float(guidance), signature)

    def check_schedule(self, schedule: NoiseSchedule, any_shift: bool = False) -> None:
        if (self.least or any_shift) and schedule.kind == self.schedule == "flow":
            return  # a shift only moves grids, and pipelines change it with the size and the steps
        probes = schedule.kept.get("probes", lambda: _probes(schedule))
        # Half-precision betas move the top level by a percent.
        if schedule.kind != self.schedule or any(
            abs(a - b) > 0.01 * b for a, b in zip(probes, self.sigmas, strict=True)
        ):
            raise UnsuitedPlanError(
                f"the plan was fitted for another noise schedule: {_named(self.schedule, self.sigmas)}, "
                f"where this model has {_named(schedule.kind, probes)}"
            )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        least, shape = (self.least or self).shape, tuple(shape)
        within = len(shape) == len(least) and all(
            a <= n <= b for a, n, b in zip(least, shape, self.shape, strict=True)
        )
        if not within:
            fitted = self.shape if least == self.shape else f"{least} to {self.shape}"
            raise UnsuitedPlanError(f"the plan was fitted for samples of shape {fitted}, not {shape}")

    @property
    def guidance_range(self) -> str:
        least = (self.least or self).guidance
        return f"{least:g}" if least == self.guidance else f"{least:g} to {self.guidance:g}"

    def check_guidance(self, guidance: float) -> None:
        nearest = min(max(guidance, (self.least or self).guidance), self.guidance)
        if not math.isclose(guidance, nearest, rel_tol=1e-6):
            raise UnsuitedPlanError(
                f"the plan was fitted for guidance {self.guidance_range}, not {guidance:g}"
            )

    def check_rescale(self, rescale: float) -> None:
        if self.signature and not math.isclose(rescale, self.signature.rescale, rel_tol=1e-6):
            raise UnsuitedPlanError(
                f"the plan was fitted for guidance_rescale {self.signature.rescale:g}, not {rescale:g}"
            )
