"""Numbers as tables spell them: 1234.5, 1,234.5, 1234,5, 1.234,5 or 1 234,5."""

import math
import re

import numpy as np

_SIGNS = str.maketrans("−－＋．，", "--+.,")
_SPACES = " \u00a0\u202f'’"
_SPELLINGS = {
    decimal: (
        re.compile(
            rf"[-+]?(([1-9]\d{{0,2}}([{grouping}]\d{{3}})+|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
        ),
        str.maketrans({**dict.fromkeys(grouping), decimal: "."}),
    )
    for decimal, grouping in {".": "," + _SPACES, ",": "." + _SPACES}.items()
}
DECIMALS = tuple(_SPELLINGS)


def number(cell: str, decimal: str) -> float:
    """NaN if `cell` is no number with this decimal mark."""
    (pattern, to_plain), cell = _SPELLINGS[decimal], cell.strip().translate(_SIGNS)
    return float(cell.translate(to_plain)) if pattern.fullmatch(cell) else math.nan


def numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    return np.vectorize(number, [float], excluded={1})(cells, decimal)


def is_number(cell: str) -> bool:
    return any(not math.isnan(number(cell, decimal)) for decimal in DECIMALS)
