"""Grids of noise levels. A grid descends, and has one entry a model call and then the final level."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from diffsamp.schedules import PURE_NOISE, NoiseSchedule, finite_top
from diffsamp.support.errors import check_choice

GRIDS = ("time", "karras", "log")


def named_grid(name: str, schedule: NoiseSchedule, steps: int) -> np.ndarray:
    """Evenly spaced over the model's range in its time, in σ^(1/7) or in log σ; then 0."""
    check_choice("grid", name, GRIDS)
    top = finite_top(schedule, schedule.sigma_max)
    if name == "time":  # diffusers' "trailing" spacing
        levels = schedule.uniform_in_time(steps + 1).numpy()[:-1]
    elif name == "karras":
        levels = np.linspace(top ** (1 / 7), schedule.sigma_min ** (1 / 7), steps) ** 7
    else:
        levels = np.geomspace(top, schedule.sigma_min, steps)
    levels[0] = schedule.sigma_max
    return snapped(np.append(levels, 0.0), schedule, spread=True)


def usual_grid(otherwise: str, schedule: NoiseSchedule, steps: int) -> np.ndarray:
    """The grid that a classic solver's users would give this kind of model."""
    if schedule.steep:  # diffusers' "leading" spacing
        return snapped(np.append(schedule.uniform_in_time(steps).numpy(), 0.0), schedule, spread=True)
    usual = {"flow": "time", "edm": "karras"} if schedule.bounded else {}
    return named_grid(usual.get(schedule.kind, otherwise), schedule, steps)


def plain_rounds(schedule: NoiseSchedule, leaps: bool = False) -> int:
    """How many last rounds should be first order.

    A steep schedule leaves few timesteps at low noise, where its networks are then rough, and these are
    mostly small networks for data without fine detail. Extrapolating there magnifies their errors.
    k-diffusion hides the model's schedule, and there a grid that `leaps` at its start gives it away.
    """
    return 4 if schedule.steep or (leaps and schedule.kind == "edm") else 0


def starts_with_a_leap(levels: np.ndarray) -> bool:
    """From pure noise, or from a level out of all proportion to the next two."""
    if levels[0] > 0.01 * PURE_NOISE:
        return True
    return len(levels) > 3 and levels[0] / levels[1] > max(20, (levels[1] / levels[2]) ** 3)


def warped_levels(
    places: np.ndarray,
    top: float,
    bottom: float,
    high: tuple[float, float],
    low: tuple[float, float],
    density: Callable[[np.ndarray], np.ndarray] = np.ones_like,
) -> np.ndarray:
    """The levels at `places` from 0 (`top`) to 1 (`bottom`) along a grid that is densest in the middle.

    `high` and `low` are each a knee and a power: past the knee, nodes thin out as that power of σ.
    `density` is a further factor.
    """
    fine = np.geomspace(top, bottom, 400)
    mass = np.cumsum((1 + fine / high[0]) ** -high[1] * (1 + low[0] / fine) ** -low[1] * density(fine))
    levels = np.exp(np.interp(mass[0] + places * (mass[-1] - mass[0]), mass, np.log(fine)))
    return np.where(places == 0, top, levels.clip(bottom, top))


def snapped(sigmas: np.ndarray, schedule: NoiseSchedule, *, spread: bool = False) -> np.ndarray:
    """The levels that the model will see. With `spread`, nodes that share a whole timestep move apart."""
    if schedule.rounding is None:
        return sigmas
    levels = schedule.snap(torch.from_numpy(sigmas)).numpy().copy()
    if spread and schedule.rounding is torch.round:
        times = schedule.seen_time(torch.from_numpy(levels[:-1])).numpy()[::-1]
        ramp = np.arange(len(times))
        if times[-1] - times[0] >= ramp[-1]:
            apart = np.minimum(np.maximum.accumulate(times - ramp), times[-1] - ramp[-1]) + ramp
        else:  # more calls than timesteps: take them all
            apart = np.linspace(times[0], times[-1], len(times)).round()
        levels[:-1] = schedule.snap(schedule.sigma(torch.from_numpy(apart))).numpy()[::-1]
    return levels


def restarted(nodes: np.ndarray, start: float, count: int, schedule: NoiseSchedule) -> np.ndarray:
    """`count` nodes from `start` down, spaced like `nodes`: the grid of a run that begins midway."""
    # A start at or below the last node still needs somewhere to go.
    lowest = nodes[-1] if start > nodes[-1] else min(start, schedule.sigma_min)
    below = nodes[nodes < start] if start > nodes[-1] else [lowest]
    times = schedule.time(torch.from_numpy(np.append(start, below))).numpy()
    above = schedule.time(torch.from_numpy(nodes[nodes >= start][-1:])).numpy()
    cut = (times[0] - times[1]) / (above[0] - times[1]) if len(above) and start > nodes[-1] else 1.0
    places = np.append(1 - cut, np.arange(1, len(times)))
    spaced = np.interp(np.linspace(places[0], places[-1], count), places, times)
    return np.append(start, schedule.sigma(torch.from_numpy(spaced[1:])).numpy().clip(lowest, start))


def checked_grid(sigmas: Tensor | np.ndarray | Sequence[float], schedule: NoiseSchedule) -> np.ndarray:
    """A caller's levels, validated and snapped. Infinity means pure noise."""
    levels = torch.as_tensor(sigmas, dtype=torch.float64, device="cpu").detach().numpy().clip(max=PURE_NOISE)
    if levels.ndim != 1 or len(levels) < 2:
        raise ValueError("sigmas must list one level for each model call and then the final level")
    if not ((levels[:-1] > 0).all() and levels[-1] >= 0 and (np.diff(levels) <= 0).all()):
        raise ValueError("sigmas must descend, and only the last may be zero")
    low, high = schedule.sigma_min, schedule.sigma_max
    # A flow model is trained all the way down to zero.
    too_low = levels[-2] < 0.99 * low and schedule.kind != "flow"
    if schedule.bounded and (levels[0] > 1.01 * high or too_low):
        raise ValueError(
            f"sigmas from {levels[0]:.4g} to {levels[-2]:.4g} leave the model's range, "
            f"{high:.4g} to {low:.4g}"
        )
    return snapped(levels, schedule)
