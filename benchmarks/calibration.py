"""Calibration on a small budget, over a range of uses, and on a video latent.

python benchmarks/calibration.py small-budget MODEL... | portable | memory
"""

import resource
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import typer
from torch import Tensor

import diffsamp as ds
from diffsamp.bench.suite.subjects import subjects
from diffsamp.evaluation.metrics import mean_interval
from diffsamp.evaluation.testbed import SEED, Testbed, mean_error
from diffsamp.support.tables import markdown_table, with_interval

app = typer.Typer()


@app.command()
def small_budget(
    models: list[str],
    weights: Path = Path("weights"),
    seeds: int = 5,
    rounds: list[int] = [5, 10],  # noqa: B006
) -> None:
    rows = []
    for name in models:
        subject = subjects(weights)[name]
        testbed = subject.testbed()
        model = subject.load().for_rows(subject.count + torch.arange(256))  # past the test's conditioning
        for steps in rounds:
            peer, auto = mean_error(testbed.peers(steps)[0]), mean_error(testbed.ours("auto", steps=steps))
            plans = [
                ds.calibrate(model, steps, budget=1500, seed=seed, progress=False) for seed in range(seeds)
            ]
            found = [mean_error(testbed.ours("plan", plan=plan.unchecked())) for plan in plans]
            inside = sum(
                p.report["error_low"] <= e <= p.report["error_high"]
                for p, e in zip(plans, found, strict=True)
            )
            ratios = geometric_mean(found) / peer, geometric_mean(found) / auto, max(found) / auto
            rows.append([name, steps, *(f"{ratio:.2f}" for ratio in ratios), f"{inside} of {seeds}"])
    print(
        markdown_table(
            ["Model", "Calls", "÷ best peer", "÷ auto", "Worst ÷ auto", "Inside the interval"], rows
        )
    )


@app.command()
def portable(rounds: int = 5, count: int = 100, sizes: bool = True) -> None:
    """The transformer between guidance 1.5 and 5, and the CIFAR-10 UNet between 16 and 32 pixels."""
    known, rows = subjects(Path("weights")), []
    cases: list[tuple[str, str, dict[str, Any], int | None]] = [
        ("Guidance 3", "transformer", {"guidance": [1.5, 5]}, None)
    ]
    cases += [("24×24 pixels", "cifar10", {"sizes": [(16, 16), (32, 32)]}, 1500)] * sizes
    for name, subject, ranges, budget in cases:
        model = known[subject].load()
        model.shape, model.replayable = (3, 24, 24) if "sizes" in ranges else model.shape, True
        testbed = Testbed(model, count // 12 if "sizes" in ranges else count, SEED, 20)
        fit = partial(ds.calibrate, model, rounds, budget=budget, img2img=False, progress=False)
        wide, there = fit(**ranges).unchecked(), fit().unchecked()
        pairs = (
            (wide.without_heads(), there.without_heads()),
            (wide, there),
            (wide, ds.make_plan(model.schedule, steps=rounds)),
        )
        found = ([testbed.ours("", plan=plan).errors for plan in pair] for pair in pairs)
        rows.append([name, *(with_interval(mean_interval(ours, theirs), 2) for ours, theirs in found)])
    print(markdown_table(["Use", "÷ a plan fitted there, without heads", "With heads", "÷ auto"], rows))


@app.command()
def memory(rounds: int = 10) -> None:
    def free(x: Tensor, time: Tensor) -> Tensor:
        return torch.tanh(x)

    began = time.perf_counter()
    ds.calibrate(ds.wrap(free, ds.NoiseSchedule.flow(), "sample", shape=(16, 21, 60, 104)), rounds, trials=2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{peak:.1f} GB at most, in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    app()
