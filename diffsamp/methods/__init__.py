"""The methods, by name. Each only makes a plan; the engine runs it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from diffsamp.methods import auto, midpoint, paper, references
from diffsamp.methods.grids import checked_grid, named_grid, plain_rounds, starts_with_a_leap, usual_grid
from diffsamp.plans import Plan, TablePlan
from diffsamp.schedules import PURE_NOISE, DiscreteSchedule, NoiseSchedule
from diffsamp.support.errors import check_choice, check_integer
from diffsamp.support.seeds import run_key

DEFAULT_STEPS = 20
MOST_DISTILLED_STEPS = 8  # a run this short may be a distilled model's, whose outputs are no ODE's velocity
MOST_STEPS = 1_000_000
CRAMPED = 20  # a round this many times shorter than the next, in log σ, nearly repeats its level


class GridMethod(NamedTuple):
    build: Callable[..., TablePlan]  # (strictly descending sigmas, schedule, **options)
    default_grid: Callable[[NoiseSchedule, int], np.ndarray]


GRID_METHODS = {
    "auto": GridMethod(auto.auto, auto.auto_grid),
    "ddim": GridMethod(references.ddim, partial(usual_grid, "log")),
    "dpm++2m": GridMethod(references.dpm_solver_2m, partial(usual_grid, "log")),
    "unipc": GridMethod(references.unipc, partial(usual_grid, "log")),
    "ipndm": GridMethod(references.ipndm, partial(usual_grid, "karras")),
}
RANDOM_METHODS: dict[str, Callable[..., Plan]] = {"midpoint": midpoint.midpoint, "paper": paper.paper}
METHODS = (*GRID_METHODS, *RANDOM_METHODS)


class MethodOptions(TypedDict, total=False):
    """The keyword arguments of `make_plan`."""

    sigmas: Tensor | np.ndarray | Sequence[float] | None
    grid: str | None
    schedule_seed: int | None
    order: int
    segments: int
    c0: float
    c1: float


def drop_in_method(steps: int) -> str:
    """The default in another program's loop, where the model may be distilled."""
    return "ddim" if steps <= MOST_DISTILLED_STEPS else "auto"


def make_plan(
    schedule: NoiseSchedule,
    method: str = "auto",
    steps: int | None = None,
    *,
    sigmas: Tensor | np.ndarray | Sequence[float] | None = None,
    grid: str | None = None,
    schedule_seed: int | None = None,
    **options: Any,
) -> Plan:
    """The plan of `method` for `steps` model calls.

    Args:
        sigmas: one level a call and then the final level, in place of the method's own grid. Random
            methods take from it their range and their number of calls.
        grid: "time", "karras" or "log", in place of a deterministic method's own grid.
        schedule_seed: makes a random method draw one schedule for all samples, from this seed.
        options: `order` (unipc, ipndm), `segments` (midpoint, paper), `c0` and `c1` (paper).
    """
    check_choice("method", method, METHODS)
    levels = None if sigmas is None else checked_grid(sigmas, schedule)
    if levels is not None and (steps not in (None, len(levels) - 1) or grid is not None):
        raise ValueError(
            f"sigmas already sets the grid and {len(levels) - 1} steps; leave out steps and grid"
        )
    steps = len(levels) - 1 if levels is not None else DEFAULT_STEPS if steps is None else steps
    steps = check_integer("steps", steps, 1, MOST_STEPS)
    if method in RANDOM_METHODS:
        _check_options(method, RANDOM_METHODS[method], options | ({"grid": grid} if grid else {}))
        shared = None if schedule_seed is None else run_key(schedule_seed)
        coarse = schedule.steep or (isinstance(schedule, DiscreteSchedule) and len(schedule.sigmas) < 1000)
        schedule = schedule.for_steps(steps) if coarse and levels is None else schedule
        return RANDOM_METHODS[method](schedule, steps, shared, levels, **options)
    _check_options(method, GRID_METHODS[method].build, options)
    key = method, steps, None if levels is None else levels.tobytes(), grid, repr(options)
    return schedule.kept.get(key, lambda: _grid_plan(schedule, method, steps, levels, grid, **options))


def _grid_plan(
    schedule: NoiseSchedule,
    method: str,
    steps: int,
    given: np.ndarray | None,
    grid: str | None,
    **options: Any,
) -> TablePlan:
    build, default_grid = GRID_METHODS[method]
    chosen = given is None and grid is None
    if given is not None:
        sigmas = given
    elif grid is not None:
        sigmas = named_grid(grid, schedule, steps)
    else:
        sigmas = default_grid(schedule.for_steps(steps), steps)
    # Before a leap, a predicted noise says nothing of the data. Models that reach pure noise predict more.
    blind = schedule.sigma_max < PURE_NOISE and starts_with_a_leap(sigmas)
    # The references follow their papers on any grid that the caller sets.
    plain = plain_rounds(schedule, blind) if chosen or method == "auto" else 0
    runs = {a: build(sigmas[a : b + 1], schedule, **options) for a, b in _stretches(sigmas, blind, plain)}
    depth = max((run.depth for run in runs.values()), default=1)
    carry, weights = torch.ones(steps, dtype=torch.float64), torch.zeros(steps, depth, dtype=torch.float64)
    for first, run in runs.items():
        carry[first : first + run.rounds] = run.carry[:, 0]
        weights[first : first + run.rounds, : run.depth] = run.weights[:, 0, :, 0]
    return TablePlan.sequential(
        sigmas, carry, weights, next((run.basis for run in runs.values()), (1.0, 0.0))
    )


def _stretches(sigmas: np.ndarray, blind: bool, plain: int) -> Iterator[tuple[int, int]]:
    """The first and last level of each part that starts afresh.

    Each of the last `plain` rounds is one, and so is the first if it is `blind`.
    A repeated level is a round that changes nothing. Nearly repeated ones give no slope to extrapolate.
    """
    lengths = -np.diff(np.log(sigmas[:-1]))
    cramped = np.append(CRAMPED * lengths[:-1] < lengths[1:], [False] * min(2, len(sigmas) - 1))
    alone = cramped | (np.diff(sigmas) == 0) | (np.arange(len(sigmas) - 1) >= len(sigmas) - 1 - plain)
    alone[0] |= blind
    cuts = np.unique([0, *np.flatnonzero(alone), *np.flatnonzero(alone) + 1, len(sigmas) - 1]).tolist()
    return ((first, last) for first, last in pairwise(cuts) if sigmas[first] > sigmas[last])


def _check_options(method: str, build: Callable[..., Plan], options: dict[str, Any]) -> None:
    for name in options:
        parameter = inspect.signature(build).parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            raise ValueError(f"method {method!r} has no option {name!r}")


def chosen_plan(
    schedule: NoiseSchedule, plan: Plan | None, method: str | None, steps: int | None, options: MethodOptions
) -> Plan:
    """The plan that a caller gave, or asked for by method."""
    for name in options:
        if name not in MethodOptions.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
    if plan is None:
        return make_plan(schedule, "auto" if method is None else method, steps, **options)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan, got {type(plan).__name__}; read a file with Plan.load")
    if method is not None or options or steps not in (None, plan.rounds):
        raise ValueError(f"the plan already sets the method, its options and {plan.rounds} steps")
    return plan
