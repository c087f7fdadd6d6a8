"""A table of weights with fresh noise."""

import numpy as np
import torch
from torch import Tensor

from diffsamp.plans import Plan, Rounds, TablePlan
from diffsamp.plans.path import Path


class NoisyPlan(Plan):
    """`table`, whose rounds each add a unit Gaussian times `noise`.

    Those are increments of a sample's one Brownian path, weighted as in the reverse SDE of this `eta`.
    With a `path`, they are its blends, and so need not be independent.
    """

    def __init__(
        self, table: TablePlan, noise: Tensor | np.ndarray, eta: float = 1.0, *, path: Path | None = None
    ):
        spread, levels = np.array(noise, dtype=np.float64), table.levels()
        if table.processors > 1 or table.bands or (np.diff(levels) > 0).any():
            raise ValueError("noise needs a sequential plan without bands, whose levels descend")
        if spread.shape != (table.rounds,) or not (np.isfinite(spread) & (spread >= 0)).all():
            raise ValueError(f"noise must hold a finite number ≥ 0 for each of the {table.rounds} rounds")
        self.table, self._spread, self.path = table, spread, path or Path(levels, eta)
        self.rounds, self.depth, self.basis = table.rounds, table.depth, table.basis
        self.noisy = frozenset(np.flatnonzero(spread).tolist())

    @property
    def noise(self) -> np.ndarray:
        return self._spread.copy()

    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        return self.table.at(index)._replace(noise=torch.from_numpy(self._spread[index])[..., None])
