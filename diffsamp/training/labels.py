"""Class names, and which spellings of them are the same."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

MOST_CLASSES = 10_000


def composed(name: str) -> str:
    """macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """`name` without the differences that are usually slips: case, spacing, width, a final . or .0."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return re.sub(r"\.0*$", "", " ".join(words))


def look_alikes(names: Iterable[str]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for name in dict.fromkeys(names):
        if (other := seen.setdefault(folded(name), name)) != name:
            return other, name
    return None


def classes_of(labels: np.ndarray, count: int) -> tuple[tuple[str, ...], np.ndarray]:
    """The sorted class names, and each sample's index among them."""
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"{count:,} samples need one label each, but the labels have shape {labels.shape}")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise ValueError("labels must be whole numbers or names, but some are fractions or NaN")
        labels = labels.astype(np.int64)
    names, indices = np.unique(labels.ravel(), return_inverse=True)
    if names.dtype.kind in "UO" and isinstance(names[0], str):
        names, merged = np.unique([composed(name) for name in names], return_inverse=True)
        indices = merged[indices]
    if len(names) > MOST_CLASSES:
        raise ValueError(f"the labels name {len(names):,} classes; the most is {MOST_CLASSES:,}")
    return tuple(names.astype(str).tolist()), indices.astype(np.int64)
