"""A table's file as a grid of text."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffsamp.training.numerals import is_number

HEAD_LINES = 200  # that are looked at to find the layout
DELIMITERS = "\t;|,"  # of two that fit equally, the first is meant: commas also occur inside numbers


@dataclass(frozen=True)
class Cells:
    grid: np.ndarray  # of strings, "" where a row is short
    lengths: np.ndarray  # of each row, without the empty cells at its end
    delimiter: str
    first_line: int

    def row(self, index: int) -> list[str]:
        return [cell.strip() for cell in self.grid[index, : self.lengths[index]]]

    def line(self, index: int) -> int:
        """Where a row starts in the file. Quoted cells may hold line breaks."""
        return self.first_line + int(index) + sum(cell.count("\n") for cell in self.grid[:index].flat)


def read_cells(path: Path, delimiter: str | None, decimal: str | None, skip_lines: int) -> Cells:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")[skip_lines:]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    if any("\0" in line for line in lines):  # pandas would cut the cell there
        raise ValueError(f"{path} holds NUL characters; save it as CSV UTF-8")
    lines = [line if line.strip() else "" for line in lines] or [""]
    if hint := re.fullmatch(r'"?sep=(.)"?\1*', lines[0]):  # for Excel
        delimiter, lines[0] = delimiter or hint[1], ""
    delimiter = delimiter or _delimiter(lines[:HEAD_LINES], decimal)
    try:
        grid = _split(lines, delimiter)
    except ValueError as error:
        raise ValueError(f"{path} is no table, perhaps because of a stray quote: {error}") from error
    filled = grid != ""
    lengths = (grid.shape[1] - filled[:, ::-1].argmax(1)) * filled.any(1)
    return Cells(grid, lengths, delimiter, skip_lines + 1)


def _split(lines: list[str], delimiter: str) -> np.ndarray:
    import pandas as pd

    # pandas refuses rows that are wider than the first, as those below a title are.
    widest = delimiter.join("_" * (1 + max(line.count(delimiter) for line in lines)))
    table = pd.read_csv(
        io.StringIO("\n".join([widest, *lines])),
        sep=delimiter,
        header=None,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return table.to_numpy()[1:]


def _delimiter(lines: list[str], decimal: str | None) -> str:
    """The one that sets the most numbers apart."""
    quoted = any('"' in line for line in lines)
    candidates = DELIMITERS.replace(",", "") if decimal == "," and not quoted else DELIMITERS
    plain = [re.sub(r'"[^"]*"', lambda cell: "0" if is_number(cell[0][1:-1]) else "", line) for line in lines]
    return max(
        candidates, key=lambda mark: sum(is_number(cell) for line in plain for cell in line.split(mark))
    )
