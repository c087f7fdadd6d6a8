"""Plans for runs that start from noised data, as img2img does."""

import math
from numbers import Real

import numpy as np
import torch

from diffsamp.methods import MethodOptions, chosen_plan, make_plan
from diffsamp.methods.grids import restarted
from diffsamp.methods.registry import RANDOM_METHODS
from diffsamp.plans import Plan
from diffsamp.schedules import NoiseSchedule


def level_of(schedule: NoiseSchedule, strength: float) -> float:
    """That share of the way up, in the model's time, as in diffusers."""
    top, bottom = schedule.uniform_in_time(2).tolist()
    if schedule.kind == "flow":
        return min(max(schedule.data_scale * strength / max(1 - strength, 1e-30), bottom), top)
    low, high = schedule.time(torch.tensor([bottom, top], dtype=torch.float64))
    return float(schedule.snap(schedule.sigma(low.lerp(high, strength))))


def grid_from(levels: np.ndarray, schedule: NoiseSchedule, start: float, steps: int) -> np.ndarray:
    """`steps` calls from level `start`, spaced like the grid `levels`."""
    return np.append(restarted(levels[:-1], start, steps, schedule), levels[-1])


def plan_from(plan: Plan, schedule: NoiseSchedule, start: float, strength: float) -> Plan:
    """What a calibrated plan has for a run from level `start`, or else `auto` for that share of its calls."""
    steps = max(1, math.ceil(strength * plan.rounds - 1e-9))
    usual = make_plan(schedule, "auto", plan.rounds).levels()
    return plan.restart_near(schedule, start) or make_plan(
        schedule, sigmas=grid_from(usual, schedule, start, steps)
    )


def midway_plan(
    schedule: NoiseSchedule,
    strength: float,
    plan: Plan | None,
    method: str | None,
    steps: int | None,
    options: MethodOptions,
) -> Plan:
    """As `chosen_plan`, for a run that starts at `strength`."""
    if isinstance(strength, bool) or not isinstance(strength, Real) or not 0 <= strength <= 1:
        raise ValueError(f"strength must be a number from 0 to 1, got {strength!r}")
    if options.get("sigmas") is not None:
        raise ValueError("sigmas already sets the level at which the run starts; leave out strength")
    whole = chosen_plan(schedule, plan, method, steps, options)
    if plan is not None:
        plan.check_fits(schedule, None, None)
        if not plan.restarts:
            raise ValueError(
                "this plan starts from pure noise; calibrate with img2img=True, or give steps instead"
            )
        return plan_from(plan, schedule, level_of(schedule, strength), strength)
    levels = (make_plan(schedule, "auto", whole.rounds) if method in RANDOM_METHODS else whole).levels()
    start = level_of(schedule, strength)
    # Above that, a predicted noise's error would swamp a short run.
    start = start if method in RANDOM_METHODS else min(start, levels[0])
    grid = grid_from(levels, schedule, start, whole.rounds)
    return chosen_plan(schedule, None, method, None, options | {"sigmas": grid, "grid": None})
