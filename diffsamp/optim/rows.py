"""Settings that are one number for all rows of a batch, or one number a row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diffsamp.support.devices import upload

PerRow = float | Sequence[float] | np.ndarray | Tensor
Seeds = int | Sequence[int] | np.ndarray | Tensor


def on_host(values: PerRow) -> np.ndarray:
    return np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float64)


def checked(name: str, values: PerRow, rows: int) -> np.ndarray:
    """`values` on the host, provided that they are non-negative and fit `rows` rows."""
    array = on_host(values)
    if array.shape not in ((), (rows,)):
        raise ValueError(f"{name} must be one number or {rows} numbers, but has shape {array.shape}")
    if not (array >= 0).all():
        raise ValueError(f"{name} must not be negative or NaN, but is {values}")
    return array


def column(values: PerRow, like: Tensor) -> Tensor:
    """`values`, shaped to scale the rows of `like`, copied to its device without waiting for it."""
    host = torch.as_tensor(values, dtype=like.dtype)
    return upload(host.reshape(host.shape + (1,) * (like.ndim - 1) * host.ndim), like.device)
