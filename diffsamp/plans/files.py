"""Plans as versioned JSON. docs/calibration.md describes the format."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from diffsamp.plans.fitted import PROBES
from diffsamp.support.files import write_text
from diffsamp.support.records import Record

FORMAT, VERSION = "diffsamp-plan", 3
MOST_BYTES = 64 * 2**20
MOST_ELEMENTS = 2**27

Shape = tuple[Annotated[int, Field(gt=0)], ...]


class SignatureRecord(Record):
    weights: str | None
    centre: tuple[float, ...]
    spread: tuple[Annotated[float, Field(ge=0)], ...]
    rescale: float


class LeastRecord(Record):
    shape: Shape
    guidance: float


class FittedRecord(Record):
    schedule: Literal["vp", "edm", "flow"]
    sigmas: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=PROBES, max_length=PROBES)]
    shape: Shape
    guidance: float
    signature: SignatureRecord | None = None  # from version 2
    least: LeastRecord | None = None  # from version 3


class BandsRecord(Record):
    axes: list[list[float]]
    rings: Annotated[int, Field(ge=1, le=256)]


class HeadsRecord(Record):
    layer: Annotated[int, Field(ge=0)]
    features: Shape


class RefinementRecord(Record):
    table: dict[str, Any]
    weights: str
    heads: HeadsRecord | None
    tensors: str


class PlanFile(Record):
    format: Literal["diffsamp-plan"]
    version: Literal[1, 2, 3]
    fitted_for: FittedRecord | None
    report: dict[str, float]
    basis: tuple[float, float]
    sigmas: list[list[float]]
    bands: BandsRecord | None
    # One more dimension with bands.
    carry: list[list[float]] | list[list[list[float]]]
    weights: list[list[list[list[float]]]] | list[list[list[list[list[float]]]]]
    # From version 3.
    refinement: RefinementRecord | None = None
    restarts: list[dict[str, Any]] = Field(default_factory=list)


def checked(record: Any) -> PlanFile:
    """A ValueError says what is wrong with anything but a plan's plain JSON values."""
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if record.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"its format version is {record.get('version')!r}, and this release reads up to {VERSION}"
        )
    file = PlanFile.checked(record, "bad field")
    if file.bands and (file.fitted_for is None or math.prod(file.fitted_for.shape) > MOST_ELEMENTS):
        raise ValueError("a plan with bands needs the shape that it was fitted for, of a usable size")
    if (fitted := file.fitted_for) and fitted.least and len(fitted.least.shape) != len(fitted.shape):
        raise ValueError("its least and its largest shape differ in their dimensions")
    if len(file.sigmas) > 1 and any([0.0] <= file.sigmas[0][:1] < later[:1] for later in file.sigmas[-2:]):
        raise ValueError("its noise levels rise; they must descend")
    return file


def write(record: dict[str, Any], path: str | os.PathLike[str]) -> None:
    fields = (
        f" {json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in record.items()
    )
    write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")


def read(path: str | os.PathLike[str]) -> Any:
    if Path(path).stat().st_size > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
    return json.loads(Path(path).read_bytes())
