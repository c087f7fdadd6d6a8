"""`diffsamp bench speed` and `diffsamp bench compare`."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from pydantic import BaseModel, Field
from tqdm.auto import tqdm

from diffsamp.bench import speed_report as report
from diffsamp.bench.speed import Race, run_race
from diffsamp.cli.options import Device, Overwrite, check_device, shows_progress
from diffsamp.evaluation.machine import describe_machine
from diffsamp.evaluation.timing import bandwidths
from diffsamp.jobs.ownership import reserved
from diffsamp.shipped import config_path
from diffsamp.support import devices
from diffsamp.support.errors import check_choice
from diffsamp.support.files import read_config, write_text
from diffsamp.support.records import read_toml
from diffsamp.support.tables import markdown_table

FORMAT = {"format": "diffsamp-speed", "version": 1}
SHIPPED = sorted(path.stem for path in config_path("speed").glob("*.toml"))


class Config(BaseModel, extra="forbid"):
    race: list[Race] = Field(min_length=1)


def speed(
    context: typer.Context,
    config: Annotated[
        str, typer.Argument(help=f"A TOML file, or one of: {', '.join(SHIPPED)}.")
    ] = "overhead",
    out: Annotated[Path, typer.Option(help="A folder for the table, JSON and plot.")] = Path("out/speed"),
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Measure time and memory, beside the peers on the same network."""
    check_device(device)
    chosen = devices.default_device() if device is None else torch.device(device)
    check_choice("device", chosen.type, ("cpu", devices.ACCELERATOR))
    path = config_path("speed", f"{config}.toml") if config in SHIPPED else Path(config)
    races, stem = read_toml(path, Config).race, out / path.stem
    if len({race.name for race in races}) < len(races):
        raise ValueError(f"{path}: each race needs its own name")
    outputs = (Path(f"{stem}.{suffix}") for suffix in ("json", "md", "png"))
    context.with_resource(reserved(outputs, "`diffsamp bench speed`", overwrite))
    machine: dict[str, Any] = describe_machine(chosen) | {"bytes_a_second": bandwidths(chosen)}
    machine["versions"] |= {"diffusers": version("diffusers"), "cuda": torch.version.cuda}
    if chosen.type != "cpu":
        machine["tf32"] = devices.tf32_in_use()
    records: list[dict[str, Any]] = []
    for race in tqdm(races, unit="race", leave=False, disable=not shows_progress()):
        records += run_race(race, chosen, path.parent, machine["bytes_a_second"]["copy"])
        # After each race, so that a later failure loses nothing.
        write_text(
            f"{stem}.json", json.dumps(FORMAT | {"machine": machine, "results": records}, indent=1) + "\n"
        )
    text = f"{_describe(machine)}\n\n{report.tables(records)}"
    if rows := report.target_rows(records):
        text += f"\n\n{markdown_table(report.TARGET_HEADER, rows)}"
    write_text(f"{stem}.md", text + "\n")
    report.plot(records, machine["hardware"], Path(f"{stem}.png"))
    print(f"{text}\n\nWrote the results to {out}.")


def compare(old: Path, new: Path) -> None:
    """Set two JSON results of `bench speed` side by side."""
    results = [read_config(old), read_config(new)]
    for path, result in zip((old, new), results, strict=True):
        if any(result.get(name) != value for name, value in FORMAT.items()):
            raise ValueError(f"{path} is not a version {FORMAT['version']} result of `diffsamp bench speed`")
        print(f"{path}: {_describe(result['machine'])}")
    print(f"\n{report.comparison(*(result['results'] for result in results))}")


def _describe(machine: dict[str, Any]) -> str:
    rates = machine["bytes_a_second"]
    return (
        f"{machine['hardware']}, threads: {machine['threads']}, torch {machine['versions']['torch']}. "
        f"A copy moves {rates['copy'] / 1e9:,.0f} GB/s, "
        f"and a round {rates['round'] / rates['copy']:.0%} of that."
    )
