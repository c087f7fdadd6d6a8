"""python -m benchmarks.tuning.inverse: print better factors for the prior that inversion is fitted to."""

import math
from dataclasses import replace
from pathlib import Path
from typing import cast
from unittest.mock import patch

import numpy as np
import torch
import typer
from scipy.optimize import minimize

import diffsamp as ds
from diffsamp.bench.suite.subjects import subjects
from diffsamp.evaluation.metrics import errors
from diffsamp.methods.inverse import FACTORS

SEED, PULL = 1, 0.01
# A model, its samples, the steps each way, and its share of the loss.
CASES = [
    ("cifar10", 6, 20, 0.4),
    ("cifar10", 6, 7, 0.1),
    *(("hsc_ScoreNet32", 8, steps, 0.05) for steps in (5, 30)),
    *((name, 512, steps, 0.05) for name in ("mixture-2", "mixture-32", "flow") for steps in (8, 20, 40)),
    ("latent", 128, 20, 0.05),
]


def main(evaluations: int = 100, weights: Path = Path("weights")) -> None:
    beds = {name: subjects(weights)[name].testbed(count, SEED) for name, count, _, _ in CASES}
    start = np.log(list(FACTORS.values()))

    def loss(point: np.ndarray) -> float:
        total = PULL * float(np.square(point - start).sum())
        for name, _, steps, share in CASES:
            model, data = beds[name].model, beds[name].reference
            # A copy, since a plan keeps its inverse.
            plan = replace(cast(ds.TablePlan, ds.make_plan(model.schedule, steps=steps)))
            with patch.dict(FACTORS, zip(FACTORS, np.exp(point), strict=True)):
                noise = ds.invert(model, data, plan=plan).samples
            # Roots, so that one sample which changes mode does not decide.
            total += (
                2
                * share
                * math.log(errors(ds.sample(model, noise=noise, plan=plan).samples, data).sqrt().mean())
            )
        return total

    with torch.no_grad():
        best = minimize(
            loss, start, method="COBYQA", options={"maxfev": evaluations, "initial_tr_radius": 0.5}
        )
        found = {name: float(f"{value:.2g}") for name, value in zip(FACTORS, np.exp(best.x), strict=True)}
        print(f"{loss(start):.3f} → {best.fun:.3f}", found)


if __name__ == "__main__":
    typer.run(main)
