import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.models.analytic import GaussianMixture
from diffsamp.models.targets import ring

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_model_plots_the_built_in_mixture():
    assert main(["sample"]) == 0
    assert len(Image.open("samples.png").getcolors(2**16)) > 10


def test_an_array_is_written_in_chunks_and_equals_the_library():
    assert main(["sample", "--count", "50", "--seed", "3", "--max-rows", "16", "--out", "a/b.npy"]) == 0
    np.testing.assert_allclose(
        np.load("a/b.npy"), ds.sample(ring(), count=50, seed=3).samples.cpu(), atol=1e-5
    )


def test_a_grid_and_a_folder_hold_the_same_pictures(checkpoint):
    command = ["sample", str(checkpoint), "--count", "5", "--steps", "2", "--out"]
    assert main([*command, "grid.png"]) == main([*command, "pictures"]) == 0
    grid = np.array(Image.open("grid.png"))
    assert grid.shape == (16, 24, 3)
    np.testing.assert_array_equal(grid[8:, 8:16], Image.open("pictures/000004.png"))
    assert main([*command, "pictures", "--seed", "1"]) == 1
    np.testing.assert_array_equal(grid[8:, 8:16], Image.open("pictures/000004.png"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--steps 0", "steps must be at least 1"),
        ("--steps many", "--steps"),
        ("--count 0", "count must be at least 1"),
        ("--count 99999999999", "at most"),
        ("--method euler", "unknown method"),
        ("--method paper --steps 4", "at least 20 steps"),
        ("--method paper --steps 200 --processors 20 --sweeps 2", "did not converge"),
        ("--plan missing.json", "missing.json"),
        ("--out picture.jpg", "must be a .png"),
        ("--colour", "--colour"),
        ("./no/such/folder", "unknown model"),
        (".", "not a diffusers UNet checkpoint"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_output(arguments, cause, capsys):
    Path("samples.png").write_bytes(b"old")
    assert main(["sample", "--overwrite", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"samples.png": b"old"}


def test_ctrl_c_keeps_the_old_file_and_the_finished_chunks(monkeypatch, capsys):
    expected, denoise, calls = (
        ds.sample(ring(), count=8, seed=0, steps=5).samples,
        GaussianMixture.denoise,
        [],
    )

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) > 12:
            raise KeyboardInterrupt
        return denoise(*arguments)

    monkeypatch.setattr(GaussianMixture, "denoise", interrupted)
    Path("a.npy").write_bytes(b"old")
    command = [
        "sample",
        "--steps",
        "5",
        "--max-rows",
        "4",
        "--device",
        "cpu",
        "--out",
        "a.npy",
        "--overwrite",
    ]
    assert main(command) == 130
    assert Path("a.npy").read_bytes() == b"old"
    np.testing.assert_allclose(np.load("a.partial.npy"), expected.cpu(), atol=1e-5)
    assert "Kept the 8 finished samples" in capsys.readouterr().err


def test_the_wheel_holds_every_module_and_config(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        str(source),
    ]
    subprocess.run(build, check=True, capture_output=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for package, folder in {
        "diffsamp": "diffsamp",
        "diffsamp_kernels": "kernels/diffsamp_kernels",
        "diffsamp_configs": "configs",
    }.items():
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        assert {f"{package}/{path.relative_to(source / folder).as_posix()}" for path in files} <= packed
    assert not [name for name in packed if name.startswith("kernels")]
