"""python -m benchmarks.tuning diffusion|flow: improve that family's constants in place."""

import json
from itertools import groupby
from pathlib import Path
from typing import Literal

import typer

from diffsamp.bench.suite.subjects import subjects
from diffsamp.bench.suite.transformer import DEBIAN_FOLDER
from diffsamp.methods.constants import TUNINGS, VALUES, Tuning
from diffsamp.support.files import write_text

from .cases import cases_for
from .search import search


def save(family: str, tuning: Tuning) -> None:
    short = {name: [float(f"{value:.3g}"), round(power, 2)] for name, (value, power) in tuning.items()}
    families = []
    for each, constants in (json.loads(VALUES.read_bytes()) | {family: short}).items():
        lines = ",\n".join(f'  "{name}": {pair}' for name, pair in constants.items())
        families.append(f' "{each}": {{\n{lines}\n }}')
    write_text(VALUES, "{\n" + ",\n".join(families) + "\n}\n")


def main(
    family: Literal["diffusion", "flow"],
    iterations: int = 6,
    weights: Path = Path("weights"),
    fashion: Path = DEBIAN_FOLDER,
) -> None:
    cases = cases_for(family, subjects(weights, fashion))
    for iteration, (tuning, errors) in enumerate(search(cases, TUNINGS[family], iterations)):
        groups = groupby(cases, lambda case: case.name)
        shown = (f"{name} " + "/".join(f"{errors[case]:.2f}" for case in own) for name, own in groups)
        print(f"{iteration}:", "; ".join(shown), flush=True)
        save(family, tuning)


if __name__ == "__main__":
    typer.run(main)
