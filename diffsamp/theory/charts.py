"""Line charts as data, so that one value gives both the picture and its JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from diffsamp.files import replacing, write_text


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
    from matplotlib.ticker import LogFormatter

    record = {"format": 1, **facts, "panels": [asdict(panel) for panel in panels]}
    write_text(path.with_suffix(".json"), json.dumps(record, indent=1) + "\n")
    figure = Figure(figsize=(4.2 * len(panels), 3.5), dpi=90, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for curve in panel.curves:
            axes.plot(curve["x"], curve["y"], curve["style"], label=curve["name"])
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label, xscale=panel.x_scale, yscale=panel.y_scale)
        if panel.x_scale == "log":  # powers of ten collide on a short axis
            axes.xaxis.set_minor_formatter(LogFormatter())
        axes.set_title(panel.title, fontsize="medium")
        axes.grid(alpha=0.3)
        for text in axes.legend(fontsize="x-small").get_texts():
            text.set_parse_math(False)
    with replacing(path) as temporary:
        figure.savefig(temporary)
