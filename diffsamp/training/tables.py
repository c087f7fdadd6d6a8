"""Vectors and labels from a CSV file. What can be read in two ways is refused, with the option to pass."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from diffsamp.support.records import Record
from diffsamp.training.cells import Cells, read_cells
from diffsamp.training.labels import composed, folded, look_alikes
from diffsamp.training.layout import MISSING, Layout, find_layout, is_header
from diffsamp.training.numerals import DECIMALS, is_number, number, numbers

WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0*)?")


class TableOptions(Record):
    """docs/training.md explains each."""

    header: bool | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^\w"\r\n]$')] | None = None
    decimal: Literal[".", ","] | None = None
    skip_lines: Annotated[int, Field(ge=0)] = 0
    totals: bool | None = None
    ignore: tuple[str, ...] = ()
    exact_labels: bool = False


def read_table(
    path: Path, label: str | None, options: TableOptions
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The rows of numbers, the column `label`, and the other columns' names where there is a header."""
    cells = read_cells(path, options.delimiter, options.decimal, options.skip_lines)
    layout = find_layout(path, cells, options.header, [*options.ignore, *filter(None, [label])])
    _check_commas_part_columns(path, cells, layout, options)
    table = _Table(path, cells, layout, label, options)
    values = table.values()
    if layout.has_header is None and is_header(table.place(0), layout.names, values[0], values[1:]):
        return read_table(path, label, options.model_copy(update={"header": True}))
    if options.totals is None and _ends_in_totals(values):
        raise ValueError(
            f"{table.place(-1)} holds the sums of the rows above; pass --totals to leave it out, "
            "or --no-totals if it is data"
        )
    return values, table.labels(), [table.names[column] for column in table.kept] if layout.has_header else []


def _check_commas_part_columns(path: Path, cells: Cells, layout: Layout, options: TableOptions) -> None:
    if (
        cells.delimiter != ","
        or options.delimiter
        or options.decimal
        or cells.lengths[layout.below].max(initial=0) != 2
    ):
        return
    if layout.has_header and len(layout.names) > 1 and not all(map(is_number, layout.names)):
        return
    rows = layout.below if layout.has_header else [layout.top, *layout.below]
    if all(re.fullmatch(r"[-+−]?\d+(,\d+([eE][-+]?\d+)?)?", ",".join(cells.row(row))) for row in rows):
        row = next(row for row in rows if cells.lengths[row] == 2)
        raise ValueError(
            f"{path}, line {cells.line(row)}: {','.join(cells.row(row))!r} may be one number with a decimal "
            "comma, or two; pass --decimal ',' for one, or --decimal '.' for two"
        )


def _ends_in_totals(values: np.ndarray) -> bool:
    *others, last = values
    return (
        len(others) > 2
        and np.allclose(last, np.sum(others, 0), rtol=1e-4, atol=0)
        and bool((abs(last) > np.abs(others).max(0)).any())
    )


