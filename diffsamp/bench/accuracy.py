"""Error against rounds and evaluations, for our methods and the peers on the same noise."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.bench.cache import SampleCache
from diffsamp.bench.peers import peers
from diffsamp.bench.reference import converged, reference_steps
from diffsamp.errors import ModelOutputError, check_integer
from diffsamp.metrics import errors, mean_interval
from diffsamp.models.base import Model, default_device
from diffsamp.plans import Plan
from diffsamp.sampling import sample
from diffsamp.seeds import randn

SEED = 1000
SCREENED = 8  # samples that every peer runs on, for a network
FINALISTS = 3


@dataclass(frozen=True)
class Entry:
    name: str
    peer: bool
    rounds: int
    evaluations: int
    samples: Tensor
    errors: Tensor


class Testbed:
    """A model, test noise and its converged solutions. A network's peers and references are cached."""

    def __init__(self, model: Model, count: int = 64, seed: int = SEED):
        if model.shape is None:
            raise ValueError("the model must know the shape of a sample; pass shape= to wrap")
        self.model, self.seed = (
            model.undecoded().for_rows(torch.arange(check_integer("count", count, 2))),
            seed,
        )
        self.noise = randn((count, *model.shape), seed).to(model.device or default_device())
        self.cache = SampleCache(model)
        # Cached in small blocks, so that screening and larger counts reuse each other's work.
        self.block = SCREENED if self.cache.folder else count
        self.reference = self._cached(f"reference {reference_steps(model)}", converged, count)

    def _cached(self, name: str, solve: Callable[[Model, Tensor], Tensor], count: int) -> Tensor:
        parts = []
        for rows in torch.arange(count).split(self.block):
            model, noise = self.model.for_rows(rows), self.noise[rows]
            parts.append(self.cache.get(name, model, noise, partial(solve, model, noise)))
        return torch.cat(parts)

    def _entry(self, name: str, peer: bool, rounds: int, evaluations: int, samples: Tensor) -> Entry:
        distances = errors(samples, self.reference[: len(samples)]).nan_to_num(math.inf, math.inf)
        return Entry(name, peer, rounds, evaluations, samples.cpu(), distances.cpu())

    def peers(self, steps: int, finalists: int = FINALISTS) -> list[Entry]:
        """Every peer, best first. On a network, only the best few of a first block run on all the noise."""
        solvers = peers()

        def run(name: str, count: int) -> Entry:
            try:
                samples = self._cached(
                    f"{name} {steps}", lambda model, noise: solvers[name](model, noise, steps), count
                )
            except ModelOutputError:
                samples = torch.full_like(self.noise[:count], math.nan)
            return self._entry(name, True, steps, steps, samples)

        screened = sorted((run(name, min(self.block, len(self.noise))) for name in solvers), key=_mean_error)
        complete = [run(entry.name, len(self.noise)) for entry in screened[:finalists]]
        return sorted(complete, key=_mean_error) + screened[finalists:]

    def ours(self, name: str, **settings: Any) -> Entry:
        result = sample(self.model, noise=self.noise, seed=self.seed, **settings)
        return self._entry(name, False, result.rounds, result.evaluations, result.samples)


def _mean_error(entry: Entry) -> float:
    return float(entry.errors.mean())


def compare(
    testbed: Testbed,
    steps: Sequence[int],
    methods: Sequence[str] = ("auto", "midpoint"),
    plans: Mapping[str, Plan] | None = None,
    parallel: Sequence[tuple[int, int]] = (),
    finalists: int = FINALISTS,
    progress: bool = False,
) -> list[Entry]:
    """Run the peers and `methods` at each step count, `plans`, and `auto` at each (steps, processors)."""
    runs: dict[str, dict[str, Any]] = {name: {"plan": plan} for name, plan in (plans or {}).items()}
    runs |= {
        f"auto, {length} steps on {width}": {"steps": length, "processors": width}
        for length, width in parallel
    }
    jobs = [
        *runs.items(),
        *((method, {"method": method, "steps": length}) for length in steps for method in methods),
    ]
    entries = [
        testbed.ours(name, **settings)
        for name, settings in tqdm(jobs, "Ours", leave=False, disable=not progress)
    ]
    for length in tqdm(steps, "Peers", leave=False, disable=not progress):
        entries += testbed.peers(length, finalists)
    return entries


def best_peers(entries: Sequence[Entry]) -> dict[int, Entry]:
    """By model calls, among the peers that ran on all the noise."""
    count = max(len(entry.errors) for entry in entries)
    complete = [entry for entry in entries if entry.peer and len(entry.errors) == count]
    return {entry.rounds: entry for entry in sorted(complete, key=_mean_error, reverse=True)}


def summarise(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A record for each entry: its error and, for ours, its ratio to each best peer's, with 95% intervals."""
    best, records = best_peers(entries), []
    for entry in sorted(entries, key=lambda entry: (entry.rounds, _mean_error(entry))):
        finite = math.isfinite(_mean_error(entry))
        record = {
            "name": entry.name,
            "peer": entry.peer,
            "rounds": entry.rounds,
            "evaluations": entry.evaluations,
        }
        record |= {"samples": len(entry.errors), "error": _rounded(entry.errors) if finite else None}
        record["best_peer"] = best.get(entry.rounds) is entry
        if finite and not entry.peer:
            record["over_best_peer_at"] = {
                calls: _rounded(entry.errors, best[calls].errors) for calls in sorted(best)
            }
        records.append(record)
    return records


def _rounded(values: Tensor, over: Tensor | None = None) -> list[float]:
    return [float(f"{number:.4g}") for number in mean_interval(values, over)]
