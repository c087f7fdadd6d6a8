"""`diffsamp calibrate`."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import typer

from diffsamp import calibration
from diffsamp.calibrating import run_to_match, uses_of
from diffsamp.cli import pipelines
from diffsamp.cli.options import Device, Labels, ModelName, Overwrite, open_model, shows_progress
from diffsamp.jobs.identity import model_identity
from diffsamp.jobs.ownership import reserved
from diffsamp.support.errors import check_integer
from diffsamp.support.files import check_picture


def _or_none(values: list[Any] | None) -> list[Any]:
    return values or [None]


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
        int | None,
        typer.Option(help="The most model evaluations a plan, with the teacher's; usually 30,000."),
    ] = None,
    trials: Annotated[int, typer.Option(help="The most trial fits for a plan.")] = calibration.TRIALS,
    seed: int = 0,
    max_rows: Annotated[int | None, typer.Option(help="Rows in one model call; bounds memory.")] = None,
    device: Device = None,
    label: Labels = None,
    guidance: Annotated[
        list[float] | None, typer.Option(help="Repeat it for a plan that serves a range.")
    ] = None,
    prompt: pipelines.Prompts = None,
    prompt_file: pipelines.PromptFile = None,
    negative_prompt: pipelines.NegativePrompt = None,
    size: Annotated[
        list[str] | None, typer.Option(metavar="WIDTHxHEIGHT", help="With prompts; repeat it for a range.")
    ] = None,
    img2img: Annotated[
        bool | None, typer.Option(help="Also fit runs that start midway; on for a range.")
    ] = None,
    heads: Annotated[bool, typer.Option(help="Refit the network's last layer for each round.")] = True,
    gradients: Annotated[
        bool | None, typer.Option(help="End by backpropagating to the weights; on for small samples.")
    ] = None,
    folder: Annotated[Path | None, typer.Option(help="Keep the teacher's trajectories here.")] = None,
    picture: Annotated[Path | None, typer.Option(help="A .png file for the last plan's report.")] = None,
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
    if picture is not None:
        check_picture(picture)
    options = [pipelines.call_options(prompts, negative_prompt, None, each) for each in _or_none(size)]
    if prompts and label:
        raise ValueError("--label does not apply with --prompt")
    if prompts:
        pixels = [(each["height"], each["width"]) for each in options] if size else None
        pipe = pipelines.open_pipeline(model, device)
        uses = uses_of(pipe, options[0] | {"prompts": prompts}, None, pixels, guidance or None)
    else:
        scales = dict.fromkeys(_or_none(guidance))
        uses = [
            use
            for scale in scales
            for use in uses_of(open_model(model, device, label, scale), {}, None, None, None)
        ]
    uses = [
        use._replace(match=run_to_match(use.model, None, match_steps, max(rounds), max(processors)))
        for use in uses
    ]
    forms = [calibration.costs_of(uses, *size, heads, img2img) for size in paths]
    target, maker = uses[0].model, "`diffsamp calibrate` for this model, labels and guidance"
    scales_used = " ".join(dict.fromkeys(str(use.model.guidance) for use in uses))
    identity = f"{model_identity(target, model)} {label or None} {scales_used}"
    if prompts:  # the receipt must not give them away
        identity += f" {hashlib.sha256(ascii(prompts).encode()).hexdigest()}"
    context.with_resource(reserved([*paths.values(), *filter(None, [picture])], maker, overwrite, identity))
    plans = calibration.fit_plans(
        uses,
        forms,
        budget,
        trials=trials,
        heads=heads,
        gradients=gradients,
        picture=picture,
        progress=progress,
        announces=True,
        seed=seed,
        max_rows=max_rows,
        folder=folder,
    )
    for plan, path in zip(plans, paths.values(), strict=True):
        plan.save(path)
        if not progress:
            print(calibration.describe(plan))
        print(f"Wrote {path}.", flush=True)
