"""One model call, shared out among the ranks of a process group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from diffsamp.models.conditioning import Conditioning, select


@contextmanager
def contact() -> Iterator[None]:
    """Name the cause of a failed exchange."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"rank {dist.get_rank()} lost contact with another, which failed or passed the timeout ({error})"
        ) from error


def exchange_device(backends: str, device: torch.device) -> torch.device:
    """Where a group with `backends`, such as "cuda:nccl", can exchange a tensor that is on `device`."""
    served = [pair.split(":")[0] for pair in backends.split(",")]
    return device if device.type in served else torch.device(served[0])


def gathered(part: Tensor, group: "dist.ProcessGroup | None" = None) -> list[Tensor]:
    """Every rank's `part`. All have one shape."""
    sent = part.to(exchange_device(dist.get_backend_config(group), part.device)).contiguous()
    parts = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    with contact():
        dist.all_gather(parts, sent, group)
    return [each.to(part.device) for each in parts]


def shared_call(
    call: Callable[[Tensor, Tensor, Conditioning], Tensor],
    group: "dist.ProcessGroup",
    x: Tensor,
    time: Tensor,
    conditioning: Conditioning,
) -> Tensor:
    """Each rank evaluates its share of the rows, and all get every output."""
    share = -(-len(x) // group.size())
    # Spare places repeat the last row, so that the shares have one shape.
    rows = (torch.arange(share, device=x.device) + group.rank() * share).clamp(max=len(x) - 1)
    return torch.cat(gathered(call(x[rows], time[rows], select(conditioning, rows)), group))[: len(x)]
