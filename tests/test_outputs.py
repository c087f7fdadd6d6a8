"""What the commands do to files that exist, and what they keep when they are stopped."""

import errno
import os
import signal
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.models.analytic import GaussianMixture
from diffsamp.models.targets import ring

SAMPLE = "sample --steps 2 --device cpu --count 12 --max-rows 4"
CALIBRATE = "calibrate --rounds 2 --trials 1 --out plan.json"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def in_the_third_chunk(monkeypatch):
    def arrange(action):
        denoise, calls = GaussianMixture.denoise, count()

        def acting(*arguments):
            if next(calls) == 4:
                action()
            return denoise(*arguments)

        monkeypatch.setattr(GaussianMixture, "denoise", acting)

    return arrange


def run(command):
    return main(command.split())


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_are_the_first(samples, number):
    expected = ds.sample(ring(), count=number, steps=2, seed=0, device="cpu").samples
    np.testing.assert_allclose(samples, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("sample", "samples.png"),
        ("sample --out data.npy", "data.npy"),
        ("sample any/pipeline --prompt cat --out cat.png", "cat.png"),
        ("calibrate ring --rounds 2 --rounds 3 --out .", "3x1.json"),
        ("diagnose ring --out .", "diagnose.json"),
        ("bench accuracy ring --out .", "accuracy.md"),
        ("bench speed --out .", "overhead.png"),
        ("reproduce --out .", "report.md"),
        ("reproduce --out .", "figure_2.json"),
    ],
)
def test_no_command_replaces_the_users_file(command, name, capsys):
    Path(name).write_bytes(b"mine")
    assert run(command) == 1
    assert f"'{name}' exists" in capsys.readouterr().err
    assert files() == {name: b"mine"}


def test_a_command_replaces_its_own_output_until_that_is_edited():
    assert run(f"{SAMPLE} --out a.npy --seed 1") == run(f"{SAMPLE} --out a.npy") == 0
    assert_are_the_first(np.load("a.npy"), 12)
    np.save("a.npy", 2 * np.load("a.npy"))
    edited = files()
    assert run(f"{SAMPLE} --out a.npy") == 1
    assert files() == edited
    assert run(f"{SAMPLE} --out a.npy --overwrite") == 0
    assert_are_the_first(np.load("a.npy"), 12)
    assert list(files()) == ["a.npy"]


def test_an_unusable_cache_fails_no_job(tmp_path):
    (tmp_path / "cache").touch()
    assert [run(f"{SAMPLE} --out a.npy {more}") for more in ("", "", "--overwrite")] == [0, 1, 0]


def test_samples_that_became_training_data_are_kept(capsys):
    assert run(f"{SAMPLE} --out data.npy") == run("train data.npy --steps 1 --width 8") == 0
    before = files()
    assert run("sample model --out data.npy") == 1
    assert "was trained on 'data.npy'" in capsys.readouterr().err
    assert files() == before


def test_a_plan_is_replaced_only_for_its_own_model():
    assert run(f"{CALIBRATE} ring") == run(f"{CALIBRATE} ring --seed 1") == 0
    before = files()
    assert run(f"{CALIBRATE} mixture-2") == 1
    assert files() == before


@pytest.mark.parametrize("out", ["a.npy", "a.png", "folder"])
def test_a_second_run_on_one_output_is_refused(out, in_the_third_chunk, capsys):
    codes = []
    in_the_third_chunk(lambda: codes.append(run(f"{SAMPLE} --out {out} --overwrite")))
    codes.append(run(f"{SAMPLE} --out {out}"))
    assert codes == [1, 0]
    assert "another run is writing" in capsys.readouterr().err


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_samples(in_the_third_chunk, capsys):
    in_the_third_chunk(lambda: Path("a.npy").write_bytes(b"mine"))
    assert run(f"{SAMPLE} --out a.npy") == 1
    assert Path("a.npy").read_bytes() == b"mine"
    assert_are_the_first(np.load(capsys.readouterr().err.split("'")[-2]), 12)


@pytest.mark.parametrize("suffix", ["npy", "png"])
def test_sigterm_keeps_the_finished_samples(suffix, in_the_third_chunk, capsys):
    def terminate():
        assert callable(signal.getsignal(signal.SIGTERM))  # or the signal would end the tests
        signal.raise_signal(signal.SIGTERM)

    Path(f"a.partial.{suffix}").write_bytes(b"earlier")
    in_the_third_chunk(terminate)
    with pytest.raises(SystemExit, match="143"):
        run(f"{SAMPLE} --out a.{suffix}")
    assert "Kept the 8 finished samples" in capsys.readouterr().err
    assert files().keys() == {f"a.partial.{suffix}", f"a.partial1.{suffix}"}
    assert Path(f"a.partial.{suffix}").read_bytes() == b"earlier"
    if suffix == "npy":
        assert_are_the_first(np.load("a.partial1.npy"), 8)
    else:
        Image.open("a.partial1.png").verify()


def test_finished_samples_are_on_the_disk_while_the_run_goes_on(in_the_third_chunk):
    seen = []
    in_the_third_chunk(lambda: seen.append(np.load("a.partial.npy")))
    assert run(f"{SAMPLE} --out a.npy") == 0
    assert_are_the_first(seen[0], 8)


@contextmanager
def room_for(size):
    """Writes past `size` bytes of a file fail midway, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("out", "cause"), [("a.npy", "8,000,000.0 GB"), ("a", "8,000,000.0 GB"), ("a.png", "at most")]
)
def test_a_job_that_cannot_fit_is_refused_before_any_sample(out, cause, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(GaussianMixture, "denoise", lambda *arguments: pytest.fail("it began to sample"))
        assert run(f"{SAMPLE} --count {10**15} --out {out}") == 1
    assert cause in capsys.readouterr().err
    assert run(f"{SAMPLE} --out {out}") == 0


def test_a_full_disk_is_named_and_keeps_the_finished_samples(capsys):
    with room_for(3000):
        codes = (
            run(f"{SAMPLE} --count 1000 --max-rows 100 --out a.npy"),
            run(f"{SAMPLE} --count 1000 --max-rows 1000 --out folder"),
        )
    assert codes == (1, 1)
    kept, array_error, folder_error = capsys.readouterr().err.splitlines()
    assert "Kept the 300" in kept
    assert f"{os.strerror(errno.EFBIG)}: 'a.npy'" in array_error
    assert f"{os.strerror(errno.EFBIG)}: 'folder/000000.npy'" in folder_error
    assert_are_the_first(np.load("a.partial.npy"), 300)
