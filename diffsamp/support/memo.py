"""A cache that belongs to one object, and so goes when that does."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

Value = TypeVar("Value")

_storing = threading.Lock()


def is_tracing() -> bool:
    """Whether tensors made now may be a compiler's or a transform's stand-ins for real ones."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


class Memo:
    """Keeps the latest `most` values. They are ordinary tensors, usable in any autograd mode."""

    __slots__ = ("_most", "_values")

    def __init__(self, most: int = 16):
        self._most = most
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self._values.get(key)
        if value is not None:
            return value
        if is_tracing():
            return make()
        with torch.inference_mode(False), torch.no_grad():
            value = make()
        with _storing:
            value = self._values.setdefault(key, value)
            if len(self._values) > self._most:
                del self._values[next(iter(self._values))]
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy starts empty."""
        return Memo, (self._most,)
