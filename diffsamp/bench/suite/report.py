"""The suite as a table and a plot."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from diffsamp.bench.suite.scores import Cell
from diffsamp.support.files import replacing
from diffsamp.support.tables import markdown_table, with_interval


def _marked(ratio: Sequence[float]) -> str:
    """In bold if the whole interval is a loss."""
    return f"**{with_interval(ratio, 2)}**" if ratio[1] > 1 else with_interval(ratio, 2)


def table(cells: Sequence[Cell]) -> str:
    calls = list(dict.fromkeys(cell["calls"] for cell in cells))
    rows = []
    for (group, model), grouped in groupby(cells, itemgetter("group", "model")):
        own = list(grouped)
        distances = (_marked(cell["distribution"]["ratio"]) for cell in own if cell["distribution"])
        rows.append([group, model, *(_marked(cell["ratio"]) for cell in own), *distances])
    measures = ["Error", "Distance"] if cells[0]["distribution"] else ["Error"]
    parts = [
        "`auto` ÷ the best peer, by model calls. Below 1 is a win, and a clear loss is in bold.",
        markdown_table(["Group", "Model", *(f"{name}, {n}" for name in measures for n in calls)], rows),
    ]
    means = (
        f"{group}, {geometric_mean(cell['ratio'][0] for cell in own):.2f}"
        for group, own in groupby(cells, itemgetter("group"))
    )
    parts.append(f"Geometric means of the error's ratio: {'; '.join(means)}.")
    caches = [
        [cell["calls"], cache["name"], cache["cost"], _marked(cache["ratio"])]
        for cell in cells
        for cache in cell["caches"]
    ]
    if caches:
        header = ["`auto`'s calls", "Best cache at that cost or twice it", "Its cost in calls", "Error ÷ its"]
        parts.append(markdown_table(header, caches))
    return "\n\n".join(parts)


def plot(cells: Sequence[Cell], path: Path, ours: str = "auto") -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    models = list(dict.fromkeys(cell["model"] for cell in cells))
    calls = list(dict.fromkeys(cell["calls"] for cell in cells))
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(models)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for place, steps in enumerate(calls):
        mean, low, high = np.array([cell["ratio"] for cell in cells if cell["calls"] == steps]).T
        heights = np.arange(len(models)) + 0.6 * ((place + 0.5) / len(calls) - 0.5)
        spread = np.abs([mean - low, high - mean])
        axes.errorbar(mean, heights, xerr=spread, fmt="o", markersize=4, label=f"{steps} calls")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel=f"{ours}'s error ÷ the best peer's", ylim=(len(models) - 0.5, -0.5))
    axes.set_yticks(range(len(models)), models, parse_math=False)
    axes.xaxis.set(
        major_locator=LogLocator(2), major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter()
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    with replacing(path) as temporary:
        figure.savefig(temporary)
