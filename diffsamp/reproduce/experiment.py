"""What an experiment is: settings that can be run, to give charts and verdicts on a paper's claims."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from diffsamp.theory.charts import Panel


def _ascending(values: list[Any]) -> list[Any]:
    if len(set(values)) < 2:
        raise ValueError("give two or more different values")
    return sorted(set(values))


Value = TypeVar("Value")
Sweep = Annotated[list[Value], Field(max_length=32), AfterValidator(_ascending)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Size = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]


class Verdict(NamedTuple):
    claim: str
    measured: str
    agrees: bool


@dataclass(frozen=True)
class Finding:
    panels: Sequence[Panel]
    verdicts: Sequence[Verdict]
    table: str = ""


class Experiment(BaseModel):
    """A table of the config file. The docstring of each subclass is its heading in the report."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0

    @abstractmethod
    def run(self) -> Finding: ...


def slope(x: Any, y: Any) -> float:
    """Of log y against log x."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def span(values: Any, form: str = ".2g") -> str:
    low, high = format(np.min(values), form), format(np.max(values), form)
    return low if low == high else f"{low} to {high}"
