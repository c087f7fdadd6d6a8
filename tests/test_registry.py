import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.methods import registry
from helpers import gaussian_model, relative_error


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(registry, "_added", {})


def mine(sigmas, schedule, churn=1.0):
    ratio = sigmas[1:] / sigmas[:-1]
    fresh = churn**2 * (1 - ratio**2)
    carry = ratio * np.sqrt(1 - fresh)
    return ds.NoisyPlan(
        ds.TablePlan.sequential(sigmas, carry, (1 - carry)[:, None], (1, 0)), sigmas[1:] * fresh**0.5, churn
    )


def test_a_stochastic_method_runs_with_its_options_and_in_the_scheduler():
    ds.register_method("mine", mine)
    model, how = gaussian_model(), {"shape": (8, 2), "seed": 0, "grid": "karras"}
    expected = ds.sample(model, method="ddim", eta=0.5, **how).samples
    assert relative_error(ds.sample(model, method="mine", churn=0.5, **how).samples, expected) < 1e-6
    scheduler = DiffsampScheduler(method="mine")
    scheduler.set_timesteps(5)
    assert scheduler.plan_for(torch.zeros(1, 2)).noisy == {0, 1, 2, 3}


def test_an_installed_method_is_in_the_benchmarks(monkeypatch, tmp_path):
    monkeypatch.setattr(
        registry, "entry_points", lambda group: [SimpleNamespace(name="theirs", load=lambda: mine)]
    )
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    words = [
        "bench",
        "quality",
        "ring",
        "--noisy",
        "--method",
        "theirs",
        "--steps",
        "6",
        "--count",
        "64",
        "--out",
    ]
    assert main([*words, str(tmp_path)]) == 0
    assert json.loads((tmp_path / "quality.json").read_text())["results"][0]["name"] == "theirs"


def test_a_taken_name_and_a_plan_on_other_levels_are_refused():
    with pytest.raises(ValueError, match="diffsamp's own"):
        ds.register_method("auto", mine)
    ds.register_method("odd", lambda sigmas, schedule: mine(sigmas[1:], schedule))
    with pytest.raises(ValueError, match="on the levels that it gets"):
        ds.make_plan(gaussian_model().schedule, "odd", 5)
