"""`diffsamp sample`."""

import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from diffsamp.cli import pipelines
from diffsamp.cli.options import Device, Guidance, Labels, ModelName, Seed, open_model, shows_progress
from diffsamp.cli.outputs import writer
from diffsamp.errors import ConvergenceWarning, check_choice, check_integer
from diffsamp.methods import DEFAULT_STEPS, METHODS
from diffsamp.models.base import Model
from diffsamp.pictures import is_image
from diffsamp.plans import Plan
from diffsamp.sampling import Sampler
from diffsamp.shipped import shipped_plan
from diffsamp.training import TrainedModel

MOST_LABELLED = 10**8  # each sample's label is kept in memory


def sample(
    model: ModelName = "ring",
    count: Annotated[int | None, typer.Option(help="By default 16 images or 2,000 vectors.")] = None,
    steps: Annotated[int | None, typer.Option(help="Model calls of a sequential run; 20 by default.")] = None,
    method: Annotated[str | None, typer.Option(help=f"One of: {', '.join(METHODS)}.")] = None,
    plan: Annotated[Path | None, typer.Option(help="A file from `diffsamp calibrate`.")] = None,
    processors: Annotated[int | None, typer.Option(help="Noise levels in one batched call.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="Of parallel sweeps; 0 equals sequential.")] = None,
    sweeps: Annotated[int | None, typer.Option(help="Fixed sweeps a window, as in the paper.")] = None,
    segments: Annotated[int | None, typer.Option(help="For midpoint and paper.")] = None,
    seed: Seed = 0,
    out: Annotated[Path, typer.Option(help="A .png picture, a .npy array, or a folder.")] = Path(
        "samples.png"
    ),
    max_rows: Annotated[int | None, typer.Option(help="Rows in one model call; bounds memory.")] = None,
    precision: Annotated[str, typer.Option(help="fp32, fp16 or bf16.")] = "fp32",
    compile: Annotated[bool, typer.Option(help="Call the model through torch.compile.")] = False,
    device: Device = None,
    label: Labels = None,
    guidance: Guidance = None,
    prompt: pipelines.Prompts = None,
    negative_prompt: pipelines.NegativePrompt = None,
    size: pipelines.Size = None,
) -> None:
    """Draw samples and write them as they finish."""
    check_choice("method", method or "auto", METHODS)
    options = pipelines.call_options(prompt, negative_prompt, guidance if prompt else None, size)
    if prompt:
        if sweeps is not None or max_rows is not None or label:
            raise ValueError("--label, --sweeps and --max-rows do not apply with --prompt")
        job = pipelines.Job(prompt, options, count, steps, seed, processors, tolerance, compile)
        pipe = pipelines.open_pipeline(model, device, precision)
        job.write(pipe, out, method=method, plan=plan, segments=segments)
        return
    target = open_model(model, device, label, guidance)
    if target.shape is None:
        raise ValueError(f"'{model}' does not state its sample size")
    count = check_integer("count", (16 if len(target.shape) > 1 else 2000) if count is None else count)
    shape, trained = target.shape, target if isinstance(target, TrainedModel) else None
    if trained and trained.classes:
        target = target.for_rows(torch.arange(check_integer("count", count, most=MOST_LABELLED)))
    # Pictures are drawn from the network's own scale.
    drawn = is_image(shape) and out.suffix.lower() != ".npy"
    chosen: Plan | None = None if plan is None else Plan.load(plan)
    if all(option is None for option in (plan, method, segments, tolerance, sweeps)):
        chosen = _shipped(target, DEFAULT_STEPS if steps is None else steps, processors)
    method_options: dict[str, Any] = {} if segments is None else {"segments": segments}
    sampler = Sampler(
        target,
        steps=steps,
        method=method,
        plan=chosen,
        processors=processors,
        tolerance=tolerance,
        sweeps=sweeps,
        max_rows=max_rows,
        precision=precision,
        compile=compile,
        device=device,
        **method_options,
    )
    rounds, started = 0, time.perf_counter()
    warnings.simplefilter("ignore", ConvergenceWarning)  # it becomes the error below
    with writer(out, count, shape) as write:
        for chunk in sampler.chunks(count=count, seed=seed, progress=shows_progress()):
            if not chunk.converged:
                raise ValueError(f"{sweeps} sweeps did not converge, so nothing more was written")
            write((trained.decode(chunk.samples) if trained and not drawn else chunk.samples).cpu().numpy())
            rounds = max(rounds, chunk.rounds)
    print(f"Wrote {count:,} samples to {out} ({rounds} rounds, {time.perf_counter() - started:.1f} s).")


def _shipped(model: Model, rounds: int, processors: int | None) -> Plan | None:
    plan = shipped_plan(model, rounds, processors or 1)
    # A sequential plan has no use for more processors; sweeping `auto` has.
    if plan is None or plan.processors == 1 < (processors or 1):
        return None
    print(f"Using the shipped plan {rounds}x{plan.processors}, calibrated for this model.")
    return plan
