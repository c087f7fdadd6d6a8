"""`diffsamp diagnose`."""

import shlex
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from diffsamp.cli import pipelines
from diffsamp.cli.options import Device, Guidance, Labels, ModelName, Overwrite, shows_progress
from diffsamp.diagnosis import Search, Trial
from diffsamp.evaluation.machine import describe_machine
from diffsamp.evaluation.testbed import SEED, Testbed
from diffsamp.jobs.ownership import reserved
from diffsamp.methods.registry import method_names
from diffsamp.plans import Plan
from diffsamp.shipped import shipped_plans
from diffsamp.support.errors import check_choice, check_positive
from diffsamp.theory import LipschitzEstimate, estimate_lipschitz
from diffsamp.theory.charts import Panel, write_chart


def diagnose(
    context: typer.Context,
    model: ModelName,
    error: Annotated[float, typer.Option(help="Mean RMS distance from the converged samples.")] = 0.01,
    count: Annotated[
        int | None, typer.Option(min=1, help="Samples in the job to time: 16 images or 2,000 vectors.")
    ] = None,
    test_count: Annotated[
        int | None,
        typer.Option(min=8, max=2**16, help="Samples that measure errors: 32 images or 4,096 vectors."),
    ] = None,
    method: Annotated[list[str], typer.Option(help="Methods to try; repeatable.")] = ["auto"],  # noqa: B006
    plan: Annotated[
        list[Path] | None, typer.Option(help="Plan files to try, besides the shipped ones.")
    ] = None,
    processors: Annotated[int, typer.Option(min=1, help="The most noise levels in one call.")] = 16,
    smoothness: Annotated[bool, typer.Option(help="Also measure L, which the advice does not use.")] = True,
    seed: int = SEED,
    out: Annotated[Path, typer.Option(help="A folder for the plot and its data.")] = Path("out/diagnose"),
    overwrite: Overwrite = False,
    device: Device = None,
    label: Labels = None,
    guidance: Guidance = None,
    prompt: pipelines.Prompts = None,
    prompt_file: pipelines.PromptFile = None,
    negative_prompt: pipelines.NegativePrompt = None,
    size: pipelines.Size = None,
) -> None:
    """Measure a model, and print the command that reaches an error soonest on this device."""
    check_positive("error", error)
    for name in method:
        # Fresh noise never nears the converged sample.
        check_choice("method", name, [known for known in method_names() if known not in ("paper", "sde")])
    prompts = pipelines.all_prompts(prompt, prompt_file)
    target = pipelines.open_prompted(model, device, label, guidance, prompts, negative_prompt, size)
    if prompts:  # through its scheduler, a pipeline gives neither gradients nor a call with several timesteps
        smoothness, processors = False, 1
    if target.shape is None:
        raise ValueError(f"'{model}' does not state its sample size")
    shipped = {"shipped plan {}x{}".format(*size): path for size, path in shipped_plans(target).items()}
    own = {f"plan {path}": path for path in plan or ()}
    # A plan that does not suit the model shows as a large error here, and need not end the command.
    plans = {name: Plan.load(path).unchecked() for name, path in (shipped | own).items()}
    for each in plans.values():
        each.check_fits(target.schedule, target.shape, target.guidance)
    outputs = out / "diagnose.png", out / "diagnose.json"
    context.with_resource(reserved(outputs, "`diffsamp diagnose`", overwrite))

    images = len(target.shape) > 1
    test_count = test_count or (32 if images else 4096)
    # Longer jobs repeat one full call's worth of samples.
    timed = min(count or (16 if images else 2000), target.default_rows(target.shape))
    print(f"Solving {test_count:,} test samples to convergence.", flush=True)
    testbed = Testbed(target, test_count, seed)
    search = Search(
        testbed,
        error,
        timed,
        list(dict.fromkeys(method)),
        plans,
        processors,
        device,
        partial(_print_trial, error),
    )
    best = search.quickest()
    panels, command = [_error_panel(search)], None
    if smoothness:
        points, levels = (16, 12) if images else (512, 24)
        estimate = estimate_lipschitz(
            testbed.model,
            data=testbed.reference[:points],
            levels=levels,
            seed=seed,
            progress=shows_progress(),
        )
        print(estimate)
        panels.insert(0, _smoothness_panel(estimate))
    if best is not None:
        # Given only its steps and processors, `sample` takes a shipped plan.
        chosen = {"plan": own.get(best.name)} if best.name in plans else {"method": best.name}
        job: dict[str, object] = {"count": count, "device": device, "label": label, "guidance": guidance}
        job |= {
            "prompt": prompt,
            "prompt-file": prompt_file,
            "negative-prompt": negative_prompt,
            "size": size,
        }
        width = None if prompts else best.processors
        command = _sample_command(model, **chosen, steps=best.steps, processors=width, **job)
    machine = describe_machine(torch.device(device or testbed.noise.device))
    facts = {"model": model, "error": error, "seed": seed, "test_count": test_count, "timed_count": timed}
    write_chart(
        panels,
        out / "diagnose.png",
        **facts,
        command=command,
        machine=machine,
        trials=[*map(asdict, search.trials)],
    )
    print(f"Wrote diagnose.png and diagnose.json to {out}.")
    if best is None:
        nearest = min(search.trials, key=lambda trial: trial.excess)
        raise ValueError(
            f"nothing reached an error of {error:g} in the {search.most_steps} steps that can be judged; "
            f"the nearest was {_describe(nearest)}"
        )
    print(f"\nSeconds for a job of {timed:,} on {machine['hardware']}:")
    for trial in search.trials:
        if trial.seconds is not None:
            print(f"{trial.seconds:10.3g}  {_describe(trial)}")
    print(f"\nThe quickest way to an error of {error:g} is {best.name}:\n\n{command}")


