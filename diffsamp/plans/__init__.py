"""A sampler as data.

Write x̃ = data + σ·noise for a state, and D and ε for the model's estimates of its two parts. A round
evaluates the model at P nodes and stores h = basis[0]·D + basis[1]·ε for each. Then

    next x̃[p] = carry[p]·x̃[0] + Σ weights[p, age, q]·h[age, q] + noise[p]·z

over the last `depth` rounds, with z a fresh unit Gaussian. P is 1 in a sequential plan.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.plans.bands import Bands
from diffsamp.plans.fitted import FittedFor, Least
from diffsamp.plans.path import Path
from diffsamp.plans.refinement import Refinement
from diffsamp.plans.sealed import Sealed
from diffsamp.plans.signature import Signature
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.memo import Memo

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
    """What the engine runs. Methods and calibration both produce plans, and no plan ever changes."""

    rounds: int
    depth: int
    basis: Basis
    processors = 1
    bands: Bands | None = None
    fitted_for: FittedFor | None = None
    restarts: tuple["TablePlan", ...] = ()
    per_sample = False  # whether each sample draws its own nodes
    noisy: frozenset[int] = frozenset()  # the rounds that end by injecting noise
    path: Path | None = None  # where that noise comes from, if not from each round's own counter
    kept: Memo  # its rounds in each model's units

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        plan = super().__new__(cls)
        vars(plan)["kept"] = Memo()
        return plan

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"a plan's {name} cannot change")
        super().__setattr__(name, value)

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
        self,
        schedule: NoiseSchedule,
        shape: tuple[int, ...] | None,
        guidance: float | None,
        any_shift: bool = False,
    ) -> None:
        """Refuse a model that the plan was not fitted for. None skips that part of the check."""
        if self.fitted_for is not None:
            self.fitted_for.check_schedule(schedule, any_shift)
            if shape is not None:
                self.fitted_for.check_shape(shape)
            if guidance is not None:
                self.fitted_for.check_guidance(guidance)

    @property
    def signature(self) -> Signature | None:
        """What its runs are compared with, to notice a model that it does not suit."""
        return None if self.fitted_for is None else self.fitted_for.signature

    def restart_near(self, schedule: NoiseSchedule, sigma: float, rounds: int | None = None) -> "Plan | None":
        """The plan that was fitted for a run from level σ, to within half of one of this plan's steps."""

        def distance(plan: Plan) -> float:
            first, second, low, high = schedule.time(torch.tensor([plan.levels()[0], sigma, *ends])).tolist()
            return abs((first - second) / (high - low)) * self.rounds

        ends = schedule.sigma_min, schedule.sigma_max
        near = (plan for plan in self.restarts if rounds in (None, plan.rounds) and distance(plan) <= 0.5)
        return min(near, key=distance, default=None)

    def unchecked(self) -> Self:
        """This plan, to run on any model with the schedule, shape and guidance that it was fitted for."""
        return self

    @property
    def matches_a_run(self) -> bool:
        """Whether it follows a scheduler's run, and not the converged solution."""
        return "match_steps" in getattr(self, "report", ())

    @property
    def evaluations(self) -> int:
        return self.rounds * self.processors

    @property
    def stochastic(self) -> bool:
        return self.per_sample or bool(self.noisy)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "TablePlan":
        """Read a plan that `save` wrote."""
        from diffsamp.plans import files  # late, here and below, since it loads pydantic

        try:
            return TablePlan.from_record(files.read(path))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable plan file: {error}") from error


