"""Sampling on many devices and machines, through torch.distributed.

Ranks form teams. Chunks of samples are dealt out to the teams, and a team's ranks share the rows of
each model call. Every rank must make the same calls, with the same arguments.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from diffsamp.engine.ranks import contact, gathered
from diffsamp.models.base import Model
from diffsamp.sampling.request import Request, pieces
from diffsamp.sampling.results import Result, joined
from diffsamp.sampling.sampler import Callback, Sampler
from diffsamp.support.devices import HOST, default_device
from diffsamp.support.errors import check_integer, check_positive
from diffsamp_kernels.random import signed

TIMEOUT = 600.0  # seconds that a rank waits for the others


def rank_and_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


@contextmanager
def launched(device: str | None = None, timeout: float = TIMEOUT) -> Iterator[None]:
    """Join the other ranks that torchrun started, if any, and make this rank's GPU the current one."""
    limit = timedelta(seconds=check_positive("timeout", timeout))
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    chosen = default_device() if device is None else torch.device(device)
    if chosen.type == "cuda":
        local, present = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        if chosen.index is not None or local >= present:
            raise ValueError(f"each rank takes its own GPU: name none, and start at most {present} a machine")
        torch.cuda.set_device(local)
    dist.init_process_group("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo", timeout=limit)
    yield
    _leave()  # not after an error: it could wait for a dead rank


def _leave() -> None:
    """PyTorch 2.7 holds the GIL while it joins Gloo's threads, and hangs if one has tensors left to free.

    A barrier takes those over from them, so it must outlive the group.
    """
    assert dist.group.WORLD is not None
    with contact():
        barrier = dist.group.WORLD._get_backend(HOST).barrier()  # type: ignore[attr-defined]
        barrier.wait()
    dist.destroy_process_group()


def from_first_rank(numbers: Sequence[int]) -> list[int]:
    """Rank 0's `numbers`, on every rank."""
    if rank_and_size()[1] == 1:
        return list(numbers)
    length = int(gathered(torch.tensor([len(numbers)]))[0])
    values = torch.tensor([*numbers, *[0] * length][:length], dtype=torch.int64)
    return gathered(values)[0].tolist() if length else []


@lru_cache(maxsize=8)
def _team_group(world: "dist.ProcessGroup", team: int, timeout: float) -> "dist.ProcessGroup":
    with contact():
        return dist.new_subgroups(team, world, timedelta(seconds=timeout))[0]


class DistributedSampler(Sampler):
    """A `Sampler` whose chunks are made by all ranks, and yielded on each. Alone, it is a `Sampler`.

    Args:
        team: ranks that share each round. By default 1, or with fewer samples than ranks, as many as
            the round's processors can use.
        timeout: seconds that a rank waits for its team.
    """

    def __init__(self, model: Model, *, team: int | None = None, timeout: float = TIMEOUT, **settings: Any):
        super().__init__(model, **settings)
        self.team, self.timeout = team, check_positive("timeout", timeout)
        ranks = rank_and_size()[1]
        if team is not None and ranks % check_integer("team", team):
            raise ValueError(f"team must divide the number of ranks, {ranks}; got {team}")
        if self.measures and (team or 1) > 1:
            raise ValueError("processors='auto' measures one device; give a team a number of processors")

    def _share_out(self, request: Request, progress: bool, callback: Callback | None) -> Iterator[Result]:
        rank, ranks = rank_and_size()
        if ranks == 1:
            yield from super()._share_out(request, progress, callback)
            return
        noise, each, device, total = request.noise, request.each, request.device, sum(map(len, request.parts))
        if not total:
            return
        # Ranks may have drawn different seeds, and may have different memory free.
        if noise is None and request.seed is not None:
            (agreed,) = from_first_rank([signed(request.seed)])
            request.seed = request.seed if agreed == signed(request.seed) else agreed
        seed, rows = request.seed, int(min(gathered(torch.tensor([self._rows(request)]))))
        divisors = [size for size in range(1, min(ranks, self.nodes) + 1) if ranks % size == 0]
        team = self.team or next((size for size in divisors if size * total >= ranks), divisors[-1])
        teams = ranks // team
        self.group = _team_group(dist.group.WORLD, team, self.timeout) if team > 1 else None
        size = min(self._chunk_size(request, rows), -(-total // teams))
        dealt = list(pieces(request.parts, size))
        own = self._draw(request, dealt[rank // team :: teams], size, rows, progress and rank == 0, callback)
        dtype = torch.float32 if noise is None else torch.promote_types(noise.dtype, torch.float32)
        for first in range(0, len(dealt), teams):
            # Decoding decides the number type, which a rank without a chunk must match too.
            samples = self.model.decode(torch.zeros(size, *each, dtype=dtype, device=device))
            facts = [0, 0, 0, 0]
            for result in islice(own, 1):
                samples[: len(result.samples)] = result.samples
                facts = [result.rounds, result.evaluations, result.converged, result.processors]
            found = (gathered(part)[::team] for part in (samples, torch.tensor(facts)))
            for piece, samples, numbers in zip(dealt[first : first + teams], *found, strict=False):
                rounds, evaluations, converged, processors = numbers.tolist()
                yield Result(samples[: len(piece)], rounds, evaluations, bool(converged), seed, processors)


def sample(
    model: Model,
    shape: Sequence[int] | None = None,
    *,
    count: int | None = None,
    noise: Tensor | None = None,
    seed: int | None = None,
    first: int = 0,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """`diffsamp.sample` on all ranks together. Each gets the whole result. See `DistributedSampler`."""
    sampler = DistributedSampler(model, **settings)
    return joined(sampler.chunks(shape, count=count, noise=noise, seed=seed, first=first, progress=progress))
