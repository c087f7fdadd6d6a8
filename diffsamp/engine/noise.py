"""One batch's fresh noise along a plan's path. On a CPU, where draws are dear, none is made twice."""

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding
from diffsamp.plans.path import mixed_noise
from diffsamp.support.memo import is_tracing
from diffsamp_kernels.random import normal, split

WORTH_KEEPING = 2**12  # numbers in a draw; for fewer, launches cost more


class PathNoise:
    def __init__(self, binding: Binding, keys: Tensor, size: int):
        assert binding.plan.path is not None
        self._path, self._table, self._keys, self._size = (
            binding.plan.path,
            binding.path(keys.device),
            keys,
            size,
        )
        self._keeps = keys.is_cpu and not is_tracing() and keys.shape[0] * size >= WORTH_KEEPING
        self._draws: dict[int, Tensor] = {}  # of the latest round, which shares about half with the next
        self._rounds: dict[int, Tensor] = {}

    def of_round(self, index: int) -> Tensor:
        """(sample, size)."""
        counters, weights = (part[index, : self._path.lengths[index]] for part in self._table)
        if not self._keeps:
            return mixed_noise(self._keys, counters, weights, self._size)
        known, self._draws = self._draws, {}
        total = self._keys.new_zeros(len(self._keys), self._size, dtype=torch.float32)
        for counter, weight in zip(counters.tolist(), weights.tolist(), strict=True):
            draw = known[counter] if counter in known else normal(split(self._keys, counter), self._size)
            total.add_(self._draws.setdefault(counter, draw), alpha=weight)
        return total

    def of_window(self, index: Tensor) -> Tensor:
        """(node, sample, size), for each sample's own rounds `index`."""
        index = index.clamp(max=self._path.rounds - 1)
        wanted, places = index.unique(return_inverse=True) if self._keeps else (None, None)
        if wanted is None or len(wanted) > 2 * len(index):  # the samples have drifted far apart
            return mixed_noise(self._keys, self._table[0][index], self._table[1][index], self._size)
        known = self._rounds
        self._rounds = {
            each: known[each] if each in known else self.of_round(each) for each in wanted.tolist()
        }
        return torch.stack(list(self._rounds.values()))[places, torch.arange(index.shape[1], device="cpu")]
