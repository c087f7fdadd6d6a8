"""The Triton kernel against its twin: on CUDA where present, else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from scipy import stats

import diffsamp as ds
from diffsamp.engine import graphs, rounds
from diffsamp.models.base import default_device
from diffsamp.models.targets import ring
from diffsamp.seeds import sample_keys
from diffsamp_kernels import advance as twin
from diffsamp_kernels.random import split
from helpers import SCHEDULES, recording, relative_error, settings_for

fused = pytest.importorskip("diffsamp_kernels.advance_triton")
DEVICE = default_device()


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [word % 2**64 for word in split(torch.tensor(1234567), torch.arange(3)).tolist()] == published


def test_noise_is_gaussian_and_uncorrelated():
    noise = torch.cat([ds.randn((20, 5001), seed) for seed in (0, 1)])
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (noise.corrcoef() - torch.eye(40)).abs().max() < 0.07
    assert abs((noise[:, 1:] * noise[:, :-1]).mean()) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("depth", "nodes", "count", "size", "rows", "index"),
    [
        (1, 1, 1, 1, 1, 0),
        (4, 1, 3, 1031, 3, 9),
        (3, 1, 700, 3, 700, 1),
        (2, 3, 2, 17, 1, 3),
        (2, 2, 3, 50, 7, 2),
    ],
)
def test_kernel_equals_its_twin(depth, nodes, count, size, rows, index, dtype):
    x, output = ds.randn((2, nodes, count, size), 0, device=DEVICE)
    output, keys = output.to(dtype), sample_keys(0, range(count), DEVICE)
    row = ds.randn((nodes, rows, twin.WEIGHTS + depth * nodes), 1, device=DEVICE).contiguous()
    band = None if rows in (1, count) else torch.arange(size, device=DEVICE).int() % rows
    row[..., twin.ROUND] = index
    row[..., twin.NOISE].abs_()
    if band is not None:
        for column in (twin.FROM_INPUT, twin.FROM_OUTPUT, twin.NOISE):
            row[:, 1:, column] = row[:, :1, column]
    history = ds.randn((depth, nodes, count, size), 2, device=DEVICE).contiguous()
    history[index + 1 :] = torch.nan  # slots that no round has filled must not be read
    expected_history = history.clone()
    expected = twin.advance(x, output.float(), expected_history, row, keys, index, band)
    result, cast = x.contiguous().clone(), torch.empty(x.shape, dtype=dtype, device=DEVICE)
    fused.advance(result, output, history, row, keys, result, cast, band)
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(cast, expected.to(dtype))
    if depth > 1:
        torch.testing.assert_close(history, expected_history, equal_nan=True)


def test_kernels_compile_for_sm_90():
    script = os.path.join(os.path.dirname(__file__), "compile_kernels.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "sm_90" in run.stdout


@pytest.fixture
def captures(monkeypatch):
    """Send CPU runs down the GPU's path. A graph's replay is stood in for by rerunning its work."""
    made = []

    def capture(work, device):
        made.append(work)
        work()
        return work

    if DEVICE.type == "cuda":
        pytest.skip("test_cuda.py runs the real graphs")
    monkeypatch.setattr(graphs, "capture", capture)
    return made, lambda: monkeypatch.setattr(rounds, "uses_triton", lambda device, dtype: True)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("method", ["auto", "ddim", "midpoint", "paper"])
def test_the_fused_path_gives_the_twins_samples(captures, method, graph):
    made, fuse = captures
    settings = settings_for(method, 20) | {"count": 5, "seed": 0, "graph": graph}
    expected = ds.sample(ring(), **settings).samples
    fuse()
    assert relative_error(ds.sample(ring(), **settings).samples, expected) < 1e-4
    assert len(made) == graph


def test_one_graph_serves_new_seeds_steps_and_conditioning(captures):
    made, fuse = captures
    network, calls = recording(lambda x, t, centre: centre + x / (1 + t[:, None] ** 2))
    model = ds.wrap(network, SCHEDULES["edm"], "sample")

    def run(seed):
        conditioned = model.conditioned({"centre": ds.randn((3, 1), seed)})
        return ds.sample(
            conditioned, (3, 2), seed=seed, graph=True, **settings_for("midpoint", 9 + seed)
        ).samples

    expected = [run(seed) for seed in range(3)]
    fuse()
    calls.clear()
    torch.testing.assert_close([run(seed) for seed in range(3)], expected, atol=1e-4, rtol=1e-4)
    assert (len(made), len(calls)) == (1, 9 + 10 + 11)
