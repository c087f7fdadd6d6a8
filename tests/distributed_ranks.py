"""What the ranks of test_distributed.py run. They meet through a file, and talk on the loopback device."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import diffsamp as ds
from diffsamp import distributed
from diffsamp.cli import main
from diffsamp.jobs import writers
from diffsamp.models.analytic import GaussianMixture
from diffsamp.models.targets import TARGETS
from helpers import SCHEDULES, gaussian_network, recording

NOISE = ds.randn((5, 3), 1).double()
# The settings, then `team`.
CASES = [
    ({"count": 5, "seed": 0}, None),
    ({"count": 5, "seed": 0, "max_rows": 2, "method": "midpoint", "segments": 2, "first": 7}, None),
    ({"noise": NOISE, "processors": 4, "method": "midpoint"}, 2),
    ({"count": 5, "seed": 0, "processors": 3, "tolerance": 0}, 4),
    ({"count": 1, "seed": 0, "processors": 8}, None),
    ({"count": 5}, None),
]


def draw(sample, settings, **extra):
    """The result on a guided model with a condition for each sample, and the rows evaluated here."""
    network, calls = recording(gaussian_network("betas", "epsilon"))
    means = torch.arange(float(settings.get("count", 5)))[:, None]
    guidance = {"conditioning": {"mean": means}, "unconditional": {"mean": torch.ones(1, 1)}, "guidance": 2}
    model = ds.wrap(network, SCHEDULES["betas"], shape=(3,), **guidance)
    return vars(sample(model, device="cpu", **settings, **extra)), sum(len(x) for x, _ in calls)


def run_rank(job, rank, ranks, folder, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, limit = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=limit)
    torch.save(job(rank, *arguments), folder / f"{rank}.pt")


def every_case(rank):
    results = [draw(distributed.sample, settings, team=team) for settings, team in CASES]
    dist.barrier()
    return results


def from_a_folder(rank, folder):
    return distributed.sample(ds.load(folder, device="cpu"), count=3, seed=0, max_rows=1).samples


def killed_in_the_third_chunk(rank, command):
    denoise, calls = GaussianMixture.denoise, iter(range(10))

    def failing(*arguments):
        if next(calls, None) is None and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return denoise(*arguments)

    GaussianMixture.denoise = failing
    return main(command)


def tiny_pictures():
    return ds.Gaussian(torch.zeros(3, 4, 4), 0.2)


def writing_pictures(rank, command, ranks_on_this_machine):
    """The exit code, and how many pictures this rank wrote."""
    os.environ["LOCAL_WORLD_SIZE"], TARGETS["pictures"] = str(ranks_on_this_machine), tiny_pictures
    with mock.patch.object(writers, "grid_image", wraps=writers.grid_image) as drawn:
        return main(command), drawn.call_count


def stalled(rank):
    model = ds.wrap(lambda x, t: time.sleep(3 * rank) or x, SCHEDULES["betas"])
    try:
        distributed.sample(model, (1, 2), processors=2, timeout=1.5, device="cpu")
    except ConnectionError as error:
        return str(error)
