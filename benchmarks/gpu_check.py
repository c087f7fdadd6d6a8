"""The GPU rows of docs/speed.md. It runs offline from a checkout; a row names any package it lacks."""

import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

import diffsamp as ds
from diffsamp.bench import speed_report as report
from diffsamp.bench.speed import Contender, Race, run_race
from diffsamp.evaluation.timing import bandwidths
from diffsamp.exact import exact_variances, gaussian_kl
from diffsamp.models.targets import paper_gaussian
from diffsamp.support.tables import markdown_table

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "speed" / "gpu.toml"
SECONDS = 330  # after which no race starts
ROUND_SHARE = 0.85


def read_races() -> list[Race]:
    tables = tomllib.loads(CONFIG.read_text(encoding="utf-8"))["race"]
    return [Race(**table | {"contenders": [Contender(**c) for c in table["contenders"]]}) for table in tables]


def kl_ratio(race: Race, device: torch.device) -> float:
    """The last contender's KL over a sequential run's, for one schedule and the same noise."""
    target, options = paper_gaussian(**race.size), race.contenders[-1].options
    plan = ds.make_plan(target.schedule, "paper", options["steps"], schedule_seed=0)
    settings: dict[str, Any] = {"count": 64, "seed": 0, "plan": plan, "device": device}
    runs = (ds.sample(target, processors=width, **settings) for width in (1, options["processors"]))
    sequential, parallel = (run.samples.cpu().double().square().sum(0) for run in runs)
    variances, wanted = exact_variances(plan, target)
    return float(gaussian_kl(wanted, variances * parallel / sequential) / gaussian_kl(wanted, variances))


def check(races: list[Race], device: torch.device, elements: int | None = None) -> bool:
    """Print each race as it ends, and then the targets. False if one failed for a fault of ours."""
    rates = bandwidths(device, elements)
    against = f"a copy, {rates['copy'] / 1e9:,.0f} GB/s"
    rows = [
        ["Round kernel", "bandwidth", against, *report.verdict(ROUND_SHARE, rates["round"] / rates["copy"])]
    ]
    sound, deadline = True, time.monotonic() + SECONDS
    for race in races:
        reason = "out of time"
        try:
            if time.monotonic() < deadline:
                records = list(run_race(race, device, CONFIG.parent, rates["copy"]))
                print(report.tables(records), end="\n\n", flush=True)
                if race.workload == "paper-gaussian":
                    print(f"KL in parallel ÷ KL in sequence: {kl_ratio(race, device):.3f}\n")
                rows += report.target_rows(records)
                continue
        except ModuleNotFoundError as error:
            reason = f"needs {error.name}"
        except Exception as error:
            traceback.print_exc()
            sound, reason = False, f"failed with {type(error).__name__}"
        rows.append([race.name, "–", "–", "–", "not measured", reason])
    print(markdown_table(report.TARGET_HEADER, rows))
    print("\nThe UNet's rows judge time alone; `diffsamp bench accuracy` compares their errors.")
    return sound


if __name__ == "__main__":
    if not torch.cuda.is_available():
        names = ["Round kernel", *(race.name for race in read_races())]
        print(markdown_table(["Work", "Measured"], [[name, "not measured"] for name in names]))
        sys.exit("PyTorch finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    sys.exit(not check(read_races(), torch.device("cuda")))
