"""The speed benchmark as tables and a plot, and two of its results side by side."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from diffsamp.bench.speed import Record
from diffsamp.support.files import replacing
from diffsamp.support.tables import markdown_table

KEY = ("race", "batch", "precision", "execution", "contender")
TARGET_HEADER = ["Work", "Sampler", "Against", "Target", "Measured", "Verdict"]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _milliseconds(record: Record) -> str:
    return "{1} ({0}–{2})".format(*(_figure(1e3 * value) for value in record["seconds"]))


def _setting(record: Record) -> str:
    return "batch {batch:,}, {precision}, {execution}".format(**record)


def _by_race(records: Sequence[Record]) -> dict[str, list[Record]]:
    races = defaultdict(list)
    for record in records:
        races[record["race"]].append(record)
    return races


def tables(records: Sequence[Record]) -> str:
    header = ["Setting", "Sampler", "ms (quartiles)", "Speed-up", "Samples/s", "Peak MB", "Rounds"]
    header += ["Evaluations", "Bandwidth", "Error"]

    def row(record: Record) -> list[object]:
        return [
            _setting(record),
            record["contender"],
            _milliseconds(record),
            f"{record['speed_up']:.2f}",
            _figure(record["samples_a_second"]),
            _figure(record["peak_bytes"] / 1e6),
            record["rounds"],
            record["evaluations"],
            f"{record['bandwidth_share']:.1%}",
            "–" if record["error"] is None else f"{record['error']:.3g}",
        ]

    races = _by_race(records).items()
    return "\n\n".join(f"{name}\n\n{markdown_table(header, list(map(row, race)))}" for name, race in races)


def verdict(wanted: float, measured: float) -> list[str]:
    return [f"{wanted:g}×", f"{measured:.2f}×", "met" if measured >= wanted else "missed"]


def target_rows(records: Sequence[Record]) -> list[list[str]]:
    return [
        [f"{record['race']}; {_setting(record)}", record["contender"], rival, *verdict(**target)]
        for record in records
        for rival, target in record["targets"].items()
    ]


def comparison(old: Sequence[Record], new: Sequence[Record]) -> str:
    """A change is called real only where the two middle halves of the timings do not overlap."""
    before, after = ({tuple(record[name] for name in KEY): record for record in each} for each in (old, new))
    rows = []
    for key, record in (before | after).items():
        cells = [_milliseconds(each[key]) if key in each else "–" for each in (before, after)]
        change = "–"
        if key in before and key in after:
            (low, median, high), (new_low, new_median, new_high) = before[key]["seconds"], record["seconds"]
            word = "faster" if new_high < low else "slower" if new_low > high else "within the spread"
            change = f"{median / new_median:.2f}, {word}"
        rows.append([record["race"], _setting(record), record["contender"], *cells, change])
    return markdown_table(["Race", "Setting", "Sampler", "Old, ms", "New, ms", "Speed-up"], rows)


def plot(records: Sequence[Record], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    races = _by_race(records)
    heights = [0.8 + 0.2 * len(race) for race in races.values()]
    with rc_context({"text.parse_math": False, "font.size": 8}), replacing(path) as temporary:
        figure = Figure(figsize=(9, 0.4 + sum(heights)), dpi=110, layout="constrained")
        figure.suptitle(title)
        panels = figure.subplots(len(races), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, race) in zip(panels, races.items(), strict=True):
            names = list(dict.fromkeys(record["contender"] for record in race))
            for place, record in enumerate(race):
                low, median, high = (
                    record["speed_up"] * record["seconds"][1] / s for s in record["seconds"][::-1]
                )
                colour = f"C{names.index(record['contender'])}"
                axes.barh(place, median, xerr=[[max(median - low, 0)], [max(high - median, 0)]], color=colour)
            axes.set_yticks(range(len(race)), [f"{each['contender']}; {_setting(each)}" for each in race])
            axes.set(title=name, xlabel=f"speed-up over {names[0]}", ylim=(len(race) - 0.5, -0.5))
        figure.savefig(temporary)
