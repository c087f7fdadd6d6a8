"""Where a table's header and data are, among titles and comments."""

import re
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffsamp.training.cells import HEAD_LINES, Cells
from diffsamp.training.labels import folded
from diffsamp.training.numerals import is_number

MISSING = re.compile(r"[-+]?(nan|inf)|#?n/a|#\S+[!?]", re.IGNORECASE)  # stands where a number should


@dataclass(frozen=True)
class Layout:
    top: int  # the first row of the table itself
    names: list[str]  # its cells, which may turn out to be data
    below: np.ndarray  # the other rows
    has_header: bool | None  # None if only the numbers can tell


def find_layout(path: Path, cells: Cells, header: bool | None, named: Collection[str]) -> Layout:
    """`named` are the columns that the user has named."""
    filled = np.flatnonzero(cells.lengths)
    rows = np.array([row for row in filled.tolist() if not _is_comment(cells, row)], np.int64)
    if len(rows) < 2:
        raise ValueError(f"{path} must hold two or more rows of numbers")
    head = {int(row): cells.row(row) for row in rows[:HEAD_LINES]}
    width = statistics.mode(len(row) for row in reversed(head.values()))
    wanted = {folded(name) for name in named if not is_number(name)}
    top = _top(head, width, wanted)
    first, below = head[top], rows[rows > top]
    if header is False:
        return Layout(top, first, below, False)
    numbered = _counts(first) and not set(named).isdisjoint(first)
    # A lone cell has no neighbours to show that "about 7.5" is a damaged value.
    words = first[0].split() if len(first) == 1 else first
    if header or numbered or _names_any(first, wanted) or not any(map(_is_value, words)):
        return Layout(top, first, below, True)
    # NumPy writes its header as a comment.
    above = filled[filled < top]
    names = cells.row(above[-1]) if len(above) else []
    if len(names) == width and names[0].startswith("#") and not any(map(_is_value, names)):
        return Layout(above[-1], [names[0].lstrip("# "), *names[1:]], rows[rows >= top], True)
    if len(names) and not names[0].startswith("#") and len(names) < width and not _counts(first):
        hint = " If its numbers have decimal commas, pass --decimal ','." if cells.delimiter == "," else ""
        raise ValueError(
            f"{path}, line {cells.line(above[-1])} has {len(names)} cells, but the rows below have {width}. "
            f"If it is a title, pass --header or --no-header to say what the next line is.{hint}"
        )
    return Layout(top, first, below, None)


def _is_comment(cells: Cells, index: int) -> bool:
    # A label may start the same way, but then numbers follow it.
    return cells.grid[index, 0].startswith("# ") and not (
        len(row := cells.row(index)) > 1 and all(map(is_number, row[1:]))
    )


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(MISSING.fullmatch(cell))


def _names_any(row: list[str], wanted: Collection[str]) -> bool:
    return any(folded(cell) in wanted for cell in row)


def _top(head: dict[int, list[str]], width: int, wanted: Collection[str]) -> int:
    """The row that names a wanted column, or else the first full row of the block that the data follows."""
    values = {index: sum(map(_is_value, row)) for index, row in head.items()}
    usual = statistics.mode(reversed(values.values()))
    top, after_gap = None, False
    for index, row in head.items():
        if values[index] >= usual or values[index] == len(row):
            return index if top is None else top
        after_gap = after_gap or index - 1 not in head
        if len(row) >= width and _names_any(row, wanted):
            return index
        if len(row) >= width and after_gap:
            top, after_gap = index, False
    raise AssertionError("some row has the usual count")


def _counts(row: list[str]) -> bool:
    """Whether this is the header that pandas gives a frame without names."""
    counting = [str(index) for index in range(len(row))]
    return row in (counting, ["", *counting[:-1]])


def is_header(place: str, row: list[str], first: np.ndarray, others: np.ndarray) -> bool:
    """Whether a first `row` of numbers is a header, given its values and the `others`."""
    low, high = others.min(0), others.max(0)
    whole_rows = (others % 1 == 0).all(1)
    if _counts(row) and not (whole_rows.all() and low.min() <= 0 and first.max() <= high.max() + 1):
        return True
    # A few rows show little of a column's range.
    far = np.maximum(low - first, first - high) > (3 + 100 / len(others)) * (high - low)
    steps = np.diff(first)
    rising = len(first) > 1 and ((steps > 0).all() or (steps < 0).all())
    signs = (
        _counts(row),
        len(others) > 1 and far.mean() > 0.5,
        # Wavelengths and years, over values of the same size.
        rising and len(first) > 2 and np.allclose(steps, steps[0]) and not np.allclose(np.diff(others, 2), 0),
        rising and len(others) > 3 and (first % 1 == 0).all() and not whole_rows.any(),
    )
    if any(signs):
        raise ValueError(
            f"{place} holds numbers ({', '.join(row[:6])}) that may be column names; "
            "pass --header if they are, or --no-header if they are data"
        )
    return False
