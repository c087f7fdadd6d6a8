"""What a calibrated plan was fitted for."""

import math
from dataclasses import dataclass
from typing import Self

from diffsamp.schedules import NoiseSchedule

PROBES = 9


def _probes(schedule: NoiseSchedule) -> tuple[float, ...]:
    """σ at evenly spaced times, which tell schedules apart whatever their units of time."""
    return tuple(schedule.uniform_in_time(PROBES).tolist())


def _named(kind: str, sigmas: tuple[float, ...]) -> str:
    return "{} with σ from {:.4g} through {:.4g} to {:.4g}".format(kind, *sigmas[:: PROBES // 2])


@dataclass(frozen=True)
class FittedFor:
    schedule: str
    sigmas: tuple[float, ...]
    shape: tuple[int, ...]
    guidance: float

    @classmethod
    def of(cls, schedule: NoiseSchedule, shape: tuple[int, ...], guidance: float) -> Self:
        return cls(schedule.kind, _probes(schedule), tuple(shape), float(guidance))

    def check_schedule(self, schedule: NoiseSchedule) -> None:
        probes = schedule.kept.get("probes", lambda: _probes(schedule))
        # Half-precision betas move the top level by a percent.
        if schedule.kind != self.schedule or any(
            abs(a - b) > 0.01 * b for a, b in zip(probes, self.sigmas, strict=True)
        ):
            raise ValueError(
                f"the plan was fitted for another noise schedule: {_named(self.schedule, self.sigmas)}, "
                f"where this model has {_named(schedule.kind, probes)}"
            )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if tuple(shape) != self.shape:
            raise ValueError(f"the plan was fitted for samples of shape {self.shape}, not {tuple(shape)}")

    def check_guidance(self, guidance: float) -> None:
        if not math.isclose(guidance, self.guidance, rel_tol=1e-6):
            raise ValueError(f"the plan was fitted for guidance {self.guidance:g}, not {guidance:g}")
