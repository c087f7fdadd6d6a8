import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp import diagnosis
from diffsamp.bench import accuracy
from diffsamp.cli import main
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged
from diffsamp.models.targets import TARGETS
from diffsamp.support import devices
from helpers import SCHEDULES, gaussian_network


@pytest.fixture(autouse=True)
def quick_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diagnosis, "CHEAP", 0.01)


def advice(capsys, *arguments):
    assert main(["diagnose", *arguments]) == 0
    return shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]


def test_the_pasted_command_meets_the_error_on_fresh_noise(capsys):
    command = advice(capsys, "ring", "--error", "0.02", "--count", "4000", "--test-count", "2048")
    assert main([*command, "--seed", "5", "--out", "fresh.npy"]) == 0
    reference = converged(TARGETS["ring"](), ds.randn((4000, 2), 5)).cpu()
    assert 0.5 < errors(torch.from_numpy(np.load("fresh.npy")), reference).mean() / 0.02 < 1.25
    smoothness, _ = json.loads(Path("out/diagnose/diagnose.json").read_text())["panels"]
    assert 2 < max(smoothness["curves"][0]["y"]) < 10


def test_the_pasted_command_runs_the_shipped_plan_that_won(capsys, monkeypatch):
    monkeypatch.setattr("diffsamp.shipped.FOLDERS", {None: "ring"})
    monkeypatch.setattr("diffsamp.shipped.config_path", Path)
    ds.calibrate(TARGETS["ring"](), rounds=8, trials=1).save("plans/ring/8x1.json")
    options = "--error 0.08 --method ddim --processors 1 --test-count 512 --no-smoothness"
    assert main(advice(capsys, "ring", *options.split())) == 0
    assert "shipped plan 8x1" in capsys.readouterr().out


def search_on_a_device(monkeypatch, seconds_a_call, error=0.002, **settings):
    """A search whose clock is moved by model calls alone."""
    network, clock = gaussian_network("betas", "epsilon"), [0.0]

    def timed(x, t):
        clock[0] += seconds_a_call(len(x))
        return network(x, t)

    monkeypatch.setattr(devices, "clock", lambda device: clock[0])
    testbed = accuracy.Testbed(ds.wrap(timed, SCHEDULES["betas"], shape=(16,)), 16)
    search = diagnosis.Search(testbed, error, 2, device="cpu", **settings)
    return search, search.quickest()


def test_a_saturated_device_gets_the_fewest_sequential_steps(monkeypatch):
    search, best = search_on_a_device(monkeypatch, lambda rows: rows, error=0.02, methods=["ddim", "dpm++2m"])
    assert (best.name, best.processors, best.seconds) == ("dpm++2m", 1, 2 * best.steps)
    assert {trial.processors for trial in search.trials} == {1}
    assert best.error <= 0.02 < search.testbed.ours("", method="dpm++2m", steps=best.steps - 2).errors.mean()


@pytest.mark.parametrize("most", [4, 16])
def test_a_device_with_room_gets_parallel_sweeps(monkeypatch, most):
    search, best = search_on_a_device(monkeypatch, lambda rows: 1, methods=["dpm++2m"], processors=most)
    assert 1 < best.processors <= most
    assert best.seconds == best.rounds < min(t.steps for t in search.trials if t.excess <= 1)
    assert best.error <= 0.002


def test_plans_win_only_if_they_reach_the_error(monkeypatch):
    plans = {
        "poor": ds.make_plan(SCHEDULES["betas"], "ddim", 3),
        "good": ds.make_plan(SCHEDULES["betas"], "unipc", 15),
    }
    search, best = search_on_a_device(
        monkeypatch, lambda rows: rows, error=0.02, methods=["ddim"], plans=plans
    )
    assert best.name == "good"
    assert "poor" in [trial.name for trial in search.trials]


def test_a_loose_error_takes_one_step(monkeypatch):
    assert search_on_a_device(monkeypatch, lambda rows: rows, error=10)[1].steps == 1


def test_names_stay_text_in_the_command(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr("diffsamp.evaluation.reference.NETWORK_STEPS", 10)
    name = shutil.copytree(checkpoint, "it's my $model; v2")
    command = advice(capsys, name, "--error", "1000", "--count", "1", "--test-count", "8", "--no-smoothness")
    assert command[:2] == ["sample", name]
    assert main(command) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--error 0", "error must be"),
        ("--error nan", "error must be"),
        ("--method paper", "unknown method"),
        ("--plan missing.json", "missing.json"),
        ("--error 1e-12 --test-count 8 --no-smoothness", "nothing reached"),
    ],
)
def test_failures_are_named_and_give_no_command(capsys, arguments, cause):
    assert main(["diagnose", "ring", *arguments.split()]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err
    assert "diffsamp sample" not in printed.out