def _describe(trial: Trial) -> str:
    width = f" on {trial.processors} processors in {trial.rounds} rounds" if trial.processors > 1 else ""
    return "{}, {} steps{}: error {:.2g} ({:.2g}–{:.2g})".format(
        trial.name, trial.steps, width, trial.error, *trial.interval
    )


def _print_trial(error: float, trial: Trial) -> None:
    verdict = "enough" if trial.excess <= 1 else "unsure" if trial.error <= error else "short"
    print(f"  {verdict:7} {_describe(trial)}", flush=True)


def _sample_command(model: str, **options: object) -> str:
    words = ["diffsamp", "sample", f"./{model}" if model.startswith("-") else model]
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            words += [] if value is None else [f"--{name}", str(value)]
    return shlex.join(words)


def _smoothness_panel(estimate: LipschitzEstimate) -> Panel:
    panel = Panel(f"L ≈ {estimate.value:.3g}, from below", "noise level σ", "‖τ∇s‖", y_scale="linear")
    panel.add(f"{estimate.quantile:g} quantile", estimate.sigmas, estimate.per_level)
    panel.add("largest seen", estimate.sigmas, estimate.largest, "x")
    return panel.add("median", estimate.sigmas, estimate.norms.quantile(0.5, dim=1), ":")


def _error_panel(search: Search) -> Panel:
    curves = defaultdict(list)
    for trial in search.trials:
        name = "plans" if trial.name in search.plans else trial.name
        curves[name + (", parallel" if trial.processors > 1 else "")].append((trial.rounds, trial.error))
    panel = Panel("Distance from the converged samples", "rounds", "error")
    for name, points in curves.items():
        x, y = zip(*sorted(points), strict=True)
        panel.add(name, x, y, ".-" if name in search.methods else "s")
    rounds = [trial.rounds for trial in search.trials]
    return panel.add("asked for", [min(rounds), max(rounds)], [search.error] * 2, "k--")
