"""How a scheduler learns the guidance in force, which no pipeline tells it."""

import math
import warnings
import weakref
from numbers import Real
from typing import Any

from typing_extensions import Self

from diffsamp.plans import FittedFor
from diffsamp.support.errors import UnsuitedPlanError, UnsuitedPlanWarning


class Link:
    """To a pipeline, or to the numbers themselves. A copied or pickled scheduler takes no pipeline along."""

    def __init__(self, source: Any = None, rescale: float = 0.0):
        stated = isinstance(source, Real) and math.isfinite(source)
        if not (stated or source is None or hasattr(source, "scheduler")):
            raise TypeError(f"expected a pipeline or a guidance scale, got {source!r}")
        self._stated = (float(source), float(rescale)) if stated else None
        self._pipe = None if stated or source is None else weakref.ref(source)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = self._pipe and memo.get(id(self._pipe()))  # when the whole pipeline is being copied
        if copied is None:
            return self
        link = type(self)()
        link._pipe = weakref.ref(copied)
        return link

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, self._stated or ()

    def check(self, fitted: FittedFor) -> None:
        """During the pipeline's call, since that is when it holds the call's numbers."""
        pipe = self._pipe and self._pipe()
        found = self._stated if pipe is None else guidance_shown(pipe)
        if found is not None:
            fitted.check_guidance(found[0])
            fitted.check_rescale(found[1])
        elif fitted.guidance != 1:
            warnings.warn(
                f"the plan was fitted for guidance {fitted.guidance_range}, and the scheduler cannot see "
                "this run's; call scheduler.link(pipe), or scheduler.link(scale) in your own loop and in a "
                "pipeline that has no guidance_scale attribute",
                UnsuitedPlanWarning,
                stacklevel=2,
            )


def guidance_shown(pipe: Any) -> tuple[float, float] | None:
    """Its scale and its `guidance_rescale`, where it shows them."""
    if getattr(pipe, "do_perturbed_attention_guidance", False):
        raise UnsuitedPlanError(
            "no plan is fitted for perturbed-attention guidance (pag_scale); leave the plan out, or state "
            "the guidance scale with scheduler.link(scale) to run it anyway"
        )
    guider = getattr(pipe, "guider", None)  # a modular pipeline's
    if not getattr(guider, "_enabled", True):
        return 1.0, 0.0
    if guider is not None and type(guider).__name__ != "ClassifierFreeGuidance":
        raise UnsuitedPlanError(
            f"no plan is fitted for the guider {type(guider).__name__}; leave the plan out, or state the "
            "guidance scale with scheduler.link(scale) to run it anyway"
        )
    holder = pipe if guider is None else guider
    given = getattr(holder, "guidance_scale", None)
    if not isinstance(given, Real):
        return None
    # The original formulation counts from the conditional prediction. Only a guider applies a scale below 1.
    scale = max(1.0, float(given)) if guider is None else float(given) + guider.use_original_formulation
    return scale, 0.0 if scale == 1 else float(getattr(holder, "guidance_rescale", 0))
