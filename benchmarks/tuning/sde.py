"""python -m benchmarks.tuning.sde diffusion|flow: print better constants for `sde`."""

import copy
import math
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import numpy as np
import torch
import typer
from scipy.optimize import minimize

import diffsamp as ds
from diffsamp.bench.suite.subjects import subjects
from diffsamp.evaluation.distances import measure_for
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged_with_noise
from diffsamp.methods.sde import CONSTANTS
from diffsamp.methods.sde_fit import Constants
from diffsamp.models import targets
from diffsamp.support.memo import Memo

SEED, DIRECTIONS, PULL, PATH_WEIGHT, PICTURE_WEIGHT = 1, 16, 0.01, 0.5, 3
NETWORKS = {"diffusion": "hsc_ScoreNet32", "flow": "transformer"}  # exact targets do not notice grain
PICTURES, STEP_WEIGHTS = 40, {5: 0.2, 10: 0.45, 20: 0.35}


def main(
    family: Literal["diffusion", "flow"], evaluations: int = 250, weights: Path = Path("weights")
) -> None:
    schedule = ds.NoiseSchedule.flow() if family == "flow" else None
    counted = [
        (targets.mixture(2, SEED, schedule), 8192),
        (targets.mixture(4, SEED + 2, schedule or ds.NoiseSchedule.from_config({})), 8192),
        (targets.mixture(16, SEED + 6, schedule), 4096),
        (ds.GaussianMixture([0.1, 0.2, 0.3, 0.4], ds.randn((4, 3), SEED), 0.02, schedule=schedule), 8192),
        (targets.latent(schedule or targets.latent_schedule(), 3, SEED), 96),
    ]
    network = subjects(weights)[NETWORKS[family]].load()
    counted.append((network.undecoded().for_rows(torch.arange(PICTURES)), PICTURES))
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
            for steps, share in STEP_WEIGHTS.items():
                fresh.kept = Memo()
                with patch.dict(CONSTANTS, {family: Constants(*np.exp(point).tolist())}):
                    found = ds.sample(model, noise=noise, plan=ds.make_plan(fresh, "sde", steps)).samples
                distance = measure.distance(measure.describe(found)[:, : rows.shape[1]], rows)
                total += (
                    (PICTURE_WEIGHT if wanted.ndim > 2 else 1)
                    * (math.log(distance) + PATH_WEIGHT * math.log(errors(found, wanted).mean()))
                    * share
                    / len(beds)
                )
        return total

    with torch.no_grad():
        bounds = [(None, 0 if name == "ahead" else None) for name in Constants._fields]
        best = minimize(
            loss,
            start,
            method="COBYQA",
            bounds=bounds,
            options={"maxfev": evaluations, "initial_tr_radius": 0.5},
        )
        print(f"{loss(start):.3f} → {best.fun:.3f}", Constants(*(float(f"{v:.2g}") for v in np.exp(best.x))))


if __name__ == "__main__":
    typer.run(main)
