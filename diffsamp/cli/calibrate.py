"""`diffsamp calibrate`."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from diffsamp import calibration
from diffsamp.calibrating import run_to_match
from diffsamp.cli import pipelines
from diffsamp.cli.options import Device, Guidance, Labels, ModelName, Overwrite, shows_progress
from diffsamp.jobs.identity import model_identity
from diffsamp.jobs.ownership import reserved
from diffsamp.support.errors import check_integer


def calibrate(
    context: typer.Context,
    model: ModelName,
    rounds: Annotated[list[int], typer.Option(help="Repeat it for several plans from one teacher.")],
    processors: Annotated[list[int], typer.Option(help="The most evaluations a round; repeatable.")] = [1],  # noqa: B006
    out: Annotated[Path, typer.Option(help="A .json file, or a folder for ROUNDSxPROCESSORS.json.")] = Path(
        "plans"
    ),
    overwrite: Overwrite = False,
    budget: Annotated[
        int, typer.Option(help="The most model evaluations a plan, with the teacher's.")
    ] = calibration.BUDGET,
    trials: Annotated[int, typer.Option(help="The most trial fits for a plan.")] = calibration.TRIALS,
    seed: int = 0,
    max_rows: Annotated[int | None, typer.Option(help="Rows in one model call; bounds memory.")] = None,
    device: Device = None,
    label: Labels = None,
    guidance: Guidance = None,
    prompt: pipelines.Prompts = None,
    prompt_file: pipelines.PromptFile = None,
    negative_prompt: pipelines.NegativePrompt = None,
    size: pipelines.Size = None,
    match_steps: Annotated[
        int | None, typer.Option(help="With prompts: follow this many steps of the pipeline's own scheduler.")
    ] = None,
) -> None:
    """Fit plans to a model, from noise alone."""
    sizes = [
        (
            check_integer("rounds", length, 1, calibration.MOST_ROUNDS),
            check_integer("processors", width, 1, calibration.MOST_PROCESSORS),
        )
        for width in processors
        for length in rounds
    ]
    check_integer("trials", trials)
    single = out.suffix.lower() == ".json"
    if single and len(sizes) > 1:
        raise ValueError(f"{len(sizes)} plans were asked for, so --out must be a folder")
    paths = {size: out if single else out / "{}x{}.json".format(*size) for size in sizes}
    prompts, progress = pipelines.all_prompts(prompt, prompt_file), shows_progress()
    if match_steps is not None and not prompts:
        raise ValueError("--match-steps applies with prompts")
    target = pipelines.open_prompted(model, device, label, guidance, prompts, negative_prompt, size)
    match = run_to_match(target, None, match_steps, max(rounds), max(processors))
    maker = "`diffsamp calibrate` for this model, labels and guidance"
    identity = f"{model_identity(target, model)} {label or None} {target.guidance}"
    if prompts:  # the receipt must not give them away
        identity += f" {hashlib.sha256(ascii(prompts).encode()).hexdigest()}"
    context.with_resource(reserved(paths.values(), maker, overwrite, identity))
    teacher = calibration.make_teacher(
        target, budget, rounds=max(rounds), match=match, seed=seed, max_rows=max_rows, progress=progress
    )
    for (length, width), path in paths.items():
        plan = calibration.fit_plan(teacher, length, width, budget, trials, progress)
        plan.save(path)
        if not progress:
            print(calibration.describe(plan))
        print(f"Wrote {path}.", flush=True)
