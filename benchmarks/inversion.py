"""Error of inverting data and sampling it again, beside diffusers' inverse schedulers and their samplers.

python benchmarks/inversion.py transformer cifar10
"""

from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

import diffsamp as ds
from diffsamp.bench.suite import transformer
from diffsamp.bench.suite.subjects import subjects
from diffsamp.evaluation.metrics import errors, mean_interval
from diffsamp.evaluation.peers import NoisePredictor, make_scheduler, training_levels
from diffsamp.support.tables import markdown_table, with_interval

DPM = "DPMSolverMultistepInverseScheduler", "DPMSolverMultistepScheduler"
PEERS: dict[str, tuple[tuple[str, str], dict[str, Any]]] = {
    **{
        f"DDIM {spacing}": (
            ("DDIMInverseScheduler", "DDIMScheduler"),
            {"clip_sample": False, "timestep_spacing": spacing},
        )
        for spacing in ("leading", "trailing")
    },
    **{
        f"DPM-Solver++-{order} {grid}": (DPM, {"solver_order": order, "use_karras_sigmas": grid == "karras"})
        for order in (2, 3)
        for grid in ("time", "karras")
    },
}


@torch.no_grad()
def round_trip(
    names: tuple[str, str], options: dict[str, Any], model: ds.Model, x: Tensor, steps: int
) -> Tensor:
    for name in names:
        scheduler = make_scheduler(name, model.schedule, **options)
        scheduler.set_timesteps(steps)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)  # repeated timesteps would mislead its search
        levels = getattr(scheduler, "sigmas", None)
        levels = (
            torch.tensor(training_levels(model.schedule))[scheduler.timesteps] if levels is None else levels
        )
        predict = NoisePredictor(model, levels, x, {"graph": False})
        for index, timestep in enumerate(scheduler.timesteps):
            x = scheduler.step(predict(x[None], index)[0], timestep, x, return_dict=False)[0]
    return x


def pictures(name: str, count: int) -> tuple[ds.Model, Tensor]:
    """Fashion-MNIST's labelled test images, or else the model's own samples: CIFAR-10's in 8 bits."""
    subject = subjects(Path("weights"))[name]
    if name != "transformer":
        testbed = subject.testbed(count)
        saved = (testbed.reference.clamp(-1, 1) * 127.5 + 127.5).round() / 127.5 - 1
        return testbed.model, saved if name == "cifar10" else testbed.reference
    data, labels = (part[:count] for part in transformer.read_set(transformer.DEBIAN_FOLDER, "t10k"))
    return transformer.transformer().conditioned({"label": labels}), data / 127.5 - 1


def main(models: list[str], count: int = 8, steps: list[int] = [5, 10, 20]) -> None:  # noqa: B006
    rows = []
    for name in models:
        model, data = pictures(name, count)
        for calls in steps:
            noise = ds.invert(model, data, steps=calls).samples
            ours = errors(ds.sample(model, noise=noise, steps=calls).samples, data)
            found = {
                peer: errors(round_trip(*how, model, data, calls), data).nan_to_num(1e9)
                for peer, how in PEERS.items()
            }
            best = min(found, key=lambda peer: found[peer].mean())
            ratio = with_interval(mean_interval(ours, found[best]), 2)
            rows.append([name, calls, f"{ours.mean():.3g}", best, f"{found[best].mean():.3g}", ratio])
    print(markdown_table(["Model", "Calls each way", "Ours", "Best pair", "Its error", "Ratio"], rows))


if __name__ == "__main__":
    typer.run(main)
