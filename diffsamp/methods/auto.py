"""The default method."""

import numpy as np

from diffsamp.methods.grids import named_grid
from diffsamp.methods.references import ipndm
from diffsamp.plans import TablePlan
from diffsamp.schedules import NoiseSchedule


def auto_grid(schedule: NoiseSchedule, steps: int) -> np.ndarray:
    return named_grid("karras", schedule, steps)


def auto(sigmas: np.ndarray, schedule: NoiseSchedule) -> TablePlan:
    return ipndm(sigmas, schedule)
