"""What a calibration says beforehand, and keeps through an interruption."""

import gc

import pytest
import torch
from PIL import Image

import diffsamp as ds
from diffsamp.calibration import store
from helpers import SCHEDULES
from networks import SHAPE, mixture

QUICK = {"budget": 2500, "trials": 1}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DIFFSAMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "WORTH_SAVING", 0)
    return tmp_path / "cache"


def counted(most=None, shift=0.0):
    exact, rows = mixture(SCHEDULES["betas"], shift), []

    def network(x, time):
        rows.append(len(x))
        if most is not None and sum(rows) > most:
            raise KeyboardInterrupt
        return exact(x, time, {})

    return ds.wrap(network, exact.schedule, "sample", shape=SHAPE), rows


def interrupt():
    with pytest.raises(KeyboardInterrupt):
        ds.calibrate(counted(1000)[0], 4, **QUICK)
    gc.collect()


@pytest.mark.parametrize("most_in_memory", [0, 2**30])
def test_it_resumes_gives_the_same_plan_and_tidies_up(cache, capsys, monkeypatch, most_in_memory):
    monkeypatch.setattr(store, "MOST_IN_MEMORY", most_in_memory)
    (model, whole), (again, rest) = counted(), counted()
    expected = ds.calibrate(model, 4, **QUICK)
    assert capsys.readouterr().out.startswith("Calibrating takes up to 2,")
    gc.collect()
    interrupt()
    assert torch.equal(ds.calibrate(again, 4, **QUICK).weights, expected.weights)
    assert sum(rest) < sum(whole) - 700
    assert "are done" in capsys.readouterr().out
    gc.collect()
    assert not list(cache.rglob("*.safetensors"))


def test_another_models_trajectories_and_damaged_ones_are_not_used(cache):
    expected = [ds.calibrate(counted(shift=shift)[0], 4, **QUICK).weights for shift in (0.0, 0.02)]
    gc.collect()
    interrupt()
    for path in cache.rglob("0.safetensors"):
        path.write_bytes(b"cut short")
    assert torch.equal(ds.calibrate(counted()[0], 4, **QUICK).weights, expected[0])
    gc.collect()
    interrupt()
    assert torch.equal(ds.calibrate(counted(shift=0.02)[0], 4, **QUICK).weights, expected[1])


def test_a_chosen_folder_keeps_the_teacher_and_the_report_has_a_picture(tmp_path):
    options = QUICK | {"folder": tmp_path / "mine", "picture": tmp_path / "report.png"}
    plan, (model, rows) = ds.calibrate(counted()[0], 4, **options), counted()
    gc.collect()
    ds.calibrate(model, 4, **options)
    assert sum(rows) < plan.report["evaluations"] / 2
    assert plan.report["error"] < plan.report["ddim_error"]
    assert len(Image.open(tmp_path / "report.png").convert("RGB").getcolors(2**24)) > 100
    with pytest.raises(ValueError, match="must end in"):
        ds.calibrate(model, 4, picture=tmp_path / "report.txt")
