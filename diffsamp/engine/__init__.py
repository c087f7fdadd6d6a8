"""The one engine that runs every plan. Its arithmetic is `step`; docs/architecture.md has the rest."""

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding, bind, state_dtype
from diffsamp.engine.fused import FusedStepper
from diffsamp.engine.picard import PaperSweeps, SlidingSweeps
from diffsamp.engine.refined import RefinedRun
from diffsamp.engine.run import Run
from diffsamp.engine.step import Row, State, step
from diffsamp.engine.stepper import Stepper
from diffsamp.plans import Plan
from diffsamp.plans.refined import RefinedPlan
from diffsamp_kernels import uses_triton

__all__ = ["Binding", "Row", "Run", "State", "Stepper", "bind", "nodes_a_round", "start_run", "step"]

MOST_PROCESSORS = 4096


def nodes_a_round(plan: Plan, processors: int | None) -> int:
    """How many noise levels each model call of a run will hold."""
    if plan.processors == 1:
        return min(processors or 1, plan.rounds)
    if processors is not None and processors < plan.processors:
        raise ValueError(f"this plan needs {plan.processors} processors, but processors is {processors}")
    return plan.processors


def start_run(
    binding: Binding,
    start: Tensor,
    keys: Tensor | None = None,
    *,
    processors: int | None = None,
    tolerance: float | None = None,
    sweeps: int | None = None,
    scaled: bool = False,
    input_dtype: torch.dtype | None = None,
    plain: bool = False,
) -> Run:
    """The quickest run: sweeps, if there are more processors than the plan uses.

    A `plain` one uses no kernel of ours, so gradients and tracing pass through it.
    """
    width = nodes_a_round(binding.plan, processors)
    if width == binding.plan.processors:
        kind = FusedStepper if not plain and uses_triton(start.device, state_dtype(start)) else Stepper
        if isinstance(binding.plan, RefinedPlan):
            return RefinedRun(binding, start, input_dtype, kind)
        return kind(binding, start, keys, scaled, input_dtype)
    if sweeps is None:
        return SlidingSweeps(binding, start, keys, scaled, input_dtype, width, tolerance)
    return PaperSweeps(binding, start, keys, scaled, input_dtype, width, tolerance, sweeps=sweeps)
