"""Plans as versioned JSON. docs/calibration.md describes the format."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from diffsamp.bands import Bands
from diffsamp.files import write_text
from diffsamp.plans import TablePlan
from diffsamp.records import Record
from diffsamp.schedules import NoiseSchedule

VERSION = 1
MOST_BYTES = 64 * 2**20
MOST_ELEMENTS = 2**27
PROBES = 9


def _probes(schedule: NoiseSchedule) -> list[float]:
    """σ at evenly spaced times, which tell schedules apart whatever their units of time."""
    return schedule.uniform_in_time(PROBES).tolist()


def _named(kind: str, sigmas: list[float]) -> str:
    return "{} with σ from {:.4g} through {:.4g} to {:.4g}".format(kind, *sigmas[:: PROBES // 2])


class FittedFor(Record):
    """The model that a calibrated plan belongs to."""

    schedule: Literal["vp", "edm", "flow"]
    sigmas: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=PROBES, max_length=PROBES)]
    shape: tuple[Annotated[int, Field(gt=0)], ...]
    guidance: float

    @classmethod
    def of(cls, schedule: NoiseSchedule, shape: tuple[int, ...], guidance: float) -> Self:
        return cls.model_validate(
            {"schedule": schedule.kind, "sigmas": _probes(schedule), "shape": shape, "guidance": guidance}
        )

    def check(self, schedule: NoiseSchedule, shape: tuple[int, ...] | None, guidance: float | None) -> None:
        # Half-precision betas move the top level by a percent.
        if schedule.kind != self.schedule or not np.allclose(
            _probes(schedule), self.sigmas, rtol=0.01, atol=0
        ):
            raise ValueError(
                f"the plan was fitted for another noise schedule: {_named(self.schedule, self.sigmas)}, "
                f"where this model has {_named(schedule.kind, _probes(schedule))}"
            )
        if shape is not None and tuple(shape) != self.shape:
            raise ValueError(f"the plan was fitted for samples of shape {self.shape}, not {tuple(shape)}")
        if guidance is not None and not math.isclose(guidance, self.guidance, rel_tol=1e-6):
            raise ValueError(f"the plan was fitted for guidance {self.guidance:g}, not {guidance:g}")


class BandsRecord(Record):
    axes: list[list[float]]
    rings: Annotated[int, Field(ge=1, le=256)]


class PlanFile(Record):
    format: Literal["diffsamp-plan"]
    version: Literal[1]
    fitted_for: FittedFor | None
    report: dict[str, float]
    basis: tuple[float, float]
    sigmas: list[list[float]]
    bands: BandsRecord | None
    # One more dimension with bands.
    carry: list[list[float]] | list[list[list[float]]]
    weights: list[list[list[list[float]]]] | list[list[list[list[list[float]]]]]


def to_record(plan: TablePlan) -> dict[str, Any]:
    """The plan as plain JSON values."""
    return PlanFile(
        format="diffsamp-plan",
        version=1,
        fitted_for=plan.fitted_for,
        report=plan.report,
        basis=plan.basis,
        sigmas=plan.sigmas.tolist(),
        bands=None
        if plan.bands is None
        else BandsRecord(axes=plan.bands.axes.tolist(), rings=plan.bands.rings),
        carry=plan.carry.tolist(),
        weights=plan.weights.tolist(),
    ).model_dump(mode="json")


def from_record(record: Any) -> TablePlan:
    """The inverse of `to_record`. A ValueError says what is wrong with anything else."""
    if not isinstance(record, dict) or record.get("format") != "diffsamp-plan":
        raise ValueError('it does not say "format": "diffsamp-plan"')
    if record.get("version") != VERSION:
        raise ValueError(f"its format version is {record.get('version')!r}, and this release reads {VERSION}")
    file = PlanFile.checked(record, "bad field")
    bands = None
    if file.bands is not None:
        if file.fitted_for is None or math.prod(file.fitted_for.shape) > MOST_ELEMENTS:
            raise ValueError("a plan with bands needs the shape that it was fitted for, of a usable size")
        bands = Bands(file.fitted_for.shape, np.array(file.bands.axes), file.bands.rings)
    tables = np.array(file.sigmas), np.array(file.carry), np.array(file.weights)
    return TablePlan(*tables, file.basis, file.fitted_for, file.report, bands)


def write_plan(plan: TablePlan, path: str | os.PathLike[str]) -> None:
    fields = (
        f" {json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}"
        for name, value in to_record(plan).items()
    )
    write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")


def read_plan(path: str | os.PathLike[str]) -> TablePlan:
    try:
        if Path(path).stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        return from_record(json.loads(Path(path).read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a usable plan file: {error}") from error
