"""`auto`'s constants. `benchmarks/tuning` sets their values, in constants.json."""

import json
from pathlib import Path
from typing import NamedTuple

from diffsamp.schedules import NoiseSchedule

TYPICAL_STEPS, FEWEST_TUNED, MOST_TUNED = 10, 4, 20
RESOLUTIONS = ("bottom", "smallest")  # these go on shrinking however long a run is
# Powers of the length past that. A long run's last step magnifies little, and it resolves finer detail.
BEYOND_TUNED = {"last_restraint": -2, "fine_weight": 0.7}

Tuning = dict[str, tuple[float, float]]  # each constant at the typical length, and its power of the length


class Constants(NamedTuple):
    """For one length of run. Levels and sizes are in units of the schedule's `data_scale`."""

    # The grid.
    bottom: float  # its last level, if the model's range reaches that far
    high_knee: float  # above this level, nodes thin out…
    high_power: float  # …as this power of σ
    low_knee: float
    low_power: float
    end_crowding: float  # extra density at the model's lowest level, where its result is read off
    end_power: float  # how quickly that fades above it

    # The prior's coordinates.
    mean: float  # the data's distance from zero
    largest: float
    smallest: float
    size_tilt: float  # how much more a size counts than one that is e times smaller
    sharp_power: float  # p of the coordinates that choose between modes
    sharp_weight: float  # this and the next three are beside the Gaussian coordinates' 1
    straight_weight: float
    fine_weight: float
    point_weight: float
    typical_weight: float  # in the result, of a flawless Gaussian with a picture's variance
    forgetting: float  # how much less an error counts where the flow will yet shrink it e times

    # What a linear denoiser misses.
    bias: float  # in the predicted noise
    roughness: float  # of a trajectory, where its coordinate takes shape
    roughness_tilt: float  # the factor on that at a level e times higher
    network_noise: float
    smoothness: float  # those two vanish as this power of the step's length
    curvature: float  # noise for each unit by which the state is off course
    jitter: float  # a network's noise in time, which is there on any grid
    last_restraint: float  # further noise in the last step, whose errors no later call can correct


VALUES = Path(__file__).with_suffix(".json")
TUNINGS: dict[str, Tuning] = json.loads(VALUES.read_bytes())


def family(schedule: NoiseSchedule) -> str:
    """Flows have constants of their own: they start at pure noise, and their paths may be straight."""
    return "flow" if schedule.kind == "flow" else "diffusion"


def relative_length(name: str, steps: int) -> float:
    return (steps if name in RESOLUTIONS else min(max(steps, FEWEST_TUNED), MOST_TUNED)) / TYPICAL_STEPS


def constants_for(schedule: NoiseSchedule, steps: int) -> Constants:
    tuning = TUNINGS[family(schedule)].items()
    values = {name: value * relative_length(name, steps) ** power for name, (value, power) in tuning}
    for name, power in BEYOND_TUNED.items():
        values[name] *= max(1, steps / MOST_TUNED) ** power
    return Constants(**values)
