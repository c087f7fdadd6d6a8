"""`diffsamp reproduce`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from diffsamp.cli.options import Overwrite
from diffsamp.jobs.ownership import reserved
from diffsamp.reproduce import Reproduction
from diffsamp.shipped import config_path
from diffsamp.support.errors import check_choice
from diffsamp.support.files import write_text
from diffsamp.support.records import read_toml
from diffsamp.support.tables import markdown_table
from diffsamp.theory.charts import write_chart


def reproduce(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...", help=f"By default all of: {', '.join(Reproduction.model_fields)}."
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="By default the shipped configs/reproduce.toml.")
    ] = None,
    out: Annotated[Path, typer.Option(help="A folder for the plots, data and report.")] = Path(
        "out/reproduce"
    ),
    overwrite: Overwrite = False,
) -> None:
    """Measure both papers' figures and claims again, and say where they disagree."""
    config = config or config_path("reproduce.toml")
    experiments = {name: table for name, table in read_toml(config, Reproduction) if table is not None}
    if not experiments:
        raise ValueError(f"{config} sets up no experiment")
    for name in names or ():
        check_choice("experiment", name, experiments)
    charts = (out / f"{name}.{suffix}" for name in names or experiments for suffix in ("png", "json"))
    context.with_resource(reserved([out / "report.md", *charts], "`diffsamp reproduce`", overwrite))

    started, sections, agreements = time.perf_counter(), [], []
    for name in dict.fromkeys(names or experiments):
        experiment = experiments[name]
        try:
            finding = experiment.run()
        except ValueError as error:
            raise ValueError(f"{config}: {name}: {error}") from error
        verdicts = [verdict._asdict() for verdict in finding.verdicts]
        write_chart(finding.panels, out / f"{name}.png", settings=experiment.model_dump(), verdicts=verdicts)
        rows = [
            [claim, measured, "agrees" if agrees else "DISAGREES"]
            for claim, measured, agrees in finding.verdicts
        ]
        parts = (
            f"## {experiment.__doc__}",
            markdown_table(["The paper", "Measured", "Verdict"], rows),
            finding.table,
        )
        text = "\n\n".join(filter(None, parts))
        print(text, end="\n\n", flush=True)
        sections.append(f"{text}\n\n![]({name}.png)\n")
        write_text(out / "report.md", "\n".join(sections))
        agreements += [verdict.agrees for verdict in finding.verdicts]
    print(
        f"{sum(agreements)} of {len(agreements)} claims agree with the measurements. "
        f"Wrote plots, data and report.md to {out} ({time.perf_counter() - started:.0f} s)."
    )
