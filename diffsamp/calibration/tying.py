"""Records in a plan what it was measured on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from diffsamp.models.base import Model
from diffsamp.models.fingerprint import fingerprint
from diffsamp.plans import FittedFor, TablePlan
from diffsamp.plans.fitted import Least
from diffsamp.plans.signature import Signature
from diffsamp.sampling.guard import Guard

RANGE_SPREAD = 1.5  # the ends of a range lie a whole spread from its centre, and must still look familiar

Shapes = Sequence[tuple[int, ...]]


def fitted_for(models: Sequence[Model], shapes: Shapes, signature: Signature | None = None) -> FittedFor:
    scales, sizes = [model.guidance for model in models], list(zip(*shapes, strict=True))
    most = FittedFor.of(models[0].schedule, tuple(map(max, sizes)), max(scales), signature)
    return most if len(models) == 1 else replace(most, least=Least(tuple(map(min, sizes)), min(scales)))


def tied_to(
    models: Sequence[Model],
    shapes: Shapes,
    plan: TablePlan,
    traits: Tensor | None,
    report: Mapping[str, float],
    **parts: Any,
) -> TablePlan:
    """`plan`, as measured on one model's uses. With the `traits` of those runs, it gets their signature."""
    signature, rescale = None, max(model.guidance_rescale for model in models)
    if traits is not None:
        traits = traits if len(models) == 1 else traits.mean(0).lerp(traits, RANGE_SPREAD)
        signature = Signature.of(fingerprint(models[0]), traits, rescale)
    plan = replace(plan, fitted_for=fitted_for(models, shapes, signature), report=report, **parts)
    if signature is not None:
        Guard(models[0], plan).admit(signature)
    return plan
