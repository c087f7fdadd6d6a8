"""What only a GPU can show. `make gpu-check` runs these, offline and without diffusers."""

import pytest
import torch

import diffsamp as ds
from diffsamp.engine import graphs
from diffsamp.models.targets import mixture, ring
from helpers import SCHEDULES, relative_error, settings_for

# Collected here too, so that `make gpu-check` compares each compiled kernel with its twin.
from test_kernels import test_kernel_equals_its_twin  # noqa: F401
from test_mixture import estimate, test_mixture_equals_its_definition  # noqa: F401

pytestmark = pytest.mark.cuda


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(0.2 * ds.randn((16, 16), 0))

    def forward(self, x, t):
        return ((x @ self.matrix).tanh() * (t[:, None] / 1000)).to(x.dtype)


@pytest.mark.parametrize("options", [{"graph": False}, {"graph": True}, {"processors": 8, "tolerance": 0}])
@pytest.mark.parametrize("method", ds.METHODS)
def test_cuda_gives_the_cpus_samples(method, options):
    settings = settings_for(method) | {"count": 9, "seed": 0}
    samples = ds.sample(ring(), **settings, **options).samples
    assert samples.is_cuda
    assert relative_error(samples.cpu(), ds.sample(ring(), device="cpu", **settings).samples) < 1e-3


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("method", ds.METHODS)
def test_a_sequential_run_never_waits_for_the_device(method, graph):
    model, settings = ring(), settings_for(method) | {"count": 9, "graph": graph, "check_finite": False}
    expected = ds.sample(model, seed=1, **settings).samples
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = ds.sample(model, seed=1, **settings).samples
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(samples, expected)


def test_new_seeds_and_schedules_need_no_new_capture(monkeypatch):
    made, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    model = ring()
    for seed in range(3):
        settings = settings_for("midpoint", 20 + seed) | {"count": 9, "seed": seed}
        eager = ds.sample(model, graph=False, **settings).samples
        torch.testing.assert_close(ds.sample(model, **settings).samples, eager)
    assert len(made) == 1


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {}),
        (torch.bfloat16, {}),
        (torch.float32, {"precision": "bf16"}),
        (torch.float32, {"compile": True}),
    ],
)
def test_precision_and_compilation_inside_a_graph(dtype, options):
    expected = ds.sample(ds.wrap(Small(), SCHEDULES["betas"], "v"), (4, 16), seed=0).samples
    model = ds.wrap(Small().to("cuda", dtype), SCHEDULES["betas"], "v")
    assert (
        relative_error(ds.sample(model, (4, 16), seed=0, graph=True, **options).samples.cpu(), expected)
        < 2e-2
    )


def test_a_graph_outlives_the_callers_inference_mode_and_autocast():
    model, settings = ds.wrap(Small().cuda(), SCHEDULES["betas"], "v"), {"shape": (4, 16), "seed": 0}
    with torch.inference_mode(), torch.autocast("cuda"):
        lowered = ds.sample(model, graph=True, **settings).samples
    expected = ds.sample(model, **settings).samples
    torch.testing.assert_close(ds.sample(model, graph=True, **settings).samples, expected)
    with torch.autocast("cuda"):
        torch.testing.assert_close(ds.sample(model, graph=True, **settings).samples, lowered)


def test_a_large_mixture_and_measured_processors_give_the_cpus_samples():
    model, settings = mixture(1000), {"count": 2, "seed": 0, "steps": 40}
    samples = ds.sample(model, processors="auto", **settings).samples
    assert relative_error(samples.cpu(), ds.sample(model, device="cpu", **settings).samples) < 5e-3
