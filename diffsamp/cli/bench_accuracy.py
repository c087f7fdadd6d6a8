"""`diffsamp bench accuracy`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from diffsamp.bench import accuracy as benchmark
from diffsamp.bench import accuracy_report as report
from diffsamp.cli import pipelines
from diffsamp.cli.options import Device, Guidance, Labels, ModelName, Overwrite, shows_progress
from diffsamp.evaluation.machine import describe_machine
from diffsamp.evaluation.sharpness import sharpness, unit_features
from diffsamp.evaluation.testbed import FINALISTS, SEED, Testbed
from diffsamp.jobs.ownership import reserved
from diffsamp.methods import make_plan
from diffsamp.models.base import Model
from diffsamp.models.network import Network
from diffsamp.plans import Plan, TablePlan
from diffsamp.shipped import shipped_plans
from diffsamp.support.files import write_text
from diffsamp.support.pictures import is_image
from diffsamp.support.tables import markdown_table

Steps = Annotated[list[int], typer.Option(help="Model calls; repeatable.")]
Methods = Annotated[list[str], typer.Option(help="Ours to run; repeatable.")]
Noisy = Annotated[bool, typer.Option(help="Beside the peers with fresh noise, on shared noise paths.")]
Plans = Annotated[list[Path] | None, typer.Option(help="Plan files; by default the shipped ones.")]


def checked_plans(
    model: Model, paths: list[Path] | None, methods: list[str], steps: list[int]
) -> dict[str, TablePlan]:
    """The plans, by name. Whatever can be refused is refused before the references are paid for."""
    # A benchmark is there to measure a plan that may not suit.
    plans = {
        f"plan {path.stem}": Plan.load(path).unchecked() for path in paths or shipped_plans(model).values()
    }
    for each in [*plans.values(), *(make_plan(model.schedule, name, n) for name in methods for n in steps)]:
        each.check_fits(model.schedule, model.shape, model.guidance)
    return plans


def accuracy(
    context: typer.Context,
    model: ModelName,
    steps: Steps = [5, 10, 20, 40],  # noqa: B006
    method: Methods = ["auto", "midpoint"],  # noqa: B006
    plan: Plans = None,
    processors: Annotated[int, typer.Option(help="Also run auto's most steps on this many.")] = 8,
    count: Annotated[int | None, typer.Option(help="Test samples: 64 for a network, else 2,048.")] = None,
    finalists: Annotated[
        int, typer.Option(min=1, help="Peers that run on all of a network's samples.")
    ] = FINALISTS,
    blur: Annotated[
        bool, typer.Option(help="Check plans' spectra and DINOv2 features (a download).")
    ] = False,
    noisy: Noisy = False,
    seed: int = SEED,
    out: Annotated[Path, typer.Option(help="A folder for the table, JSON and plots.")] = Path("out/accuracy"),
    overwrite: Overwrite = False,
    device: Device = None,
    label: Labels = None,
    guidance: Guidance = None,
    prompt: pipelines.Prompts = None,
    prompt_file: pipelines.PromptFile = None,
    negative_prompt: pipelines.NegativePrompt = None,
    size: pipelines.Size = None,
) -> None:
    """Measure error against rounds and evaluations, beside the peers on the same noise."""
    prompts = pipelines.all_prompts(prompt, prompt_file)
    target = pipelines.open_prompted(model, device, label, guidance, prompts, negative_prompt, size)
    pictured = is_image(target.shape or ()) and not prompts  # a pipeline's samples are latents
    plans = checked_plans(target, plan, method, steps)
    if blur and not pictured:
        raise ValueError("--blur needs a model of images")
    names = ["accuracy.json", "accuracy.md", "accuracy.png", *["strip.png"] * pictured]
    context.with_resource(reserved((out / name for name in names), "`diffsamp bench accuracy`", overwrite))

    costly = bool(prompts) or (isinstance(target, Network) and target.replayable)
    testbed = Testbed(target, (64 if costly else 2048) if count is None else count, seed, noisy=noisy)
    lengths = sorted({*steps, *(each.rounds for each in plans.values() if blur)})
    parallel = [(max(steps), processors)] if processors > 1 and not noisy else []
    entries = benchmark.compare(testbed, lengths, method, plans, parallel, finalists, shows_progress())
    records, best = benchmark.summarise(entries), benchmark.best_peers(entries)
    text = report.table(records)
    results: dict[str, Any] = {
        "model": model,
        "labels": label,
        "prompts": prompts or None,
        "guidance": target.guidance,
        "seed": seed,
        "machine": describe_machine(testbed.noise.device),
        "results": records,
    }

    planned = [entry for entry in entries if entry.name in plans and entry.rounds in best]
    if blur:
        wanted = unit_features(testbed.reference)
        shown = {entry.name: entry for entry in planned} | {
            f"best peer at {e.rounds}": best[e.rounds] for e in planned
        }
        results["sharpness"] = {
            name: sharpness(entry.samples, testbed.reference, wanted) for name, entry in shown.items()
        }
        rows = [
            [name, *(f"{value:.4f}" for value in found.values())]
            for name, found in results["sharpness"].items()
        ]
        text += "\n\n" + markdown_table(["Sampler", "Fine energy ÷ converged", "DINOv2 distance"], rows)
    write_text(out / "accuracy.json", json.dumps(results, indent=1) + "\n")
    write_text(out / "accuracy.md", text + "\n")
    report.plot(records, model, out / "accuracy.png")
    if pictured:
        ours = min(
            planned or [entry for entry in entries if not entry.peer and entry.rounds in best],
            key=lambda entry: entry.evaluations,
        )
        report.strip([best[ours.rounds].samples, ours.samples, testbed.reference], out / "strip.png")
    print(f"{text}\n\nWrote the results to {out}.")
