"""Tells whether a network is still the one that a graph captured.

A replay skips Python. It reads each tensor where that was at capture, so edits in place reach it. A new
weight, buffer, hook or attribute, such as a LoRA's scale, does not.
"""

import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

MOST_ITEMS = 4096  # a larger list or dictionary is data, such as a vocabulary, and only its length counts
MOST_DEPTH = 4  # of objects below a module or a root
PLAIN = (bool, int, float, str, type(None))


class Snapshot:
    """All that can be reached from `roots` through attributes, containers, closures and globals."""

    def __init__(self, roots: Iterable[Any], within_modules: bool = True):
        self.modules: list[Any] = []  # those that were met and not entered
        self._roots = list(roots)
        self._collections: list[Any] = []  # live: each shows the present contents of one container
        self._sized: list[Any] = []  # empty or large containers
        self._cells: list[CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._tensors: list[Tensor] = []
        seen, waiting = set(), [(root, 0) for root in self._roots]
        while waiting:
            value, depth = waiting.pop()
            depth = 0 if isinstance(value, nn.Module) else depth
            if not isinstance(value, PLAIN) and id(value) not in seen and depth <= MOST_DEPTH:
                seen.add(id(value))
                if isinstance(value, nn.Module) and not within_modules:
                    self.modules.append(value)
                    continue
                waiting += [(child, depth + 1) for child in self._follow(value)]
        self._scalars = [tensor for tensor in self._tensors if tensor.is_cpu and not tensor.ndim]
        self._values, self._facts = list(self._present_values()), self._present_facts()

    def _follow(self, value: Any) -> Iterable[Any]:
        """Note what to watch in `value`, and return what it holds."""
        if isinstance(value, Tensor):
            with suppress(RuntimeError):  # a sparse or wrapped tensor has no address
                value.data_ptr()
                self._tensors.append(value)
            return ()
        if isinstance(value, tuple):
            return value
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, FunctionType):
            cells = [cell for cell in value.__closure__ or () if _is_filled(cell)]
            names = [name for name in value.__code__.co_names if name in value.__globals__]
            self._cells += cells
            self._globals += [(value.__globals__, name) for name in names]
            return (
                value.__defaults__,
                *(cell.cell_contents for cell in cells),
                *map(value.__globals__.get, names),
            )
        if not isinstance(value, dict | list | set):
            value = None if isinstance(value, type | ModuleType) else getattr(value, "__dict__", None)
        if value is None:
            return ()
        items = value.values() if isinstance(value, dict) else value
        watched = bool(items) and len(items) <= MOST_ITEMS
        (self._collections if watched else self._sized).append(items)
        return list(items) if watched else ()

    def _present_values(self) -> Iterator[Any]:
        contents = (cell.cell_contents for cell in self._cells)
        return chain(*self._collections, contents, (names.get(name) for names, name in self._globals))

    def _present_facts(self) -> list[Any]:
        tensors = self._tensors
        places = map(operator.methodcaller("data_ptr"), tensors), map(operator.attrgetter("dtype"), tensors)
        return [*chain(*places), *map(len, self._sized), *(scalar.item() for scalar in self._scalars)]

    def holds(self, roots: Iterable[Any]) -> bool:
        now, then = [*roots, *self._present_values()], self._roots + self._values
        if len(now) != len(then) or self._present_facts() != self._facts:
            return False
        return all(map(operator.is_, now, then)) or all(map(_same, now, then))


def _same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, PLAIN) and now == then)


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not cell
    return False
