"""One model call, shared out among the ranks of a process group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from diffsamp.models.conditioning import Conditioning, select

Call = Callable[[Tensor, Tensor, Conditioning], Tensor]


@contextmanager
def contact() -> Iterator[None]:
    """Name the cause of a failed exchange."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"rank {dist.get_rank()} lost contact with another, which failed or passed the timeout ({error})"
        ) from error


def gathered(part: Tensor, group: "dist.ProcessGroup | None" = None) -> list[Tensor]:
    """Every rank's `part`. All have one shape."""
    parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(group))]
    with contact():
        dist.all_gather(parts, part.contiguous(), group)
    return parts


def shared_call(
    call: Call, group: "dist.ProcessGroup", x: Tensor, time: Tensor, conditioning: Conditioning
) -> Tensor:
    """Each rank evaluates its share of the rows, and all get every output."""
    share = -(-len(x) // group.size())
    # Spare places repeat the last row, so that the shares have one shape.
    rows = (torch.arange(share, device=x.device) + group.rank() * share).clamp(max=len(x) - 1)
    return torch.cat(gathered(call(x[rows], time[rows], select(conditioning, rows)), group))[: len(x)]
