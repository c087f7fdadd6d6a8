"""Vectors from a CSV file."""

import csv
import math
from pathlib import Path

import numpy as np


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def read_table(path: Path, label: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The rows of numbers, the column `label`, and the other columns' names where there is a header."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    top = next((line for line in lines if line.strip()), "")
    reader = csv.reader(
        lines, delimiter=next((mark for mark in "\t;" if mark in top), ","), skipinitialspace=True
    )
    rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
    first = next(rows, [])
    counting = [str(index) for index in range(len(first))]  # the header of a frame without names
    titled = first == counting or any(cell and math.isnan(_number(cell)) for cell in first)
    names = first if titled else [str(index + 1) for index in range(len(first))]
    if label is not None and (not titled or names.count(label) != 1):
        raise ValueError(f"{path} needs one column named {label!r}, but its first row is {first[:12]}")
    # A first column without a name holds the row numbers that pandas and R write.
    kept = [index for index, name in enumerate(names) if name != label and (name or index)]
    vectors, labels = [], []

    def take(row: list[str]) -> None:
        place = f"{path}, line {reader.line_num}"
        if len(row) != len(names):
            raise ValueError(f"{place} has {len(row)} cells, but the first row has {len(names)}")
        vector = np.array([_number(row[index]) for index in kept])
        if not np.isfinite(vector).all():
            bad = kept[np.isfinite(vector).argmin()]
            raise ValueError(
                f"{place}, column {names[bad]!r}: {row[bad]!r} is not a number like 1234.5; "
                "if the column holds classes, name it with --labels"
            )
        vectors.append(vector)
        if label is not None:
            labels.append(row[names.index(label)])
            if not labels[-1]:
                raise ValueError(f"{place} has no label")

    if not titled:
        take(first)
    for row in rows:
        take(row)
    numeric = all(label.isdecimal() for label in labels)
    return (
        np.array(vectors),
        np.array(labels, int if numeric else str),
        [names[index] for index in kept] if titled else [],
    )
