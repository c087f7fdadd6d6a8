import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp.training import from_array, train
from diffsamp.training.checkpoints import claimed
from diffsamp.training.trainer import Trainer

RANDOM = np.random.default_rng(0)
VECTORS = from_array(RANDOM.normal(size=(20, 3)), np.arange(20) % 2)
PICTURES = from_array(RANDOM.integers(0, 256, (20, 5, 18), np.uint8), np.arange(20) % 2)
SMALL = {"width": 8, "batch": 4, "device": "cpu"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("diffsamp*")}


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (PICTURES, {}),
        (PICTURES, {"precision": "bf16", "objective": "score"}),
        (VECTORS, {"optimizer": "sgd"}),
        (VECTORS, {"optimizer": "msgd", "m": 2}),
        (VECTORS, {"m": 2, "seed": 5}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, data, settings):
    state = torch.get_rng_state()
    train(data, tmp_path / "whole", steps=5, **SMALL, **settings)
    train(data, tmp_path / "parts", steps=2, **SMALL, **settings)
    model = train(data, tmp_path / "parts", steps=5, resume=True, device="cpu")
    assert len(contents(tmp_path / "whole")) == 3
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    returned, loaded = (
        ds.sample(each, count=2, steps=2, seed=0).samples
        for each in (model, ds.load(tmp_path / "whole", device="cpu"))
    )
    assert torch.equal(returned, loaded)
    assert torch.equal(torch.get_rng_state(), state)


def test_ctrl_c_finishes_the_step_and_saves_it(tmp_path, monkeypatch):
    advance = Trainer.advance

    def interrupted(trainer):
        if trainer.step == 2:
            signal.raise_signal(signal.SIGINT)
        return advance(trainer)

    train(VECTORS, tmp_path / "whole", steps=6, **SMALL)
    monkeypatch.setattr(Trainer, "advance", interrupted)
    # A job in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(VECTORS, tmp_path / "parts", steps=6, **SMALL)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert ds.load(tmp_path / "parts").manifest.step == 3
    train(VECTORS, tmp_path / "parts", resume=True, device="cpu")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


@pytest.mark.parametrize("renames", range(6))
def test_a_crash_between_files_loses_only_that_checkpoint(tmp_path, monkeypatch, renames):
    replace, done = Path.replace, []

    def crashing(path, target):
        if len(done) == renames:
            raise OSError("disk full")
        done.append(replace(path, target))

    train(VECTORS, tmp_path / "whole", steps=3, **SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", crashing)
        with pytest.raises(OSError, match="disk full"):
            train(VECTORS, tmp_path / "parts", steps=3, save_every=0, **SMALL)
    if renames >= 3:
        assert ds.load(tmp_path / "parts").manifest.step == 1
    train(VECTORS, tmp_path / "parts", steps=3, resume=True, **SMALL)
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (VECTORS, {}, "already holds a run"),
        (from_array(VECTORS.values), {"resume": True}, "other data"),
        (VECTORS, {"resume": True, "objective": "score"}, "objective flow, which cannot change"),
        (VECTORS, {"resume": True, "steps": 1}, "already at step 2"),
        (VECTORS, {"resume": True, "steps": 99, "lr": 1e30}, "diverged by step 50"),
        (VECTORS, {"resume": True, "steps": 40, "lr": 20}, "diverged by step 40 .* keeps step 2"),
        (VECTORS, {"resume": True, "steps": 9, "lr": 200, "save_every": 0}, "diverged .* keeps step 2"),
    ],
)
def test_a_run_is_never_spoilt(tmp_path, data, options, cause):
    train(VECTORS, tmp_path, steps=2, **SMALL)
    before = contents(tmp_path)
    with pytest.raises((ValueError, FloatingPointError), match=cause):
        train(data, tmp_path, **options)
    assert contents(tmp_path) == before


def test_weights_that_got_worse_are_not_saved_but_a_spike_may_pass(tmp_path, monkeypatch, capsys):
    advance = Trainer.advance

    def spiking(trainer):
        loss = advance(trainer)
        trainer.averages[-1].add_(3.0 if trainer.step == 3 else 0.0)
        return loss

    monkeypatch.setattr(Trainer, "advance", spiking)
    with pytest.raises(FloatingPointError, match=r"the loss rose from .* keeps step 2"):
        train(VECTORS, tmp_path, steps=3, save_every=0, **SMALL)
    assert train(VECTORS, tmp_path, steps=8, save_every=0, resume=True, device="cpu").manifest.step == 8
    assert "Did not save step 3" in capsys.readouterr().err


def test_a_run_resumes_under_the_class_names_that_it_stored(tmp_path):
    def labelled(*names):
        return from_array(VECTORS.values, np.resize(names, 20))

    train(labelled("e", "f"), tmp_path, steps=1, **SMALL)
    manifest = tmp_path / "diffsamp.json"
    manifest.write_text(manifest.read_text().replace('"e"', '"e\\u0301"'))
    with pytest.raises(ValueError, match="other data"):
        train(labelled("f", "é"), tmp_path, steps=2, resume=True, device="cpu")
    model = train(labelled("é", "f"), tmp_path, steps=2, resume=True, device="cpu")
    assert model.classes == ("e\u0301", "f")
    x = ds.randn((1, 3), 0)
    assert torch.equal(model.labelled("é").denoise(x, 1.0), model.labelled("e\u0301").denoise(x, 1.0))


def test_a_folder_in_other_use_is_refused(tmp_path):
    with claimed(tmp_path, False), pytest.raises(ValueError, match="another run is writing"):
        train(VECTORS, tmp_path, resume=True)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="holds other files"):
        train(VECTORS, tmp_path, resume=True)


def test_sampling_needs_no_optimizer_state_and_names_what_is_wrong(tmp_path):
    train(VECTORS, tmp_path, steps=1, **SMALL)
    (tmp_path / "diffsamp-resume-1.safetensors").unlink()
    assert ds.sample(ds.load(tmp_path, dtype=torch.bfloat16), count=2).samples.isfinite().all()
    (tmp_path / "diffsamp-model-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="missing or damaged"):
        ds.load(tmp_path)
    manifest = tmp_path / "diffsamp.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="newer diffsamp"):
        ds.load(tmp_path)
