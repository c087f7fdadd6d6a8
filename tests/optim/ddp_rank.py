"""One rank of the DDP test, apart from it so that the ranks need not import Lightning."""

import torch
import torch.distributed as dist

from diffsamp.optim import msgd_mean
from optim.toy import batches, flat, fresh, losses


def run_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    results = []
    for edges in (0, 8, 16, 24, 32), (0, 3, 16, 22, 32):
        model, optimizer = fresh(accumulate=2)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for batch in batches():
            optimizer.zero_grad()
            for chunk in rank, rank + 2:
                start, end = edges[chunk : chunk + 2]
                place = {} if edges[1] == 8 else {"n": 32, "offset": start}
                loss = msgd_mean(losses(parallel, batch[start:end]), optimizer, **place)
                (loss * (end - start) / 16).backward()
            optimizer.step()
        results.append(flat(model))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
