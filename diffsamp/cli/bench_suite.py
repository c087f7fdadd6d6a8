"""`diffsamp bench suite`."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from tqdm.auto import tqdm

from diffsamp.bench.suite import calibrated, report
from diffsamp.bench.suite.scores import CALLS, score
from diffsamp.bench.suite.subjects import RESERVED, Subject, subjects
from diffsamp.bench.suite.transformer import DEBIAN_FOLDER
from diffsamp.cli.options import Device, Guidance, Labels, Overwrite, check_device, open_model, shows_progress
from diffsamp.evaluation.machine import describe_machine
from diffsamp.evaluation.testbed import SEED
from diffsamp.jobs.ownership import reserved
from diffsamp.support.devices import default_device
from diffsamp.support.files import write_text

Models = Annotated[
    list[str] | None,
    typer.Argument(
        help="Names in the suite, or your own models' folders or hub names. By default the suite."
    ),
]


def suite(
    context: typer.Context,
    models: Models = None,
    weights: Annotated[Path, typer.Option(help="A folder with the outside networks.")] = Path("weights"),
    fashion: Annotated[Path, typer.Option(help="A folder with Fashion-MNIST's .gz files.")] = DEBIAN_FOLDER,
    add: Annotated[list[str] | None, typer.Option(help="A model to run after the rest; repeatable.")] = None,
    reserve: Annotated[bool, typer.Option(help="Leave out the networks kept for a last check.")] = True,
    steps: Annotated[list[int], typer.Option(min=1, help="Model calls; repeatable.")] = list(CALLS),  # noqa: B006
    count: Annotated[int | None, typer.Option(min=2, help="Test samples; each model has a default.")] = None,
    distances: Annotated[bool, typer.Option(help="Also compare distributions; pictures need DINOv2.")] = True,
    calibrate: Annotated[bool, typer.Option(help="Score calibrated plans in place of auto.")] = False,
    budget: Annotated[int | None, typer.Option(help="Of each calibration.")] = None,
    backpropagate: Annotated[bool, typer.Option(help="Also train a solver at each plan's cost.")] = True,
    seed: int = SEED,
    out: Annotated[Path, typer.Option(help="A folder for the table, JSON and plot.")] = Path("out/suite"),
    overwrite: Overwrite = False,
    device: Device = None,
    label: Labels = None,
    guidance: Guidance = None,
) -> None:
    """Score auto against the best peer, on trained networks of many kinds and on exact targets."""
    check_device(device)
    known = subjects(weights, fashion)
    usual = [name for name, subject in known.items() if not (reserve and subject.group == RESERVED)]
    named, chosen = [*(models or ()), *(add or ())], []
    for name in dict.fromkeys(named if models else usual + named):
        if name not in known:  # opened now, so that a wrong name is refused before hours are spent
            chosen.append(Subject(name, partial(open_model(name, device, label, guidance).on, device)))
        elif (needed := known[name].needs) is None or needed.exists():
            chosen.append(known[name])
        elif name in named:
            raise FileNotFoundError(f"{name} needs '{needed}'; docs/accuracy.md says where to get it")
        else:
            print(f"Leaving out {name}, which needs '{needed}'.", file=sys.stderr)
    paths = [out / f"suite.{suffix}" for suffix in ("json", "md", "png")]
    context.with_resource(reserved(paths, "`diffsamp bench suite`", overwrite))

    scorer = (
        partial(calibrated.score_plans, budget=budget, backpropagate=backpropagate) if calibrate else score
    )
    cells, calls = [], sorted(set(steps))
    for subject in (bar := tqdm(chosen, leave=False, disable=not shows_progress())):
        bar.set_description(subject.name)
        cells += scorer(subject, calls, count=count, distances=distances, seed=seed, device=device)
    machine, text = (
        describe_machine(torch.device(device or default_device())),
        (calibrated if calibrate else report).table(cells),
    )
    write_text(paths[0], json.dumps({"seed": seed, "machine": machine, "cells": cells}, indent=1) + "\n")
    write_text(paths[1], text + "\n")
    report.plot(cells, paths[2], "the plan" if calibrate else "auto")
    print(f"{text}\n\nWrote the results to {out}.")
