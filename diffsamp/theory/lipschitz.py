"""The non-uniform Lipschitz constant of Jiao & Li's Definition 2, measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.models.base import Model
from diffsamp.sampling import sample
from diffsamp.schedules import finite_top
from diffsamp.support.errors import check_integer, check_positive
from diffsamp.support.seeds import randn
from diffsamp.theory.jacobian import as_points, jacobian_norm

REFINEMENTS = 2  # a mixture's peak is narrow, so the gaps on both sides of the highest value are halved


@dataclass(frozen=True, repr=False)
class LipschitzEstimate:
    """An estimate from below: it sees some levels, points and directions, and nothing around a point."""

    sigmas: Tensor  # (levels,)
    norms: Tensor  # (levels, count): ‖τ∇s‖ at each point
    quantile: float

    @property
    def per_level(self) -> Tensor:
        return self.norms.quantile(self.quantile, dim=1)

    @property
    def largest(self) -> Tensor:
        """The largest norm seen at each level."""
        return self.norms.amax(1)

    @property
    def value(self) -> float:
        return float(self.per_level.max())

    def __repr__(self) -> str:
        return (
            f"L ≈ {self.value:.3g}, at σ = {self.sigmas[self.per_level.argmax()]:.3g}; largest value seen "
            f"{self.largest.max():.3g}. An estimate from below: the {self.quantile:g} quantile of "
            f"{self.norms.shape[1]:,} points at each of {len(self.sigmas)} levels."
        )


def estimate_lipschitz(
    model: Model,
    shape: Sequence[int] | None = None,
    *,
    count: int | None = None,
    data: Tensor | None = None,
    levels: int | Sequence[float] = 24,
    quantile: float = 0.99,
    seed: int = 0,
    progress: bool = False,
    **iteration: Any,
) -> LipschitzEstimate:
    """L from below: at each noise level, a quantile of ‖τ∇s‖ over typical points.

    Args:
        shape, count: as for `sample`. The points are the model's own samples, with fresh noise added.
        data: clean points on the network's scale, in place of those samples.
        levels: values of σ, or how many to spread evenly in log σ over the model's range. Up to four
            more are then added around the peak.
        iteration: `iterations`, `gradients` and `max_rows`; see `jacobian_norm`.
    """
    if check_positive("quantile", quantile) > 1:
        raise ValueError(f"quantile must be at most 1, got {quantile}")
    sigmas, refinements = _levels(model, levels), 0 if np.ndim(levels) else REFINEMENTS
    if data is None:
        data = sample(
            model.undecoded(), shape, count=count, seed=seed, max_rows=iteration.get("max_rows")
        ).samples
    elif shape is not None or count is not None:
        raise ValueError("data already sets the shape and count")
    points = as_points(model, data)
    norms: dict[float, Tensor] = {}
    for _ in range(1 + refinements):
        for sigma in tqdm(
            model.schedule.snap(sigmas).tolist(), "Smoothness", leave=False, disable=not progress
        ):
            # Later indices of the seed: the first ones made the samples, and start the iteration.
            noise = randn(points.shape, seed, first=(len(norms) + 1) * len(points), device=points.device)
            norms[sigma] = jacobian_norm(model, points + sigma * noise, sigma, seed=seed, **iteration)
        done = sorted(norms, reverse=True) if refinements else list(norms)
        table = torch.stack([norms[sigma] for sigma in done]).cpu().double()
        estimate = LipschitzEstimate(table.new_tensor(done), table, quantile)
        peak = int(estimate.per_level.argmax())
        around = estimate.sigmas[max(peak - 1, 0) : peak + 2]
        sigmas = (around[1:] * around[:-1]).sqrt()
    return estimate


def _levels(model: Model, levels: int | Sequence[float]) -> Tensor:
    schedule = model.schedule
    low, high = schedule.sigma_min, schedule.sigma_max
    if np.ndim(levels) == 0:
        sigmas = np.geomspace(finite_top(schedule, high), low, check_integer("levels", levels, 2, 10_000))
    else:
        sigmas = np.array([check_positive("each level", float(sigma)) for sigma in np.ravel(levels)])
        if not len(sigmas) or (
            schedule.bounded and not 0.999 * low <= min(sigmas) <= max(sigmas) <= 1.001 * high
        ):
            raise ValueError(
                f"levels must be one or more values of σ in the model's range, {low:.4g} to {high:.4g}"
            )
    return torch.from_numpy(sigmas)
