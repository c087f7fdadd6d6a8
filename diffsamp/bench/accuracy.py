"""Error against rounds and evaluations, for our methods and the peers on the same noise."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.evaluation.metrics import mean_interval, rounded
from diffsamp.evaluation.testbed import FINALISTS, Entry, Testbed, mean_error
from diffsamp.plans import Plan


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
    return {entry.rounds: entry for entry in sorted(complete, key=mean_error, reverse=True)}


def summarise(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A record for each entry: its error and, for ours, its ratio to each best peer's, with 95% intervals."""
    best, records = best_peers(entries), []
    for entry in sorted(entries, key=lambda entry: (entry.rounds, mean_error(entry))):
        finite = math.isfinite(mean_error(entry))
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
    return rounded(mean_interval(values, over))
