"""Text-to-image pipelines on the command line. Only safetensors are read, and no downloaded code runs."""

import inspect
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from diffsamp.cli.options import open_model, shows_progress
from diffsamp.engine.precision import PRECISIONS
from diffsamp.jobs.writers import writer
from diffsamp.methods import DEFAULT_STEPS
from diffsamp.models.base import Model
from diffsamp.models.checkpoints import checkpoint_folder
from diffsamp.support.devices import default_device
from diffsamp.support.errors import ModelOutputError, check_choice, check_integer, check_positive
from diffsamp.support.files import read_config
from diffsamp.support.seeds import sample_keys

Prompts = Annotated[list[str] | None, typer.Option(help="Run MODEL as a text pipeline. May be repeated.")]
PromptFile = Annotated[Path | None, typer.Option(help="More prompts, one a line, in UTF-8.")]
NegativePrompt = Annotated[str | None, typer.Option(help="With --prompt.")]
Size = Annotated[str | None, typer.Option(metavar="WIDTHxHEIGHT", help="With --prompt, in pixels.")]

LIBRARIES = (None, "diffusers", "transformers", "stable_diffusion", "diffsamp.diffusers")


def all_prompts(prompts: list[str] | None, path: Path | None) -> list[str]:
    if path is None:
        return prompts or []
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16
        raise ValueError(f"'{path}' is not UTF-8 text; save it as that")
    if not text.strip():
        raise ValueError(f"'{path}' holds no prompts")
    return [*(prompts or ()), *filter(None, map(str.strip, text.split("\n")))]


def open_prompted(
    name: str,
    device: str | None,
    labels: list[str] | None,
    guidance: float | None,
    prompts: list[str],
    negative_prompt: str | None,
    size: str | None,
) -> Model:
    """With prompts, a pipeline's prediction as a model; and else as `open_model`."""
    options = call_options(prompts, negative_prompt, guidance if prompts else None, size)
    if not prompts:
        return open_model(name, device, labels, guidance)
    if labels:
        raise ValueError("--label does not apply with --prompt")
    from diffsamp.diffusers import pipeline_model

    return pipeline_model(open_pipeline(name, device), prompts, **options)


def call_options(
    prompts: list[str] | None, negative_prompt: str | None, guidance: float | None, size: str | None
) -> dict[str, Any]:
    """The pipeline arguments that the user chose."""
    options: dict[str, Any] = {"negative_prompt": negative_prompt, "guidance_scale": guidance}
    if guidance is not None:
        check_positive("--guidance", guidance, or_zero=True)
    if size is not None:
        width, _, height = size.lower().partition("x")
        if not (width.isdecimal() and height.isdecimal() and int(width) and int(height)):
            raise ValueError(f"--size must look like 768x512, got {size!r}")
        options |= {"width": int(width), "height": int(height)}
    options = _chosen(options)
    if options and not prompts:
        raise ValueError("--negative-prompt and --size apply with --prompt")
    return options


def _chosen(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def open_pipeline(name: str, device: str | None = None, precision: str = "fp32") -> Any:
    """The text-to-image or text-to-video pipeline in a folder or on the hub."""
    check_choice("precision", precision, PRECISIONS)
    folder = checkpoint_folder(name, ["model_index.json"])
    if not (folder / "model_index.json").is_file():
        raise ValueError(f"'{name}' is not a diffusers pipeline: it has no model_index.json")
    index = read_config(folder / "model_index.json")

    import diffusers

    kind = index.get("_class_name")
    found: Any = (
        getattr(diffusers, kind, None) if isinstance(kind, str) and kind.endswith("Pipeline") else None
    )
    known = isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)
    parameters = inspect.signature(found.__call__).parameters if known else {}
    needs_picture = (
        "strength" in parameters or "mask_image" in parameters or "To" in str(kind).replace("TextTo", "")
    )
    if "prompt" not in parameters or needs_picture:
        raise ValueError(f"'{name}' holds a {kind}, which is not a supported pipeline for text prompts")
    for component, entry in index.items():
        library = entry[0] if isinstance(entry, list) and entry else None
        if library not in LIBRARIES or (folder / component / f"{library}.py").exists():
            raise ValueError(f"the {component} of '{name}' needs custom code, which is never run")
    if not diffusers.utils.is_transformers_available():
        raise ValueError("prompts need the transformers package; install diffsamp[text]")

    from transformers.utils import logging

    if not shows_progress():
        diffusers.utils.logging.disable_progress_bar()
        logging.disable_progress_bar()
    absent = {component: None for component, entry in index.items() if entry == [None, None]}
    warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")  # older releases know no other name
    pipe = found.from_pretrained(name, use_safetensors=True, torch_dtype=PRECISIONS[precision], **absent)
    pipe.set_progress_bar_config(disable=not shows_progress(), leave=False)
    return pipe.to(device or default_device())


@dataclass
class Job:
    """`count` samples that go round the prompts, one sample a call."""

    prompts: Sequence[str]
    options: dict[str, Any]
    count: int | None
    steps: int | None
    seed: int
    processors: int | None
    tolerance: float | None
    compile: bool

    def write(self, pipe: Any, out: Path, **scheduling: Any) -> None:
        from diffsamp.diffusers import DiffsampScheduler, parallel
        from diffsamp.diffusers.calls import denoiser, guidance

        count = check_integer("count", len(self.prompts) if self.count is None else self.count)
        options, parameters = self.options, inspect.signature(pipe.__call__).parameters
        if "negative_prompt" in options and getattr(parameters.get("true_cfg_scale"), "default", None) == 1:
            raise ValueError(
                "this pipeline's guidance is part of its network, which takes no --negative-prompt"
            )
        if "num_frames" in parameters and out.suffix.lower() == ".png":
            raise ValueError("a video needs a .npy file or a folder as --out")
        pipe.scheduler = DiffsampScheduler.from_config(
            pipe.scheduler.config, seed=self.seed, **_chosen(scheduling)
        )
        pipe.scheduler.link(guidance(pipe, options))
        plan = pipe.scheduler.plan
        steps = self.steps if self.steps is not None else DEFAULT_STEPS if plan is None else plan.rounds
        options = options | {"num_inference_steps": steps, "output_type": "pt"}
        if self.compile:
            denoiser(pipe).forward = torch.compile(denoiser(pipe).forward)
        wide = self.processors is not None or (plan is not None and plan.processors > 1)
        run = parallel(pipe, self.processors, tolerance=self.tolerance) if wide else pipe
        rounds, started = 0, time.perf_counter()
        with ExitStack() as files:
            for index in range(count):
                generator = torch.Generator().manual_seed(
                    int(sample_keys(self.seed, range(index, index + 1)))
                )
                pixels = run(self.prompts[index % len(self.prompts)], generator=generator, **options)[0]
                if not pixels.isfinite().all():
                    raise ModelOutputError(
                        "the pipeline returned NaN or infinity; try --precision bf16 or fp32"
                    )
                if index == 0:
                    write = files.enter_context(writer(out, count, tuple(pixels.shape[1:])))
                write((2 * pixels.float() - 1).cpu().numpy())
                rounds = max(rounds, run.rounds if wide else steps)
        print(f"Wrote {count:,} samples to {out} ({rounds} rounds, {time.perf_counter() - started:.1f} s).")
