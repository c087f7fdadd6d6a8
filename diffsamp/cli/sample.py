"""`diffsamp sample`."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import typer

from diffsamp.cli import pipelines
from diffsamp.cli.options import (
    Device,
    Guidance,
    Labels,
    ModelName,
    Overwrite,
    Seed,
    check_device,
    open_model,
    shows_progress,
)
from diffsamp.distributed import TIMEOUT, DistributedSampler, launched, rank_and_size
from diffsamp.jobs.identity import job_settings
from diffsamp.jobs.resuming import job_writer
from diffsamp.jobs.writers import held
from diffsamp.methods import DEFAULT_STEPS, METHODS
from diffsamp.methods.registry import check_method
from diffsamp.models.base import Model
from diffsamp.plans import Plan
from diffsamp.sampling import Sampler
from diffsamp.shipped import shipped_plan
from diffsamp.support.errors import ConvergenceWarning, check_integer
from diffsamp.support.pictures import is_image
from diffsamp.training import TrainedModel, from_array

MOST_LABELLED = 10**8  # each sample's label is kept in memory


def sample(
    context: typer.Context,
    model: ModelName = "ring",
    count: Annotated[int | None, typer.Option(help="By default 16 images or 2,000 vectors.")] = None,
    steps: Annotated[int | None, typer.Option(help="Model calls of a sequential run; 20 by default.")] = None,
    method: Annotated[str | None, typer.Option(help=f"One of: {', '.join(METHODS)}.")] = None,
    plan: Annotated[Path | None, typer.Option(help="A file from `diffsamp calibrate`.")] = None,
    processors: Annotated[
        str | None, typer.Option(metavar="NUMBER|auto", help="Noise levels in one batched call.")
    ] = None,
    tolerance: Annotated[float | None, typer.Option(help="Of parallel sweeps; 0 equals sequential.")] = None,
    sweeps: Annotated[int | None, typer.Option(help="Fixed sweeps a window, as in the paper.")] = None,
    segments: Annotated[int | None, typer.Option(help="For midpoint and paper.")] = None,
    eta: Annotated[float | None, typer.Option(help="Fresh noise, for sde (1 by default) and ddim.")] = None,
    seed: Seed = 0,
    out: Annotated[
        Path, typer.Option(help="A .png picture, a .npy array, or a folder, which can resume.")
    ] = Path("samples.png"),
    overwrite: Overwrite = False,
    max_rows: Annotated[int | None, typer.Option(help="Rows in one model call; bounds memory.")] = None,
    precision: Annotated[str, typer.Option(help="fp32, fp16 or bf16.")] = "fp32",
    compile: Annotated[bool, typer.Option(help="Call the model through torch.compile.")] = False,
    device: Device = None,
    team: Annotated[int | None, typer.Option(help="Under torchrun, the ranks that share each round.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that a rank waits for the others.")] = TIMEOUT,
    label: Labels = None,
    guidance: Guidance = None,
    prompt: pipelines.Prompts = None,
    prompt_file: pipelines.PromptFile = None,
    negative_prompt: pipelines.NegativePrompt = None,
    size: pipelines.Size = None,
) -> None:
    """Draw samples and write them as they finish."""
    check_method(method or "auto")
    width, prompt = _processors(processors), pipelines.all_prompts(prompt, prompt_file)
    options = pipelines.call_options(prompt, negative_prompt, guidance if prompt else None, size)
    if prompt:
        if sweeps is not None or max_rows is not None or label:
            raise ValueError("--label, --sweeps and --max-rows do not apply with --prompt")
        if width == "auto" or team is not None or int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError("--prompt runs in one process, and needs a number for --processors")
        job = pipelines.Job(prompt, options, count, steps, seed, width, tolerance, compile)
        context.with_resource(held(out, overwrite))
        pipe = pipelines.open_pipeline(model, device, precision)
        job.write(pipe, out, method=method, plan=plan, segments=segments, eta=eta)
        return
    check_device(device)
    context.with_resource(launched(device, timeout))
    target, count, shape = _for_job(open_model(model, device, label, guidance), model, count, out)
    if not overwrite and _is_training_data(out, target):
        raise FileExistsError(f"'{model}' was trained on '{out}'; choose another --out, or add --overwrite")
    chosen: Plan | None = None if plan is None else Plan.load(plan)
    if all(option is None for option in (plan, method, segments, eta, tolerance, sweeps)):
        chosen = _shipped(
            target, DEFAULT_STEPS if steps is None else steps, None if width == "auto" else width
        )
    method_options: dict[str, Any] = {} if segments is None else {"segments": segments}
    method_options |= {} if eta is None else {"eta": eta}
    sampler = DistributedSampler(
        target,
        team=team,
        timeout=timeout,
        steps=steps,
        method=method,
        plan=chosen,
        processors=width,
        tolerance=tolerance,
        sweeps=sweeps,
        max_rows=max_rows,
        precision=precision,
        compile=compile,
        device=device,
        **method_options,
    )

    chosen_by_name = {
        name: context.params[name] for name in ("seed", "segments", "precision")
    } | method_options
    settings = partial(job_settings, sampler, model, chosen, method, label, chosen_by_name)
    _write(sampler, out, count, shape, seed, settings, overwrite)


def _write(
    sampler: Sampler,
    out: Path,
    count: int,
    shape: tuple[int, ...],
    seed: int,
    settings: Callable[[], dict[str, Any]],
    overwrite: bool,
) -> None:
    rounds, started = 0, time.perf_counter()
    warnings.simplefilter("ignore", ConvergenceWarning)  # it becomes the error below
    with job_writer(out, count, shape, settings, overwrite) as (write, parts):
        for chunk in sampler.chunks(count=count, seed=seed, parts=parts, progress=shows_progress()):
            if not chunk.converged:
                raise ValueError(f"{sampler.sweeps} sweeps did not converge, so nothing more was written")
            write(chunk.samples.cpu().numpy())
            rounds = max(rounds, chunk.rounds)
    made = sum(map(len, parts))
    kept = f" The other {count - made:,} were already there." if made < count else ""
    if rank_and_size()[0] == 0:
        print(
            f"Wrote {made:,} samples to {out} ({rounds} rounds, {time.perf_counter() - started:.1f} s).{kept}"
        )


def _for_job(model: Model, name: str, count: int | None, out: Path) -> tuple[Model, int, tuple[int, ...]]:
    """The model as this job samples it, how many samples, and their shape."""
    if (shape := model.shape) is None:
        raise ValueError(f"'{name}' does not state its sample size")
    count = check_integer("count", (16 if len(shape) > 1 else 2000) if count is None else count)
    if isinstance(model, TrainedModel) and model.classes:
        model = model.for_rows(torch.arange(check_integer("count", count, most=MOST_LABELLED)))
    # Pictures are drawn from the network's own scale.
    return model.undecoded() if is_image(shape) and out.suffix.lower() != ".npy" else model, count, shape


def _is_training_data(out: Path, model: Model) -> bool:
    """One model's samples can be another's data, and are then no longer an output to replace."""
    if not isinstance(model, TrainedModel) or out.suffix.lower() != ".npy" or not out.is_file():
        return False
    trained = model.manifest.data
    with suppress(ValueError, EOFError):  # then it is nobody's data
        array = np.load(out, mmap_mode="r")
        if np.shape(array)[:1] == (trained.count,):
            found = from_array(array).description
            return (found.shape, found.offset, found.scale) == (trained.shape, trained.offset, trained.scale)
    return False


def _processors(text: str | None) -> int | Literal["auto"] | None:
    if text is None or text == "auto":
        return None if text is None else "auto"
    if not text.removeprefix("-").isdecimal():
        raise ValueError(f"--processors must be a whole number or auto, got {text!r}")
    return int(text)


def _shipped(model: Model, rounds: int, processors: int | None) -> Plan | None:
    plan = shipped_plan(model, rounds, processors or 1)
    # A sequential plan has no use for more processors; sweeping `auto` has.
    if plan is None or plan.processors == 1 < (processors or 1):
        return None
    if rank_and_size()[0] == 0:
        print(f"Using the shipped plan {rounds}x{plan.processors}, calibrated for this model.")
    return plan
