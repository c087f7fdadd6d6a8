"""Each sampler's distance from the distribution of the converged samples."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from diffsamp.evaluation.distances import interval, measure_for
from diffsamp.evaluation.metrics import rounded
from diffsamp.evaluation.testbed import Entry, Testbed
from diffsamp.support.tables import markdown_table, with_interval


def distances(testbed: Testbed, entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A record for each of ours, beside the nearest peer of as many calls that ran on all the noise."""
    measure = measure_for(testbed.reference)

    def described(samples: Tensor) -> Tensor:
        compute = partial(measure.describe, samples.to(testbed.noise.device))
        return testbed.cache.get(f"{measure.name} {testbed.seed}", testbed.model, samples.cpu(), compute)

    @cache
    def nearest(rounds: int) -> tuple[Entry, Tensor]:
        """The peer, and its resampled distance."""
        rivals = [peer for peer in peers if peer.rounds == rounds]
        found = [(peer, described(peer.samples)) for peer in rivals if peer.errors.isfinite().all()]
        peer, rows = min(found, key=lambda pair: measure.distance(pair[1], wanted))
        return peer, measure.resampled(rows, wanted)

    wanted, records = described(testbed.reference), []
    peers = [entry for entry in entries if entry.peer and len(entry.samples) == len(wanted)]
    for entry in (entry for entry in entries if not entry.peer):
        ours, (peer, theirs) = measure.resampled(described(entry.samples), wanted), nearest(entry.rounds)
        records.append(
            {
                "name": entry.name,
                "rounds": entry.rounds,
                "measure": measure.name,
                "distance": rounded(interval(ours)),
                "peer": peer.name,
                "peer_distance": rounded(interval(theirs)),
                "ratio": rounded(interval(ours / theirs)),
            }
        )
    return records


def table(records: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            record["name"],
            record["rounds"],
            with_interval(record["distance"], 3),
            record["peer"],
            with_interval(record["peer_distance"], 3),
            with_interval(record["ratio"], 2),
        ]
        for record in records
    ]
    distance = f"Distance: {records[0]['measure']} (95%)"
    return markdown_table(["Sampler", "Rounds", distance, "Nearest peer", "Its distance", "Ratio"], rows)
