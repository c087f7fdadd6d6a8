"""What release 106c8ed wrote still opens, and gives what it gave there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.shipped import config_path
from diffsamp.training import train
from stored import subjects

FOLDER = Path(__file__).with_name("version-1")
EXPECTED = load_file(FOLDER / "expected.safetensors")


def assert_as_before(name, values, within=1e-4):
    torch.testing.assert_close(values, EXPECTED[name], atol=within, rtol=0)


def test_a_plan_opens_and_is_saved_unchanged(tmp_path):
    plan = ds.Plan.load(FOLDER / "plan.json")
    assert_as_before("plan", subjects.planned_samples(plan, (2, 3, 3)))
    plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (FOLDER / "plan.json").read_text()


@pytest.mark.parametrize("name", ["5x1", "7x1", "10x1", "20x1", "5x8", "7x8", "10x8"])
def test_the_shipped_plans_give_the_same_samples(name):
    folder = config_path("plans", "ddpm-cifar10-32")
    plan = ds.Plan.load(max(folder.rglob(f"{name}.json"), key=lambda path: path.parent.name == "version-1"))
    assert_as_before(name, subjects.planned_samples(plan, (3, 32, 32)).flatten()[::13])


def test_a_scheduler_config_keeps_its_plan():
    scheduler = DiffsampScheduler.from_pretrained(FOLDER / "scheduler")
    assert_as_before("scheduler", subjects.scheduled_samples(scheduler))


def test_optimizer_state_resumes():
    stored = json.loads((FOLDER / "optimizer.json").read_text())
    weights, state = subjects.new_weights(stored["weights"]), stored["state_dict"]
    momentum = torch.tensor(state["state"]["0"]["momentum_buffer"], dtype=torch.float64)
    optimizer = subjects.optimizer_for(weights)
    optimizer.load_state_dict(state | {"state": {0: {"momentum_buffer": momentum}}})
    subjects.descend(weights, optimizer, 2)
    assert_as_before("optimizer", weights.detach(), within=1e-6)


def test_a_checkpoint_loads_and_resumes(tmp_path):
    folder = shutil.copytree(FOLDER / "checkpoint", tmp_path / "run")
    assert_as_before("checkpoint", subjects.trained_samples(folder), within=1e-5)
    train(subjects.table(), folder, steps=4, resume=True, device="cpu")
    assert_as_before("resumed", subjects.trained_samples(folder), within=1e-5)


def test_a_job_folder_resumes(tmp_path, capsys):
    folder = shutil.copytree(FOLDER / "job", tmp_path / "job")
    command = [*subjects.JOB, "--plan", str(FOLDER / "job-plan.json"), "--out", str(folder)]
    assert main([*command, "--seed", "1"]) == 1
    assert main(command) == 0
    assert "Wrote 4 samples" in capsys.readouterr().out
    assert_as_before("job", torch.from_numpy(np.load(folder / "000004.npy")))


@pytest.mark.parametrize(("stored", "meant"), [(False, None), (True, True)])
def test_a_scheduler_configs_old_defaults_become_the_new_ones(stored, meant):
    config = DiffsampScheduler.load_config(FOLDER / "scheduler") | {"plan": None, "method": "unipc"}
    opened = DiffsampScheduler.from_config(config | {"keep_grid": stored, "clip_every_step": stored}).config
    assert (opened.keep_grid, opened.clip_every_step, opened.method) == (meant, meant, "unipc")
    assert DiffsampScheduler.from_config(dict(opened, keep_grid=False)).config.keep_grid is False
