"""Tables for reports."""

from collections.abc import Sequence


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), line(["---"] * len(header)), *map(line, rows)])


def with_interval(numbers: Sequence[float] | None, digits: int) -> str:
    return "–" if numbers is None else "{:.{d}g} ({:.{d}g}–{:.{d}g})".format(*numbers, d=digits)
