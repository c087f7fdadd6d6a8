"""Line charts as data, so that one value gives both the picture and its JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from diffsamp.support.files import replacing, write_text


@dataclass
class Panel:
    title: str
    x_label: str
    y_label: str
    x_scale: Literal["log", "linear"] = "log"
    y_scale: Literal["log", "linear"] = "log"
    curves: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, x: Iterable[Any], y: Iterable[Any], style: str = ".-") -> Self:
        """`style` is a Matplotlib format string."""
        self.curves.append({"name": name, "x": [*map(float, x)], "y": [*map(float, y)], "style": style})
        return self


def write_chart(panels: Sequence[Panel], path: Path, **facts: Any) -> None:
    """Draw `panels` side by side in `path`, and write them and `facts` beside it as JSON."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    record = {"format": 1, **facts, "panels": [asdict(panel) for panel in panels]}
    write_text(path.with_suffix(".json"), json.dumps(record, indent=1) + "\n")
    figure = Figure(figsize=(4.2 * len(panels), 3.8), dpi=90, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for curve in panel.curves:
            axes.plot(curve["x"], curve["y"], curve["style"], label=curve["name"])
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label, xscale=panel.x_scale, yscale=panel.y_scale)
        for axis in (axes.xaxis, axes.yaxis):
            low, high = axis.get_view_interval()
            if axis.get_scale() == "log" and high < 300 * low:  # too short for powers of ten alone
                axis.set(
                    major_locator=LogLocator(subs=(1, 2, 5)),
                    major_formatter="{x:g}",
                    minor_formatter=NullFormatter(),
                )
        axes.set_title(panel.title, fontsize="medium")
        axes.grid(alpha=0.3)
        axes.legend(
            fontsize="x-small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False
        )
    with replacing(path) as temporary:
        figure.savefig(temporary)
