"""`auto` against the best peer, chosen with hindsight, on one model."""

from collections.abc import Sequence
from typing import Any

from diffsamp.bench import quality
from diffsamp.bench.suite.caches import best_caches
from diffsamp.bench.suite.subjects import Subject
from diffsamp.bench.suite.transformer import Transformer
from diffsamp.evaluation.metrics import mean_interval, rounded
from diffsamp.evaluation.peers import SHIPPED
from diffsamp.evaluation.testbed import SEED, mean_error

CALLS = (5, 10, 20)

Cell = dict[str, Any]


def score(
    subject: Subject,
    calls: Sequence[int] = CALLS,
    *,
    count: int | None = None,
    distances: bool = True,
    seed: int = SEED,
    device: str | None = None,
) -> list[Cell]:
    """A cell for each number of calls. Its lists are a value and a 95% interval."""
    testbed = subject.testbed(count, seed, device)
    cacheable = isinstance(getattr(testbed.model, "fn", None), Transformer)
    caches = best_caches(testbed, sorted({*calls, *(2 * n for n in calls)})) if cacheable else {}
    cells = []
    for steps in calls:
        ours, peers = testbed.ours("auto", steps=steps), testbed.peers(steps)
        cell: Cell = {
            "model": subject.name,
            "group": subject.group,
            "calls": steps,
            "samples": len(ours.errors),
        }
        name, theirs = peers[0].name, peers[0].errors
        if steps in caches and caches[steps].errors.mean() < theirs.mean():
            name, _, theirs = caches[steps]
        cell |= {
            "error": rounded(mean_interval(ours.errors)),
            "peer": name,
            "peer_error": rounded(mean_interval(theirs)),
            "ratio": rounded(mean_interval(ours.errors, theirs, testbed.negligible)),
            "shipped_error": next((rounded([mean_error(p)])[0] for p in peers if p.name == SHIPPED), None),
        }
        cell["caches"] = [
            {
                "budget": budget,
                "name": cache.name,
                "cost": round(cache.cost, 1),
                "ratio": rounded(mean_interval(ours.errors, cache.errors)),
            }
            for budget, cache in caches.items()
            if budget in (steps, 2 * steps)
        ]
        cell["distribution"] = quality.distances(testbed, [ours, *peers])[0] if distances else None
        cells.append(cell)
    return cells
