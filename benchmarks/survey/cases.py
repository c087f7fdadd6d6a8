"""Trials made from the tiny models and inputs in diffusers' own test suite."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import diffusers as d
import numpy as np
import torch
from torch import Tensor

from . import stand_ins
from .recipes import COMMON_INPUTS, donors, recipe
from .released import realistic_scheduler
from .trial import Trial

OUTPUT_TYPES = ("latent", "pt", "np")
STEP_COUNTS = re.compile(r"num_inference_steps|num_inversion_steps")


def pipeline_names() -> list[str]:
    """All that the installed release exports, less base classes and its folder of deprecated ones."""
    bases = (d.DiffusionPipeline, d.ModularPipeline)
    kinds = {name: getattr(d, name) for name in dir(d) if "Pipeline" in name}
    return sorted(
        name
        for name, kind in kinds.items()
        if issubclass(kind, bases) and kind not in bases and ".deprecated." not in kind.__module__
    )


def family(name: str) -> str:
    return getattr(d, name).__module__.split(".")[2]


class Suite:
    """The tests in a checkout of diffusers."""

    def __init__(self, source: Path):
        self.files: dict[str, list[str]] = {}
        for path in sorted(source.glob("tests/pipelines/*/test_*.py")):
            for name in set(re.findall(r"\w*Pipeline\w*", path.read_text())):
                self.files.setdefault(name, []).append(
                    ".".join(path.relative_to(source).with_suffix("").parts)
                )
        if not self.files:
            raise FileNotFoundError(f"{source} holds no tests/pipelines; give a checkout of diffusers")
        sys.path.insert(0, str(source))

    def testers(self, name: str) -> Iterator[Any]:
        """Each test class that brings its own model or inputs for this pipeline."""
        for donor in donors(name):
            for module in map(importlib.import_module, self.files.get(donor, ())):
                for kind in vars(module).values():
                    if (
                        inspect.isclass(kind)
                        and kind.__module__ == module.__name__
                        and _tested(kind) == donor
                        and vars(kind).keys() & {"get_dummy_components", "get_dummy_inputs"}
                    ):
                        yield kind


def _tested(tester: Any) -> str | None:
    """Some tests wrap their pipeline in a subclass."""
    ancestors = getattr(getattr(tester, "pipeline_class", None), "__mro__", ())
    return next((kind.__name__ for kind in ancestors if kind.__module__.startswith("diffusers.")), None)


def build(name: str, kind: Any) -> Trial:
    tester, pipeline = kind(), getattr(d, name)
    if "setUp" in vars(kind):  # the inherited one skips pipelines that are due to be deprecated
        tester.setUp()
    torch.manual_seed(0)
    components = tester.get_dummy_components()
    components |= recipe(name).parts(components)
    if "scheduler" in components:
        components["scheduler"] = realistic_scheduler(name, components)
    if issubclass(pipeline, d.ModularPipeline):
        pipe = pipeline()
        pipe.update_components(
            **{
                key: part
                for key, part in components.items()
                if key in pipe.pretrained_component_names or key == "guider"
            }
        )
        pipe._blocks.sub_blocks.pop("decode", None)
    else:
        accepted = inspect.signature(pipeline.__init__).parameters
        absent = dict.fromkeys(pipeline._get_signature_keys(pipeline)[0])
        pipe = pipeline(**absent | {key: part for key, part in components.items() if key in accepted})
    vars(pipe).update(recipe(name).attributes)
    stand_ins.patch_imported()
    pipe.set_progress_bar_config(disable=True)
    return Trial(pipe, _Call(name, tester))


class _Call:
    """Asks for the rawest output that the pipeline gives, since a random decoder hides errors."""

    def __init__(self, name: str, tester: Any):
        self.name, self.tester = name, tester
        self.output_type: str | None = None

    def __call__(self, pipe: Any, steps: int) -> Tensor:
        if self.output_type is None:
            for self.output_type in OUTPUT_TYPES[:-1]:
                try:
                    with torch.random.fork_rng(devices=[]):
                        return self(pipe, steps)
                except Exception:
                    continue
            self.output_type = OUTPUT_TYPES[-1]
        if guider := getattr(pipe, "guider", None):  # or it starts where the last call left it
            guider.set_state(step=None, num_inference_steps=None, timestep=None)
        if hasattr(self.tester, "get_dummy_inversion_inputs"):
            pipe.invert(**_with_steps(_seeded(self.tester.get_dummy_inversion_inputs), steps))
        inputs = _seeded(self.tester.get_dummy_inputs) | COMMON_INPUTS | recipe(self.name).inputs
        inputs = _with_steps({"num_inference_steps": steps} | inputs, steps) | {
            "output_type": self.output_type
        }
        if isinstance(pipe, d.ModularPipeline):
            accepted, run = pipe.blocks.input_names, partial(pipe, output="latents")
        else:
            accepted, run = inspect.signature(pipe.__call__).parameters, pipe
        return _flattened(run(**{key: value for key, value in inputs.items() if key in accepted}))


def _seeded(get_inputs: Any) -> dict[str, Any]:
    return get_inputs("cpu") if "device" in inspect.signature(get_inputs).parameters else get_inputs()


def _with_steps(inputs: dict[str, Any], steps: int) -> dict[str, Any]:
    counts = {key: value for key, value in inputs.items() if STEP_COUNTS.search(key)}
    return inputs | {
        key: [steps] * len(old) if isinstance(old, list) else steps for key, old in counts.items()
    }


def _flattened(output: Any) -> Tensor:
    """Every array in an output, such as both the video and its sound."""
    if isinstance(output, Tensor | np.ndarray):
        return torch.as_tensor(output).flatten().double()
    parts = output.values() if isinstance(output, dict) else output
    arrays = [part for part in parts if isinstance(part, Tensor | np.ndarray | list | tuple)]
    if not arrays:
        raise TypeError("the output holds no array")
    return torch.cat([_flattened(part) for part in arrays])
