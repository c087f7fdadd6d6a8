"""The methods, by name. Each only makes a plan; the engine runs it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from diffsamp.methods.grids import checked_grid, named_grid, plain_rounds, starts_with_a_leap
from diffsamp.methods.registry import METHODS, RANDOM_METHODS, check_method, grid_method
from diffsamp.plans import Plan, TablePlan
from diffsamp.plans.noisy import NoisyPlan
from diffsamp.plans.path import joined
from diffsamp.schedules import PURE_NOISE, DiscreteSchedule, NoiseSchedule
from diffsamp.support.errors import check_integer
from diffsamp.support.seeds import run_key

DEFAULT_STEPS = 20
MOST_DISTILLED_STEPS = 8  # a run this short may be a distilled model's, whose outputs are no ODE's velocity
MOST_STEPS = 1_000_000
CRAMPED = 20  # a round this many times shorter than the next, in log σ, nearly repeats its level


class MethodOptions(TypedDict, total=False):
    """The keyword arguments of `make_plan`."""

    sigmas: Tensor | np.ndarray | Sequence[float] | None
    grid: str | None
    schedule_seed: int | None
    order: int
    eta: float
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
        options: `eta` (sde, ddim), `order` (unipc, ipndm), `segments` (midpoint, paper),
            `c0` and `c1` (paper).
    """
    check_method(method)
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
    if method == "sde" and options == {"eta": 0}:
        method, options = "auto", {}
    _check_options(method, grid_method(method).build, options)
    key = grid_method(method), steps, None if levels is None else levels.tobytes(), grid, repr(options)
    return schedule.kept.get(key, lambda: _grid_plan(schedule, method, steps, levels, grid, **options))


def _grid_plan(
    schedule: NoiseSchedule,
    method: str,
    steps: int,
    given: np.ndarray | None,
    grid: str | None,
    **options: Any,
) -> Plan:
    build, default_grid = grid_method(method)
    chosen = given is None and grid is None
    if given is not None:
        sigmas = given
    elif grid is not None:
        sigmas = named_grid(grid, schedule, steps)
    else:
        sigmas = default_grid(schedule.for_steps(steps), steps)
    if method not in METHODS:
        return _added_plan(method, checked_grid(sigmas, schedule), steps, schedule, options)
    # Before a leap, a predicted noise says nothing of the data. Models that reach pure noise predict more.
    blind = schedule.sigma_max < PURE_NOISE and starts_with_a_leap(sigmas)
    # The references follow their papers on any grid that the caller sets.
    plain = plain_rounds(schedule, blind) if chosen or method in ("auto", "sde") else 0
    runs = {a: build(sigmas[a : b + 1], schedule, **options) for a, b in _stretches(sigmas, blind, plain)}
    depth = max((run.depth for run in runs.values()), default=1)
    carry, weights = torch.ones(steps, dtype=torch.float64), torch.zeros(steps, depth, dtype=torch.float64)
    noise = np.zeros(steps)
    for first, run in runs.items():
        own, rounds = run.at(np.arange(run.rounds)[:, None]), slice(first, first + run.rounds)
        carry[rounds], noise[rounds] = own.carry.flatten(), own.noise.flatten().numpy()
        weights[rounds, : run.depth] = own.weights.flatten(1)
    table = TablePlan.sequential(
        sigmas, carry, weights, next((run.basis for run in runs.values()), (1.0, 0.0))
    )
    if not noise.any():
        return table
    paths = {first: run.path for first, run in runs.items() if run.path}
    return NoisyPlan(table, noise, path=joined(sigmas, options.get("eta", 1.0), paths))


def _added_plan(
    method: str, sigmas: np.ndarray, steps: int, schedule: NoiseSchedule, options: dict[str, Any]
) -> Plan:
    """Somebody else's method runs as they wrote it."""
    if len(sigmas) != steps + 1:
        raise ValueError(
            f"the grid of method {method!r} has {len(sigmas)} levels, where {steps} steps need {steps + 1}"
        )
    plan = grid_method(method).build(sigmas.copy(), schedule, **options)
    if (
        not isinstance(plan, TablePlan | NoisyPlan)
        or plan.processors > 1
        or not np.array_equal(plan.levels(), sigmas)
    ):
        raise ValueError(
            f"method {method!r} must give a sequential TablePlan or NoisyPlan on the levels that it gets"
        )
    return plan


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
        if name not in MethodOptions.__annotations__ and method in (None, *METHODS):
            raise TypeError(f"unexpected keyword argument {name!r}")
    if plan is None:
        return make_plan(schedule, "auto" if method is None else method, steps, **options)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan, got {type(plan).__name__}; read a file with Plan.load")
    if method is not None or options or steps not in (None, plan.rounds):
        raise ValueError(f"the plan already sets the method, its options and {plan.rounds} steps")
    return plan