class _Table:
    def __init__(self, path: Path, cells: Cells, layout: Layout, label: str | None, options: TableOptions):
        self.path, self.cells, self.layout, self.options = path, cells, layout, options
        rows = layout.below if layout.has_header else np.insert(layout.below, 0, layout.top)
        self.rows = rows[:-1] if options.totals else rows
        if len(self.rows) < 2:
            raise ValueError(f"{path} must hold two or more rows of numbers")
        width = len(layout.names)
        self.names = layout.names if layout.has_header else [str(index + 1) for index in range(width)]
        self.label = None if label is None else self._column(label)
        left_out = {self.label, *map(self._column, options.ignore)}
        if not layout.names[0] and layout.has_header is not False and self._is_index():
            left_out.add(0)
        self.kept = [
            column for column in range(width) if column not in left_out and not self._is_idle(column)
        ]
        if not self.kept:
            raise ValueError(f"{path} has no column of numbers")
        lengths, needed = cells.lengths[self.rows], max(self.kept[-1], self.label or 0) + 1
        for row in np.flatnonzero((lengths < needed) | (lengths > width))[:1]:
            raise ValueError(
                f"{self.place(row)} has {lengths[row]} cells, but the table's first row has {width}"
                + (f": column {self.names[needed - 1]!r} is empty" if lengths[row] < needed else "")
                + self._hint_of_title(row)
            )

    def place(self, row: int, column: int | None = None) -> str:
        line = f"{self.path}, line {self.cells.line(self.rows[row])}"
        return line if column is None else f"{line}, column {self.names[column]!r}"

    def _column(self, name: str) -> int:
        """By its exact name, or else by a like one."""
        spellings: list[Callable[[str], str]] = [composed, folded]
        for spelling in spellings:
            found = [index for index, each in enumerate(self.names) if spelling(each) == spelling(name)]
            if len(found) == 1:
                return found[0]
        raise ValueError(
            f"{self.path} needs one column named {name!r}, but its first row is {self.layout.names[:12]}"
            + ("" if self.layout.has_header else "; without a header, columns are named 1, 2, …")
        )

    def _is_index(self) -> bool:
        """Whether a first column without a name holds the row names that pandas and R write."""
        return bool(self.layout.has_header) or self.layout.names[1:2] == ["0"]

    def _is_idle(self, column: int) -> bool:
        """Whether a column is empty, or repeats one word."""
        cells = self.cells.grid[self.rows, column]
        return (
            not re.search(r"\d", cells[0]) and not MISSING.fullmatch(cells[0]) and (cells == cells[0]).all()
        )

    def _hint_of_title(self, row: int) -> str:
        return "; if the table starts further down, pass --skip-lines" if row < 2 else ""

    def values(self) -> np.ndarray:
        text, decimal = self.cells.grid[self.rows[:, None], self.kept], self.options.decimal
        if decimal != ",":
            with suppress(ValueError):  # plain numbers, in one quick pass
                values = text.astype(float)
                if np.isfinite(values).all() and (decimal or not self._may_group_thousands(text)):
                    return values
        readings = [numbers(text, mark) for mark in ([decimal] if decimal else DECIMALS)]
        values, *others = sorted(readings, key=lambda reading: (~np.isfinite(reading)).sum())
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            raise self._no_number(row, self.kept[column], values[:, column])
        for other in filter(lambda reading: np.isfinite(reading).all(), others):
            for row, column in np.argwhere(other != values)[:1]:
                raise ValueError(
                    f"{self.place(row, self.kept[column])}: {text[row, column]!r} may be "
                    f"{values[row, column]:.12g} or {other[row, column]:.12g}; "
                    "pass --decimal '.' or --decimal ','"
                )
        return values

    def _may_group_thousands(self, text: np.ndarray) -> bool:
        """Whether every point could be as in the German 1.234, whose tables avoid commas between cells."""
        if self.cells.delimiter in ", " or len(self.names) == 1:
            return False
        dotted = (cell for cell in text.flat if "." in cell)
        first = next(dotted, None)
        return first is not None and all(np.isfinite(number(cell, ",")) for cell in chain([first], dotted))

    def _no_number(self, row: int, column: int, values: np.ndarray) -> ValueError:
        cell = self.cells.grid[self.rows[row], column].strip()
        if is_number(cell):
            hint = " as the others are written; use one decimal mark throughout"
        elif len(cell.split()) > 1 and all(map(is_number, cell.split())):
            hint = "; if spaces part the columns, pass --delimiter ' '"
        elif not np.isfinite(values).any() or (row == 0 and np.isnan(values[1:]).all()):
            hint = "; name a column of classes with --labels, or leave it out with --ignore"
        elif row == 0 and not self.layout.has_header:
            hint = "; if this line names the columns, pass --header"
        elif row == len(self.rows) - 1 and cell:
            hint = "; if this line holds totals or a note, pass --totals"
        else:
            hint = "; correct it or delete its line" + self._hint_of_title(row)
        return ValueError(f"{self.place(row, column)}: {cell!r} is not a number{hint}")

    def labels(self) -> np.ndarray:
        if self.label is None:
            return np.array([])
        names = [composed(cell.strip()) for cell in self.cells.grid[self.rows, self.label]]
        if "" in names:
            raise ValueError(f"{self.place(names.index(''))} has no label")
        if not self.options.exact_labels and (pair := look_alikes(names)):
            raise ValueError(
                f"{self.place(names.index(pair[1]))}: the label {pair[1]!r} looks like {pair[0]!r}; "
                "spell them alike, or pass --exact-labels if they are two classes"
            )
        # Whole numbers sort by their value. 01 is a code, and not 1.
        wholes = {name: name.partition(".")[0] for name in names if WHOLE.fullmatch(name)}
        if len(set(wholes.values())) == len(set(names)):
            return np.array([int(wholes[name]) for name in names])
        return np.array(names)