@dataclass(frozen=True, eq=False, repr=False)
class TablePlan(Plan):
    """A deterministic plan, as float64 tensors on the host. Derive another with `dataclasses.replace`."""

    sigmas: Sealed = Sealed()  # (rounds + 1, P); the last row is the level of the result
    carry: Sealed = Sealed()  # (rounds, P), or with bands (rounds, band, P)
    weights: Sealed = Sealed()  # the same, then (depth, P)
    basis: Basis = DENOISED
    fitted_for: FittedFor | None = None
    report: Mapping[str, float] = field(default_factory=dict)  # what calibration measured
    bands: Bands | None = None
    refinement: Refinement | None = None  # a better way for the weights that it was fitted on
    restarts: tuple["TablePlan", ...] = ()  # for runs that start midway, each with fewer rounds

    def __post_init__(self) -> None:
        sigmas, carry, weights = self._tables
        if sigmas.ndim != 2 or len(sigmas) < 2 or not sigmas.numel():
            raise ValueError(f"sigmas must have shape (rounds + 1, processors), got {tuple(sigmas.shape)}")
        rounds, nodes = len(sigmas) - 1, sigmas.shape[1]
        leading = (rounds, nodes) if self.bands is None else (rounds, self.bands.count, nodes)
        depth = weights.shape[-2] if weights.ndim > 1 else 0
        if carry.shape != leading or weights.shape != (*leading, depth or 1, nodes):
            raise ValueError(
                f"carry {tuple(carry.shape)} and weights {tuple(weights.shape)} do not match "
                f"{rounds} rounds of {nodes} nodes"
            )
        if not ((sigmas[:-1] > 0).all() and (sigmas[-1] >= 0).all()):
            raise ValueError("noise levels must be positive; only the result's may be zero")
        traits = 2 * min(rounds, depth - 1) * nodes + 1
        if self.signature and not len(self.signature.centre) == len(self.signature.spread) == traits:
            raise ValueError(f"the signature of a plan of this form must have {traits} traits")
        if (refinement := self.refinement) is not None:
            own = refinement.table.rounds - 1, refinement.table.processors, refinement.mean.shape
            if self.fitted_for is None or own != (rounds, nodes, self.fitted_for.shape):
                raise ValueError("the refinement does not match the plan's rounds and samples")
        vars(self).update(rounds=rounds, processors=nodes, depth=depth)

    @property
    def _tables(self) -> list[Tensor]:
        return [Sealed.held(self, name) for name in ("sigmas", "carry", "weights")]

    @classmethod
    def sequential(
        cls,
        sigmas: Tensor | np.ndarray,
        carry: Tensor | np.ndarray,
        weights: Tensor | np.ndarray,
        basis: Basis,
    ) -> "TablePlan":
        """From levels (n+1,), carries (n,) and weights (n, depth), newest output first."""
        return cls(sigmas[:, None], carry[:, None], weights[:, None, :, None], basis)

    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        (sigmas, carry, weights), rounds = self._tables, torch.from_numpy(index)
        carry = carry[rounds].reshape(len(index), -1, self.processors)
        weights = weights[rounds].reshape(*carry.shape, self.depth, self.processors)
        rounds = rounds if self.bands is None else rounds.repeat_interleave(self.bands.count, 1)
        return Rounds(sigmas[rounds], sigmas[rounds + 1], carry, weights, torch.zeros_like(carry))

    def unchecked(self) -> Self:
        refinement = self.refinement and replace(self.refinement, table=self.refinement.table.unchecked())
        fitted_for = self.fitted_for and replace(self.fitted_for, signature=None)
        return replace(self, fitted_for=fitted_for, refinement=refinement)

    def without_heads(self) -> Self:
        """The plan as the scheduler runs it: with neither heads nor a free first step."""
        if self.refinement is None:
            return self
        report = {name: value for name, value in self.report.items() if not name.startswith("plain_")}
        plain = {
            name.removeprefix("plain_"): value for name, value in self.report.items() if name not in report
        }
        return replace(self, refinement=None, report=report | plain)

    def to_record(self) -> dict[str, Any]:
        """The plan as plain JSON values."""
        from diffsamp.plans import files

        sigmas, carry, weights = (table.tolist() for table in self._tables)
        fitted_for = self.fitted_for and {
            name: value for name, value in asdict(self.fitted_for).items() if value is not None
        }
        parts: dict[str, Any] = {"refinement": self.refinement.to_record()} if self.refinement else {}
        parts |= {"restarts": [plan.to_record() for plan in self.restarts]} if self.restarts else {}
        later = parts or (self.fitted_for and self.fitted_for.least)
        record: dict[str, Any] = {
            "format": files.FORMAT,
            "version": 3 if later else 2 if self.signature else 1,  # the lowest, for earlier releases to read
            "fitted_for": fitted_for,
            "bands": self.bands and {"axes": self.bands.axes.tolist(), "rings": self.bands.rings},
        }
        record |= {
            "report": self.report,
            "basis": self.basis,
            "sigmas": sigmas,
            "carry": carry,
            "weights": weights,
        }
        return files.checked(record | parts).model_dump(mode="json", exclude_unset=True)

    @classmethod
    def from_record(cls, record: Any) -> "TablePlan":
        from diffsamp.plans import files

        file = files.checked(record)
        fitted_for = None
        if (stored := file.fitted_for) is not None:
            signature = None if stored.signature is None else Signature(**dict(stored.signature))
            least = None if stored.least is None else Least(**dict(stored.least))
            fitted_for = FittedFor(
                stored.schedule, stored.sigmas, stored.shape, stored.guidance, signature, least
            )
        bands = (
            Bands(fitted_for.shape, file.bands.axes, file.bands.rings) if fitted_for and file.bands else None
        )
        refinement = None
        if file.refinement is not None:
            refinement = Refinement.from_record(cls.from_record(file.refinement.table), file.refinement)
        tables, restarts = (file.sigmas, file.carry, file.weights), tuple(map(cls.from_record, file.restarts))
        return cls(*tables, file.basis, fitted_for, file.report, bands, refinement, restarts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, atomically."""
        from diffsamp.plans import files

        files.write(self.to_record(), path)

    def __repr__(self) -> str:
        return f"Plan({self.rounds} rounds × {self.processors} processors)"
