"""The one engine that runs every plan."""

from typing import Any

import torch
from torch import Tensor

from diffsamp.engine.picard import Window
from diffsamp.engine.run import Run
from diffsamp.engine.stepper import Stepper
from diffsamp.plans import Plan
from diffsamp.schedules import NoiseSchedule

__all__ = ["Run", "Stepper", "Window", "nodes_a_round", "start_run"]


def nodes_a_round(plan: Plan, processors: int | None) -> int:
    """How many noise levels each model call of a run will hold."""
    if plan.processors == 1:
        return min(processors or 1, plan.rounds)
    if processors is not None and processors < plan.processors:
        raise ValueError(f"this plan needs {plan.processors} processors, but processors is {processors}")
    return plan.processors


def start_run(
    plan: Plan,
    schedule: NoiseSchedule,
    prediction: str,
    start: Tensor,
    keys: Tensor | None = None,
    *,
    processors: int | None = None,
    scaled: bool = False,
    input_dtype: torch.dtype | None = None,
    **sweeping: Any,
) -> Run:
    """Run the plan as written, or sweep over a window if there are more processors than it uses."""
    width = nodes_a_round(plan, processors)
    if width == plan.processors:
        return Stepper(plan, schedule, prediction, start, keys, scaled=scaled, input_dtype=input_dtype)
    return Window(plan, schedule, prediction, start, keys, processors=width, scaled=scaled, **sweeping)
