"""Real Gloo processes on this machine's loopback device, and jobs that resume."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file, save_file

import diffsamp as ds
import distributed_ranks as jobs
from diffsamp import distributed
from diffsamp.cli import main
from diffsamp.models.targets import ring
from diffsamp.training import from_array, train

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")


def run_ranks(job, ranks, folder, *arguments):
    """What each rank returned; None for one that died."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["diffsamp.cli"])
    processes = [
        context.Process(target=jobs.run_rank, args=(job, rank, ranks, folder, *arguments), daemon=True)
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(50)
        assert process.exitcode is not None, "a rank hangs"
    files = (folder / f"{rank}.pt" for rank in range(ranks))
    return [torch.load(file, weights_only=True) if file.exists() else None for file in files]


def ring_job(out, *extra):
    return [
        "sample",
        "--count",
        "30",
        "--steps",
        "5",
        "--max-rows",
        "4",
        "--device",
        "cpu",
        "--out",
        str(out),
        *extra,
    ]


def stored(folder):
    return np.concatenate([np.load(file) for file in sorted(folder.glob("[0-9]*.npy"))])


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("[0-9]*")}


def assert_is_the_ring_job(samples):
    np.testing.assert_allclose(
        samples, ds.sample(ring(), count=30, steps=5, seed=0, device="cpu").samples, atol=1e-5
    )


@on_linux
def test_four_ranks_share_the_work_and_equal_one_process(tmp_path):
    by_rank = run_ranks(jobs.every_case, 4, tmp_path)
    for (settings, _), *found in zip(jobs.CASES, *by_rank, strict=True):
        expected, rows = jobs.draw(ds.sample, settings | {"seed": found[0][0]["seed"]})
        for result, own_rows in found:
            torch.testing.assert_close(result, expected)
            assert own_rows <= 0.6 * rows


@on_linux
def test_ranks_gather_float64_samples_unrounded(tmp_path):
    model = train(from_array(1.7e9 + np.arange(50)), tmp_path / "model", steps=1, width=8, device="cpu")
    for samples in run_ranks(jobs.from_a_folder, 2, tmp_path, tmp_path / "model"):
        torch.testing.assert_close(samples, ds.sample(model, count=3, seed=0).samples, rtol=0, atol=1e-3)


@on_linux
def test_a_dead_rank_is_an_error_and_the_job_resumes(tmp_path, capfd):
    out = tmp_path / "out"
    assert run_ranks(jobs.killed_in_the_third_chunk, 2, tmp_path, ring_job(out)) == [1, None]
    finished = stamps(out)
    assert len(stored(out)) == 16
    assert main(ring_job(out, "--max-rows", "5")) == 0
    assert "Wrote 14 samples" in capfd.readouterr().out
    assert finished.items() < stamps(out).items()
    assert_is_the_ring_job(stored(out))


@on_linux
@pytest.mark.parametrize(("on_this_machine", "written"), [(3, [4, 3, 0]), (1, [7, 0, 0])])
def test_ranks_of_one_machine_share_the_writing_of_pictures(tmp_path, on_this_machine, written):
    command = ring_job(tmp_path / "out", "pictures", "--count", "7", "--max-rows", "2")
    assert run_ranks(jobs.writing_pictures, 3, tmp_path, command, on_this_machine) == [
        (0, n) for n in written
    ]
    pixels = np.stack([Image.open(file) for file in sorted((tmp_path / "out").glob("*.png"))])
    expected = ds.sample(jobs.tiny_pictures(), count=7, steps=5, seed=0, device="cpu").samples.clamp(-1, 1)
    np.testing.assert_allclose(pixels / 127.5 - 1, expected.permute(0, 2, 3, 1), atol=0.004)


@on_linux
def test_a_stalled_rank_is_an_error(tmp_path):
    assert "lost contact" in run_ranks(jobs.stalled, 2, tmp_path)[0]


@on_linux
def test_torchrun_fills_the_gaps_in_a_folder(tmp_path):
    assert main(ring_job(tmp_path)) == 0
    for name in ("000004", "000008", "000028"):
        (tmp_path / f"{name}.npy").unlink()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "diffsamp"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        [*torchrun, *ring_job(tmp_path)], env=environment, capture_output=True, text=True, timeout=120
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Wrote 10 samples") == 1
    assert_is_the_ring_job(stored(tmp_path))


@pytest.mark.parametrize(
    "change", ["--seed 1", "--steps 6", "--count 31", "--method ddim", "--processors 2", "mixture-2"]
)
def test_other_settings_are_refused(tmp_path, change, capsys):
    assert main(ring_job(tmp_path)) == 0
    (tmp_path / "000004.npy").unlink()
    before = stamps(tmp_path)
    assert main(ring_job(tmp_path, *change.split())) == 1
    assert f"made with {change.split()[0][2:] if '--' in change else 'model'}" in capsys.readouterr().err
    assert stamps(tmp_path) == before


def test_pictures_resume_until_the_weights_change(checkpoint, tmp_path, capsys):
    model, out = shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "out"
    command = ["sample", str(model), "--count", "4", "--steps", "2", "--max-rows", "1", "--out", str(out)]
    assert main(command) == 0
    whole = {file.name: file.read_bytes() for file in out.iterdir()}
    (out / "000001.png").unlink()
    (out / "000003.png").write_bytes(b"")
    (out / ".0123456789ab.partial.png").touch()
    assert main(command) == main(command) == 0
    assert {file.name: file.read_bytes() for file in out.iterdir()} == whole
    assert [line[:7] for line in capsys.readouterr().out.splitlines()] == ["Wrote 4", "Wrote 2", "Wrote 0"]
    file = next(Path(model).rglob("*.safetensors"))
    save_file({name: 1.01 * weight for name, weight in load_file(file).items()}, file)
    assert main(command) == 1
    assert "made with model" in capsys.readouterr().err


def test_a_busy_or_damaged_folder_is_named(tmp_path, capsys):
    assert main(ring_job(tmp_path)) == 0
    with FileLock(tmp_path / ".diffsamp.lock"):
        assert main(ring_job(tmp_path)) == 1
    assert "another run" in capsys.readouterr().err
    os.truncate(tmp_path / "000004.npy", 140)
    assert main(ring_job(tmp_path)) == 1
    assert "000004.npy is damaged" in capsys.readouterr().err
    (tmp_path / "diffsamp-job.json").unlink()
    assert main(ring_job(tmp_path)) == 1
    assert "already holds samples;" in capsys.readouterr().err


def test_a_team_must_fit_the_ranks():
    with pytest.raises(ValueError, match="must divide the number of ranks, 1"):
        distributed.sample(ring(), count=2, team=2)


def test_a_plan_with_other_carries_does_not_resume_a_job(tmp_path, capsys):
    plan, command = (
        ds.make_plan(ring().schedule, steps=5),
        ring_job(tmp_path / "out", "--plan", str(tmp_path / "a.json")),
    )
    for factor, code in ((1, 0), (1, 0), (0.9, 1)):
        replace(plan, carry=factor * plan.carry).save(tmp_path / "a.json")
        assert main(command) == code
    assert "made with plan" in capsys.readouterr().err
