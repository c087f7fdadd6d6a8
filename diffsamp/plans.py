"""A sampler as data.

Write x̃ = data + σ·noise for a state, and D and ε for the model's estimates of its two parts. A round
evaluates the model at P nodes and stores h = basis[0]·D + basis[1]·ε for each. Then

    next x̃[p] = carry[p]·x̃[0] + Σ weights[p, age, q]·h[age, q] + noise[p]·z

over the last `depth` rounds, with z a fresh unit Gaussian. P is 1 in a sequential plan.
"""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.bands import Bands
from diffsamp.schedules import NoiseSchedule

if TYPE_CHECKING:
    from diffsamp.plan_files import FittedFor

Basis = tuple[float, float]
DENOISED: Basis = (1.0, 0.0)
NOISE: Basis = (0.0, 1.0)


class Rounds(NamedTuple):
    """Some rounds of a plan. Each field starts with the dimensions (round, sample or 1, node).

    With bands, each sample has one entry for each band.
    """

    sigma: Tensor
    next_sigma: Tensor
    carry: Tensor
    weights: Tensor  # two more dimensions: (age, node)
    noise: Tensor


class Plan(ABC):
    """What the engine runs. Methods and calibration both produce plans."""

    rounds: int
    depth: int
    basis: Basis
    processors = 1
    bands: Bands | None = None
    fitted_for: "FittedFor | None" = None
    per_sample = False  # whether each sample draws its own nodes
    noisy: frozenset[int] = frozenset()  # the rounds that end by injecting noise

    @abstractmethod
    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        """The rounds `index`, an integer array shaped (round, sample or 1).

        A per-sample plan computes them from `keys`, on that device and in `dtype`. Any other plan
        answers on the host in float64.
        """

    def levels(self) -> np.ndarray:
        """σ of each round's first node, and then of the result. Not for a per-sample plan."""
        sigma, next_sigma, *_ = self.at(np.arange(self.rounds)[:, None])
        return np.append(sigma[:, 0, 0].numpy(), next_sigma[-1, 0, 0].numpy())

    def start_scale(self, schedule: NoiseSchedule, sigma: Tensor) -> Tensor:
        """What unit noise is multiplied by to make the model's first input."""
        return schedule.start_scale(sigma)

    def output_alpha(self, schedule: NoiseSchedule, sigma: Tensor) -> Tensor:
        """The factor on the data in a result at level σ."""
        return schedule.alpha(sigma)

    def check_fits(
        self, schedule: NoiseSchedule, shape: tuple[int, ...] | None, guidance: float | None
    ) -> None:
        """Refuse a model that the plan was not fitted for. None skips that part of the check."""
        if self.fitted_for is not None:
            self.fitted_for.check(schedule, shape, guidance)

    @property
    def evaluations(self) -> int:
        return self.rounds * self.processors

    @property
    def stochastic(self) -> bool:
        return self.per_sample or bool(self.noisy)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "TablePlan":
        """Read a plan that `save` wrote."""
        from diffsamp.plan_files import read_plan

        return read_plan(path)


@dataclass(frozen=True, eq=False, repr=False)
class TablePlan(Plan):
    """A deterministic plan, as float64 tables on the host."""

    sigmas: np.ndarray  # (rounds + 1, P); the last row is the level of the result
    carry: np.ndarray  # (rounds, P), or with bands (rounds, band, P)
    weights: np.ndarray  # the same, then (depth, P)
    basis: Basis = DENOISED
    fitted_for: "FittedFor | None" = None
    report: dict[str, float] = field(default_factory=dict)  # what calibration measured
    bands: Bands | None = None

    def __post_init__(self) -> None:
        if self.sigmas.ndim != 2 or len(self.sigmas) < 2 or not self.sigmas.size:
            raise ValueError(f"sigmas must have shape (rounds + 1, processors), got {self.sigmas.shape}")
        rounds, nodes = len(self.sigmas) - 1, self.sigmas.shape[1]
        leading = (rounds, nodes) if self.bands is None else (rounds, self.bands.count, nodes)
        if self.carry.shape != leading or self.weights.shape != (
            *leading,
            self.weights.shape[-2:][0] or 1,
            nodes,
        ):
            raise ValueError(
                f"carry {self.carry.shape} and weights {self.weights.shape} do not match "
                f"{rounds} rounds of {nodes} nodes"
            )
        if not ((self.sigmas[:-1] > 0).all() and (self.sigmas[-1] >= 0).all()):
            raise ValueError("noise levels must be positive; only the result's may be zero")

    @classmethod
    def sequential(
        cls, sigmas: np.ndarray, carry: np.ndarray, weights: np.ndarray, basis: Basis
    ) -> "TablePlan":
        """From levels (n+1,), carries (n,) and weights (n, depth), newest output first."""
        return cls(sigmas[:, None], carry[:, None], weights[:, None, :, None], basis)

    @property
    def rounds(self) -> int:  # type: ignore[override]
        return len(self.carry)

    @property
    def processors(self) -> int:  # type: ignore[override]
        return self.sigmas.shape[1]

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self.weights.shape[-2]

    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        carry = self.carry[index].reshape(len(index), -1, self.processors)
        weights = self.weights[index].reshape(*carry.shape, self.depth, self.processors)
        index = index if self.bands is None else index.repeat(self.bands.count, 1)
        tables = self.sigmas[index], self.sigmas[index + 1], carry, weights, np.zeros_like(carry)
        return Rounds(*map(torch.from_numpy, tables))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, atomically."""
        from diffsamp.plan_files import write_plan

        write_plan(self, path)

    def __repr__(self) -> str:
        return f"Plan({self.rounds} rounds × {self.processors} processors)"
