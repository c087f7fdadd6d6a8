"""The accuracy benchmark as a table, a plot and a strip of pictures."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from diffsamp.support.files import replacing
from diffsamp.support.pictures import grid_image, to_pixels
from diffsamp.support.tables import markdown_table, with_interval

Record = dict[str, Any]


def table(records: Sequence[Record]) -> str:
    """Ours, and the best peer at each number of calls."""
    rows = []
    for record in records:
        if record["best_peer"] or not record["peer"]:
            ratios, rounds = record.get("over_best_peer_at", {}), record["rounds"]
            name = f"best peer: {record['name']}" if record["peer"] else record["name"]
            over = (with_interval(ratios.get(calls), 2) for calls in (rounds, 2 * rounds))
            rows.append([name, rounds, record["evaluations"], with_interval(record["error"], 3), *over])
    return markdown_table(
        ["Sampler", "Rounds", "Evaluations", "Error (95%)", "÷ best peer", "÷ best peer at 2× calls"], rows
    )


def plot(records: Sequence[Record], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    curves: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record["best_peer"]:
            curves["best peer"].append(record)
        elif record["error"] and record["name"].startswith("plan"):
            curves[
                "calibrated" if record["rounds"] == record["evaluations"] else "calibrated, parallel"
            ].append(record)
        elif record["error"] and (not record["peer"] or record["name"] == "DDIM trailing"):
            curves[record["name"]].append(record)
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, cost in zip(panels, ("rounds", "evaluations"), strict=True):
        for name, points in sorted(curves.items()):
            mean, low, high = np.array([point["error"] for point in points]).T
            costs, colour = [point[cost] for point in points], "black" if name == "best peer" else None
            axes.errorbar(
                costs, mean, [mean - low, high - mean], marker="o", markersize=4, label=name, color=colour
            )
        axes.set(xscale="log", yscale="log", xlabel=cost)
        axes.set_xticks([tick for tick in 5 * 2 ** np.arange(8) if tick <= axes.get_xlim()[1]])
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("RMS distance from the converged sample")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize="small")
    with replacing(path) as temporary:
        figure.savefig(temporary)


def strip(rows: Sequence[Tensor], path: Path, columns: int = 12) -> None:
    """The first samples of each of `rows`, one above the other."""
    from PIL.Image import Resampling

    columns = min(columns, len(rows[0]))
    image = grid_image(np.concatenate([to_pixels(row[:columns].cpu().numpy()) for row in rows]), columns)
    zoom = max(1, 800 // image.width)
    with replacing(path) as temporary:
        image.resize((zoom * image.width, zoom * image.height), Resampling.NEAREST).save(temporary)
