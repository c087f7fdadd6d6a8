"""`diffsamp bench quality`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from diffsamp.bench import accuracy
from diffsamp.bench import quality as benchmark
from diffsamp.cli.bench_accuracy import Methods, Noisy, Plans, Steps, checked_plans
from diffsamp.cli.options import Device, Guidance, Labels, ModelName, Overwrite, open_model, shows_progress
from diffsamp.evaluation.testbed import SEED, Testbed
from diffsamp.jobs.ownership import reserved
from diffsamp.support.files import write_text


def quality(
    context: typer.Context,
    model: ModelName,
    steps: Steps = [5, 10, 20],  # noqa: B006
    method: Methods = ["auto"],  # noqa: B006
    plan: Plans = None,
    count: Annotated[int, typer.Option(help="Test samples.")] = 512,
    noisy: Noisy = False,
    seed: int = SEED,
    out: Annotated[Path, typer.Option(help="A folder for the table and JSON.")] = Path("out/quality"),
    overwrite: Overwrite = False,
    device: Device = None,
    label: Labels = None,
    guidance: Guidance = None,
) -> None:
    """Measure each sampler's distance from the distribution of the converged samples, beside the peers."""
    target = open_model(model, device, label, guidance)
    plans = checked_plans(target, plan, method, steps)
    paths = [out / "quality.json", out / "quality.md"]
    context.with_resource(reserved(paths, "`diffsamp bench quality`", overwrite))
    testbed, lengths = (
        Testbed(target, count, seed, noisy=noisy),
        sorted({*steps, *(each.rounds for each in plans.values())}),
    )
    entries = accuracy.compare(testbed, lengths, method, plans, progress=shows_progress())
    records = benchmark.distances(testbed, sorted(entries, key=lambda entry: entry.rounds))
    text, results = (
        benchmark.table(records),
        {"model": model, "samples": count, "seed": seed, "results": records},
    )
    write_text(paths[0], json.dumps(results, indent=1) + "\n")
    write_text(paths[1], text + "\n")
    print(f"{text}\n\nWrote the results to {out}.")
