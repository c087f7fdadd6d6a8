"""`diffsamp calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from diffsamp import calibration
from diffsamp.cli.options import Device, Guidance, Labels, ModelName, Overwrite, open_model, shows_progress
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
    target, progress = open_model(model, device, label, guidance), shows_progress()
    maker = "`diffsamp calibrate` for this model, labels and guidance"
    identity = f"{model_identity(target, model)} {label or None} {target.guidance}"
    context.with_resource(reserved(paths.values(), maker, overwrite, identity))
    teacher = calibration.make_teacher(target, budget, seed=seed, max_rows=max_rows, progress=progress)
    for size, path in paths.items():
        plan = calibration.fit_plan(teacher, *size, budget, trials, progress)
        plan.save(path)
        if not progress:
            print(calibration.describe(plan))
        print(f"Wrote {path}.", flush=True)
