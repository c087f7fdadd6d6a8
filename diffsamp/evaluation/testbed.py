"""A model with test noise and its converged solutions, on which samplers are scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffsamp.evaluation.cache import SampleCache
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.noisy_peers import noisy_peers
from diffsamp.evaluation.peers import peers
from diffsamp.evaluation.reference import converged, converged_with_noise, reference_steps
from diffsamp.models.base import Model
from diffsamp.plans.path import POINTS_A_STEP
from diffsamp.sampling import sample
from diffsamp.support.devices import default_device, true_float32
from diffsamp.support.errors import ModelOutputError, check_integer
from diffsamp.support.seeds import randn

SEED = 1000
SCREENED = 8  # samples that every peer runs on, for a network
FINALISTS = 3
NEGLIGIBLE = 1e-3  # of the data's standard deviation


@dataclass(frozen=True)
class Entry:
    name: str
    peer: bool
    rounds: int
    evaluations: int
    samples: Tensor
    errors: Tensor


class Testbed:
    """A model, test noise and its converged solutions. A network's peers and references are cached.

    If `noisy`, the solutions and peers are those of the SDE with η = 1, on each sample's Brownian path.
    """

    def __init__(
        self, model: Model, count: int = 64, seed: int = SEED, screened: int = SCREENED, noisy: bool = False
    ):
        if model.shape is None:
            raise ValueError("the model must know the shape of a sample; pass shape= to wrap")
        self.model, self.seed = (
            model.undecoded().for_rows(torch.arange(check_integer("count", count, 2))),
            seed,
        )
        self.noise = randn((count, *model.shape), seed).to(model.device or default_device())
        self.cache = SampleCache(model)
        # Cached in small blocks, so that screening and larger counts reuse each other's work.
        self.block = screened if self.cache.folder else count
        self.noisy = noisy
        name = f"reference {reference_steps(model)}"
        self.reference = self.cached(name, converged_with_noise if noisy else converged, count)
        self.negligible = NEGLIGIBLE * float(self.reference.std())  # smaller errors count as equal

    def cached(self, name: str, solve: Callable[[Model, Tensor], Tensor], count: int) -> Tensor:
        """What `solve` gives for the first `count` samples."""
        name, parts = f"{name} on a path of {POINTS_A_STEP}" if self.noisy else name, []
        for rows in torch.arange(count).split(self.block):
            model, noise = self.model.for_rows(rows), self.noise[rows[0] : rows[-1] + 1]
            with true_float32():
                parts.append(self.cache.get(name, model, noise, partial(solve, model, noise)))
        return torch.cat(parts)

    def _entry(self, name: str, peer: bool, rounds: int, evaluations: int, samples: Tensor) -> Entry:
        distances = errors(samples, self.reference[: len(samples)]).nan_to_num(math.inf, math.inf)
        return Entry(name, peer, rounds, evaluations, samples.cpu(), distances.cpu())

    def peers(self, steps: int, finalists: int = FINALISTS) -> list[Entry]:
        """Every peer, best first. On a network, only the best few of a first block run on all the noise."""
        solvers = noisy_peers() if self.noisy else peers(self.model.schedule)

        def run(name: str, count: int) -> Entry:
            try:
                samples = self.cached(
                    f"{name} {steps}", lambda model, noise: solvers[name](model, noise, steps), count
                )
            except ModelOutputError:
                samples = torch.full_like(self.noise[:count], math.nan)
            return self._entry(name, True, steps, steps, samples)

        screened = sorted((run(name, min(self.block, len(self.noise))) for name in solvers), key=mean_error)
        complete = [run(entry.name, len(self.noise)) for entry in screened[:finalists]]
        return sorted(complete, key=mean_error) + screened[finalists:]

    def ours(self, name: str, **settings: Any) -> Entry:
        with true_float32():
            result = sample(self.model, noise=self.noise, seed=None if self.noisy else self.seed, **settings)
        return self._entry(name, False, result.rounds, result.evaluations, result.samples)


def mean_error(entry: Entry) -> float:
    return float(entry.errors.mean())
