"""The methods by name: ours, and those that other code adds."""

import re
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import entry_points
from typing import NamedTuple

import numpy as np

from diffsamp.methods import auto, midpoint, paper, references, sde
from diffsamp.methods.grids import usual_grid
from diffsamp.plans import Plan, TablePlan
from diffsamp.plans.noisy import NoisyPlan
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.errors import check_choice

ENTRY_POINTS = "diffsamp.methods"

Build = Callable[..., TablePlan | NoisyPlan]  # (strictly descending sigmas, schedule, **options)
Grid = Callable[[NoiseSchedule, int], np.ndarray]


class GridMethod(NamedTuple):
    build: Build
    default_grid: Grid


def _ddim(sigmas: np.ndarray, schedule: NoiseSchedule, eta: float = 0.0) -> TablePlan | NoisyPlan:
    return sde.ancestral(sigmas, schedule, eta) if sde.check_eta(eta) else references.ddim(sigmas, schedule)


GRID_METHODS = {
    "auto": GridMethod(auto.auto, auto.auto_grid),
    "ddim": GridMethod(_ddim, partial(usual_grid, "log")),
    "dpm++2m": GridMethod(references.dpm_solver_2m, partial(usual_grid, "log")),
    "unipc": GridMethod(references.unipc, partial(usual_grid, "log")),
    "ipndm": GridMethod(references.ipndm, partial(usual_grid, "karras")),
}
RANDOM_METHODS: dict[str, Callable[..., Plan]] = {"midpoint": midpoint.midpoint, "paper": paper.paper}
SDE = GridMethod(sde.sde, sde.sde_grid)
STOCHASTIC_METHODS = ("sde", *RANDOM_METHODS)
METHODS = (*GRID_METHODS, *STOCHASTIC_METHODS)
_added: dict[str, GridMethod] = {}


def register_method(name: str, build: Build, grid: Grid | None = None) -> None:
    """Make `method=name` work wherever a method is named, the benchmarks included.

    Args:
        build: takes descending levels (one a call, and then the final one), the schedule and any options of
            its own. It gives a `TablePlan` on those levels, or a `NoisyPlan`.
        grid: takes the schedule and the number of calls, and gives the default levels. By default `auto`'s.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w+.-]*", name):
        raise ValueError(f"a method's name is made of letters, digits and _+.-, got {name!r}")
    if name in (*METHODS, "default"):
        raise ValueError(f"{name!r} is one of diffsamp's own methods")
    if not callable(build) or not (grid is None or callable(grid)):
        raise TypeError("build and grid must be functions")
    _added[name] = GridMethod(build, grid or auto.auto_grid)


@cache
def _installed() -> dict[str, Callable[[], Build]]:
    return {entry.name: entry.load for entry in entry_points(group=ENTRY_POINTS)}


def method_names() -> list[str]:
    return list(dict.fromkeys([*METHODS, *_added, *_installed()]))


def check_method(name: object) -> None:
    if not isinstance(name, str) or name not in METHODS:  # spares the search
        check_choice("method", name, method_names())


def grid_method(name: str) -> GridMethod:
    if name in GRID_METHODS or name == "sde":
        return GRID_METHODS.get(name, SDE)
    if name not in _added:  # another package's code is loaded only when its method is asked for
        register_method(name, _installed()[name]())
    return _added[name]
