"""python -m benchmarks.tuning.sde diffusion|flow: print better constants for `sde`, by a simplex search."""

import copy
import math
from typing import Literal
from unittest.mock import patch

import numpy as np
import torch
import typer
from scipy.optimize import minimize

import diffsamp as ds
from diffsamp.bench.suite.transformer import transformer
from diffsamp.evaluation.distances import measure_for
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged_with_noise
from diffsamp.methods.sde import CONSTANTS, Constants
from diffsamp.models import targets
from diffsamp.support.memo import Memo

SEED, DIRECTIONS, PULL, PATH_WEIGHT, PICTURE_WEIGHT = 1, 16, 0.01, 0.5, 3


def main(family: Literal["diffusion", "flow"], evaluations: int = 150) -> None:
    schedule = ds.NoiseSchedule.flow() if family == "flow" else None
    counted = [
        (targets.mixture(2, SEED, schedule), 8192),
        (targets.mixture(4, SEED + 2, schedule or ds.NoiseSchedule.from_config({})), 4096),
        (targets.mixture(1, SEED + 4, schedule), 8192),
        (targets.latent(schedule or targets.latent_schedule(), 3, SEED), 96),
    ]
    if family == "flow":  # exact targets alone do not notice grain
        counted.append((transformer().for_rows(torch.arange(20)), 20))
    noises = [ds.randn((count, *(model.shape or ())), SEED) for model, count in counted]
    beds = [
        (model, noise, converged_with_noise(model, noise))
        for (model, _), noise in zip(counted, noises, strict=True)
    ]
    measures = [measure_for(wanted) for _, _, wanted in beds]
    described = [
        measure.describe(wanted)[:, : None if wanted.ndim > 2 else DIRECTIONS]
        for measure, (_, _, wanted) in zip(measures, beds, strict=True)
    ]
    start = np.log(CONSTANTS[family])

    def loss(point: np.ndarray) -> float:
        """Distances between distributions, and errors on the path."""
        total = PULL * float(np.square(point - start).sum())
        for (model, noise, wanted), measure, rows in zip(beds, measures, described, strict=True):
            fresh = copy.copy(model.schedule)
            for steps in 10, 20:
                fresh.kept = Memo()
                with patch.dict(CONSTANTS, {family: Constants(*np.exp(point).tolist())}):
                    found = ds.sample(model, noise=noise, plan=ds.make_plan(fresh, "sde", steps)).samples
                distance = measure.distance(measure.describe(found)[:, : rows.shape[1]], rows)
                total += (
                    (PICTURE_WEIGHT if wanted.ndim > 2 else 1)
                    * (math.log(distance) + PATH_WEIGHT * math.log(errors(found, wanted).mean()))
                    / (2 * len(beds))
                )
        return total

    simplex = np.vstack([start, start + 0.7 * np.diag((-1) ** np.arange(len(start)))])
    with torch.no_grad():
        best = minimize(
            loss, start, method="Nelder-Mead", options={"maxfev": evaluations, "initial_simplex": simplex}
        )
        print(f"{loss(start):.3f} → {best.fun:.3f}", Constants(*(float(f"{v:.2g}") for v in np.exp(best.x))))


if __name__ == "__main__":
    typer.run(main)
