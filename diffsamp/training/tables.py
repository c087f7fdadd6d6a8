"""Vectors from a CSV file."""

import csv
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line and without the empty cells at its end."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    top = next((line for line in lines if line.strip()), "")
    delimiter = next((mark for mark in "\t;" if mark in top), ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def read_table(path: Path, label: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The rows of numbers, the column `label`, and the other columns' names where there is a header."""
    rows = _rows(path)
    first_line, first = next(rows, (0, []))
    if label is not None and first.count(label) != 1:
        raise ValueError(f"{path} needs one column named {label!r}, but its first row is {first[:12]}")
    counting = [str(index) for index in range(len(first))]  # the header of a frame without names
    titled = label is not None or first in (counting, ["", *counting[:-1]])
    titled = titled or all(math.isnan(_number(cell)) for cell in first)
    names = first if titled else [str(index + 1) for index in range(len(first))]
    # A first column without a name holds the row numbers that pandas and R write.
    kept = [index for index, name in enumerate(names) if name != label and (name or index)]
    vectors, labels = [], []
    for line, row in rows if titled else chain([(first_line, first)], rows):
        if len(row) != len(names):
            raise ValueError(f"{path}, line {line} has {len(row)} cells, but the first row has {len(names)}")
        vectors.append(np.array([_number(row[index]) for index in kept]))
        if not np.isfinite(vectors[-1]).all():
            bad = kept[np.isfinite(vectors[-1]).argmin()]
            raise ValueError(
                f"{path}, line {line}, column {names[bad]!r}: {row[bad]!r} is not a number like 1234.5; "
                "if the column holds classes, name it with --labels"
            )
        if label is not None:
            labels.append(row[names.index(label)])
            if not labels[-1]:
                raise ValueError(f"{path}, line {line} has no label")
    kind = int if all(name.isdecimal() for name in labels) else str
    return np.array(vectors), np.array(labels, kind), [names[index] for index in kept] if titled else []
