"""Sampling uses a network's eval mode, and leaves it in the mode that it was in."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from diffsamp.models.snapshot import Snapshot

_lock = threading.Lock()
_borrowers: Counter[nn.Module] = Counter()  # runs that hold a training module in eval mode


def outermost_modules(roots: Iterable[Any]) -> list[nn.Module]:
    """Those that `roots` are or refer to."""
    roots = list(roots)
    if all(isinstance(root, nn.Module) for root in roots):
        return roots
    return list(Snapshot(roots, within_modules=False).modules)


def _modules(roots: Iterable[Any]) -> Iterator[nn.Module]:
    waiting: list[Any] = outermost_modules(roots)
    while waiting:
        module = waiting.pop()
        if module is not None:
            yield module
            waiting += module._modules.values()


@contextmanager
def evaluating(roots: Iterable[Any]) -> Iterator[None]:
    """For the modules that `roots` are or refer to. Only their flags change, since `eval` may do more."""
    with _lock:
        borrowed = {module for module in _modules(roots) if module.training or module in _borrowers}
        _borrowers.update(borrowed)
        for module in borrowed:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            _borrowers.subtract(borrowed)
            for module in borrowed:
                if not _borrowers[module]:
                    module.training = True
                    del _borrowers[module]


def in_eval_mode(networks: list[nn.Module], compute: Callable[[], Tensor]) -> Tensor:
    """`evaluating`, for a call that may be traced, or too short to pay for a look at every layer."""
    if not torch.compiler.is_compiling():
        if not (_borrowers or any(network.training for network in networks)):
            return compute()
        with evaluating(networks):
            return compute()
    training = [module for network in networks for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        return compute()
    finally:
        for module in training:
            module.training = True
