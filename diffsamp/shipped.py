"""The calibrated plans that come with the package."""

from importlib.resources import files
from pathlib import Path

from diffsamp.models.base import Model
from diffsamp.plans import Plan, TablePlan

# By the checkpoint's full name: a plan says nothing about other weights with the same schedule.
FOLDERS = {"google/ddpm-cifar10-32": "ddpm-cifar10-32"}


def config_path(*parts: str) -> Path:
    """A file under the repository's configs/, wherever the package is installed."""
    return Path(str(files("diffsamp_configs"))).joinpath(*parts)


def shipped_plans(model: Model) -> dict[tuple[int, int], Path]:
    """The plan files for a model loaded from the hub, by (rounds, processors)."""
    if model.name not in FOLDERS:
        return {}
    paths = config_path("plans", FOLDERS[model.name]).glob("*x*.json")
    return dict(
        sorted(((int(path.stem.split("x")[0]), int(path.stem.split("x")[1])), path) for path in paths)
    )


def shipped_plan(model: Model, rounds: int, processors: int = 1) -> TablePlan | None:
    """The shipped plan with these rounds that uses the most of these processors, if there is one."""
    fitting = [
        path
        for (length, width), path in shipped_plans(model).items()
        if length == rounds and width <= processors
    ]
    return Plan.load(fitting[-1]) if fitting else None
