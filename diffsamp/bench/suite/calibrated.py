"""Calibrated plans against the best peer and a backpropagated solver, on one model."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import torch

from diffsamp.bench import quality
from diffsamp.bench.suite.backpropagated import backpropagated
from diffsamp.bench.suite.scores import Cell
from diffsamp.bench.suite.subjects import Subject
from diffsamp.calibrating import calibrate
from diffsamp.evaluation.metrics import mean_interval, rounded
from diffsamp.evaluation.testbed import SEED
from diffsamp.shipped import shipped_plan
from diffsamp.support.tables import markdown_table, with_interval


def score_plans(
    subject: Subject,
    calls: Sequence[int],
    *,
    budget: int | None = None,
    count: int | None = None,
    distances: bool = True,
    backpropagate: bool = True,
    seed: int = SEED,
    device: str | None = None,
) -> list[Cell]:
    """A cell for each number of calls. A model's shipped plans stand in for a calibration of its own."""
    testbed, cells = subject.testbed(count, seed, device), []
    # Rows of conditioning that the test does not use, where the model has enough.
    model = subject.load().on(device).for_rows(torch.arange(len(testbed.noise), len(testbed.noise) + 4096))
    for steps in calls:
        shipped = shipped_plan(model, steps) if budget is None else None
        plan = shipped or calibrate(model, steps, budget=budget, progress=False)
        ours, peers = testbed.ours("plan", plan=plan.unchecked()), testbed.peers(steps)
        rivals: dict[str, Any] = {"plain": testbed.ours("plain", plan=plan.without_heads().unchecked())}
        if backpropagate and not shipped:
            rivals["backpropagated"] = testbed.ours(
                "BNS", plan=backpropagated(model, steps, int(plan.report["evaluations"]))
            )
        ratios = {
            name: rounded(mean_interval(entry.errors, peers[0].errors, testbed.negligible))
            for name, entry in {"ratio": ours, **rivals}.items()
        }
        cell: Cell = {
            "model": subject.name,
            "group": subject.group,
            "calls": steps,
            "samples": len(ours.errors),
        }
        cell |= {
            "error": rounded(mean_interval(ours.errors)),
            "peer": peers[0].name,
            "report": dict(plan.report),
        }
        cells.append(
            cell
            | ratios
            | {"distribution": quality.distances(testbed, [ours, *peers])[0] if distances else None}
        )
    return cells


def table(cells: Sequence[Cell]) -> str:
    rows = [
        [
            cell["model"],
            cell["calls"],
            f"{cell['report']['evaluations']:,.0f}",
            with_interval(cell["ratio"], 2),
            *(f"{cell[name][0]:.2g}" if name in cell else "–" for name in ("plain", "backpropagated")),
            with_interval(cell["distribution"]["ratio"], 2) if cell["distribution"] else "–",
        ]
        for cell in cells
    ]
    header = ["Model", "Calls", "Evaluations", "Plan", "Without heads", "Backpropagated", "Plan's distance"]
    mean = geometric_mean(cell["ratio"][0] for cell in cells)
    parts = (
        "Each ÷ the best peer's.",
        markdown_table(header, rows),
        f"The plans' geometric mean is {mean:.2f}.",
    )
    return "\n\n".join(parts)
