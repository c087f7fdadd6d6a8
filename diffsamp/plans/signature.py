"""What a plan's runs looked like on the model that it was measured on.

It costs no model call to compare a run with this. It tells that something changed, and only roughly whether
that matters: `diffsamp.sampling.trial` decides that, where the model can be called.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.support.errors import UnsuitedPlanError, UnsuitedPlanWarning

NEGLIGIBLE = 0.01  # of a run's largest size; the logarithm of less would only show rounding


class Limit(NamedTuple):
    """How far a trait's mean over a batch may lie from the centre, in spreads."""

    systematic: float  # allows for other conditioning of the same kind
    chance: float  # for one sample
    least_spread: float
    moves: bool = True  # whether they count; a sample that changes mode late has large ones by chance


# Each is as tight as the cost of a false alarm allows. tests/promise/unsuited.py measures what they catch.
FAMILIAR = Limit(1.0, 2.0, 0.1)  # or else a trial
USUAL = Limit(2.0, 3.0, 0.1)  # or else, without the model, a warning
PLAUSIBLE = Limit(4.0, 4.0, 0.07, moves=False)  # or else, without the model, a refusal


def traits_of(trail: Sequence[Tensor]) -> Tensor:
    """(sample, trait), on the host: the log RMS of each entry of `Run.trail`, then of each move between."""
    with torch.no_grad():
        moves = [(later - earlier).norm(dim=1) for earlier, later in pairwise(trail)]
        sizes = torch.stack([part.norm(dim=1) for part in trail] + moves, 1).cpu().double()
    sizes = sizes / math.sqrt(trail[0].shape[1])
    return (sizes + NEGLIGIBLE * sizes.amax(1, keepdim=True) + 1e-30).log()


@dataclass(frozen=True)
class Signature:
    weights: str | None  # the model's `fingerprint`
    centre: tuple[float, ...]  # of each trait
    spread: tuple[float, ...]
    rescale: float = 0.0  # a pipeline's `guidance_rescale`

    @classmethod
    def of(cls, weights: str | None, traits: Tensor, rescale: float = 0.0) -> Self:
        centre, spread = (
            tuple(round(value, 4) for value in part.tolist()) for part in (traits.mean(0), traits.std(0))
        )
        return cls(weights, centre, spread, rescale)

    def covers(self, traits: Tensor, limit: Limit = FAMILIAR) -> bool:
        """Samples with NaN are not judged: they are no silent fault, and seldom the plan's."""
        traits = traits[traits.isfinite().all(1)]
        if not len(traits):
            return True
        centre, spread = traits.new_tensor([self.centre, self.spread])
        shift = (traits.mean(0) - centre) / (spread**2 + limit.least_spread**2).sqrt()
        shift = shift if limit.moves else shift[: len(shift) // 2 + 1]
        return float(shift.abs().max()) <= limit.systematic + limit.chance / math.sqrt(len(traits))

    def check(self, traits: Tensor) -> None:
        """Judge a finished run for which no trial can be held."""
        advice = (
            "the model, its conditioning or its guidance may have changed. diffsamp.check_plan measures the "
            "plan for this use, and plan.unchecked() runs it as it is"
        )
        if not self.covers(traits, PLAUSIBLE):
            raise UnsuitedPlanError(f"this run is far from those that the plan was fitted for: {advice}")
        if not self.covers(traits, USUAL):
            message = f"this run is unlike those that the plan was fitted for: {advice}"
            warnings.warn(message, UnsuitedPlanWarning, stacklevel=2)
