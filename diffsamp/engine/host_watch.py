"""Finds out, by a real run, whether some work can be captured. A failed capture cannot be undone."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = (aten.index, aten.index_put, aten.index_put_)  # they wait only for a mask


class HostWatch(TorchDispatchMode):
    """Notes any operation that takes a value from the host, or makes the host wait for one."""

    used_the_host = False
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        operation = getattr(function, "overloadpacket", None)
        tensors = tree_leaves((args, kwargs, result if operation is aten._to_copy else None))
        if operation in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = operation in (aten.lift_fresh, aten._linalg_check_errors) or not WAITING.isdisjoint(
                getattr(function, "tags", ())
            )
        self.used_the_host |= waits or any(isinstance(each, Tensor) and each.is_cpu for each in tensors)
        return result
