import json

import pytest
import torch

import diffsamp as ds
from diffsamp.bench import accuracy
from diffsamp.cli import main
from diffsamp.evaluation import testbed
from diffsamp.evaluation.metrics import mean_interval
from diffsamp.evaluation.peers import peers
from diffsamp.evaluation.sharpness import fine_energy
from diffsamp.support.tables import markdown_table
from helpers import SCHEDULES, gaussian_model, gaussian_solution, relative_error


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_peer_converges_to_the_closed_form(name):
    model, noise = gaussian_model(name, "v"), ds.randn((4, 3), 0)
    exact = gaussian_solution(model.schedule, noise)
    found = {peer: relative_error(solve(model, noise, 100), exact) for peer, solve in peers().items()}
    assert max(error for peer, error in found.items() if "time" not in peer) < 0.08
    assert min(error for peer, error in found.items() if peer.startswith("UniPC")) < 3e-4


def test_the_interval_is_the_normal_one_for_many_samples():
    values = 5 + ds.randn((900,), 0)
    mean, low, high = mean_interval(values)
    assert (mean - low, high - mean) == pytest.approx((1.96 / 30, 1.96 / 30), rel=0.15)
    assert mean_interval(2 * values, over=values) == pytest.approx((2, 2, 2))


def test_blur_loses_fine_energy():
    images = ds.randn((4, 3, 16, 16), 0)
    assert fine_energy(torch.nn.functional.avg_pool2d(images, 3, 1, 1)) < 0.1 * fine_energy(images)


def test_names_cannot_break_a_table():
    assert markdown_table(["a"], [["x|y\nz"]]).splitlines()[2] == r"| x\|y z |"


def test_references_are_cached_for_the_same_weights_only(checkpoint, monkeypatch):
    monkeypatch.setattr(testbed, "converged", lambda model, noise: solved.append(1) or noise)
    solved, model = [], ds.load(checkpoint)
    for count in (8, 8, 16):
        accuracy.Testbed(model, count)
    assert len(solved) == 2
    next(model.fn.parameters()).add_(1e-3)
    accuracy.Testbed(model, 8)
    assert len(solved) == 3


def test_the_command_writes_a_table_json_and_plots(checkpoint, tmp_path, capsys):
    assert (
        main(["bench", "accuracy", str(checkpoint), "--steps", "3", "--count", "10", "--out", str(tmp_path)])
        == 0
    )
    records = json.loads((tmp_path / "accuracy.json").read_text())["results"]
    (best,) = (record for record in records if record["best_peer"])
    auto = next(record for record in records if record["name"] == "auto")
    assert best["error"][0] == min(r["error"][0] for r in records if r["peer"] and r["samples"] == 10)
    assert auto["over_best_peer_at"]["3"][0] == pytest.approx(auto["error"][0] / best["error"][0], rel=2e-3)
    assert f"best peer: {best['name']}" in capsys.readouterr().out
    assert {"accuracy.md", "accuracy.png", "strip.png"} <= {path.name for path in tmp_path.iterdir()}
