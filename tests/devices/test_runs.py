"""Runs on a device give the CPU's samples, without needless waits."""

from itertools import pairwise

import pytest
import torch

import diffsamp as ds
import diffsamp_kernels
import simulated
from devices.subjects import PLANS, SHAPE, Small, no_waits, small_model
from diffsamp.engine import Stepper, bind, start_run
from diffsamp.engine.driver import Driver
from diffsamp.models.targets import mixture, paper_gaussian, ring
from diffsamp.plans.refined import RefinedPlan
from diffsamp.plans.refinement import Heads, Refinement
from diffsamp.plans.signature import traits_of
from diffsamp.support.devices import default_device, true_float32
from helpers import SIMULATED, relative_error, settings_for

pytestmark = pytest.mark.device
STEPS = 20 if SIMULATED else 120  # Triton's interpreter is slow


def assert_as_on_the_cpu(model, within, settings, **options):
    samples = ds.sample(model, **settings, **options).samples
    assert samples.device.type == default_device().type
    assert relative_error(samples.cpu(), ds.sample(model, device="cpu", **settings).samples) < within


@pytest.mark.parametrize("options", [{"graph": False}, {"graph": True}, {"processors": 8, "tolerance": 0}])
@pytest.mark.parametrize("method", ["auto", "ddim", "sde", "midpoint", "paper"] if SIMULATED else ds.METHODS)
def test_the_device_gives_the_cpus_samples(method, options):
    settings = settings_for(method, STEPS) | {"count": 9, "seed": 0}
    assert_as_on_the_cpu(ring(), 1e-4 if SIMULATED else 1e-3, settings, **options)


@pytest.mark.parametrize("options", [{}, {"processors": 8, "tolerance": 0}])
@pytest.mark.parametrize("method", ["auto", "paper"])
@pytest.mark.usefixtures("no_triton")
def test_so_does_it_with_triton_switched_off(method, options, captures):
    assert_as_on_the_cpu(ring(), 1e-3, settings_for(method, 20) | {"count": 9, "seed": 0}, **options)
    assert not captures


@pytest.mark.usefixtures("triton")
def test_plain_pytorch_takes_over_where_triton_cannot_launch(monkeypatch, request):
    def no_compiler(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("diffsamp_kernels.tiles_triton.launch_once", no_compiler)
    monkeypatch.delattr("diffsamp_kernels.advance_triton.advance")
    diffsamp_kernels.can_launch.cache_clear()
    request.addfinalizer(diffsamp_kernels.can_launch.cache_clear)
    with pytest.warns(RuntimeWarning, match="C compiler"):
        assert_as_on_the_cpu(ring(), 1e-3, {"count": 9, "seed": 0})


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in PLANS), ("banded", {"processors": 3})]
)
def test_every_form_of_plan_gives_the_cpus_samples(name, options, graph):
    conditioning = {"conditioning": {"obs": ds.randn((3, 16), 2)}}
    settings = {"count": 3, "seed": 0, "plan": PLANS[name], **options}
    expected = ds.sample(small_model(Small(), **conditioning), **settings).samples
    model = small_model(Small().to(default_device()), **conditioning)
    for _ in range(2):
        assert relative_error(ds.sample(model, graph=graph, **settings).samples.cpu(), expected) < 1e-5


@pytest.mark.filterwarnings("ignore::diffsamp.ConvergenceWarning")
@pytest.mark.parametrize("options", [{"sweeps": 2}, {"sweeps": 6}, {}])
def test_sweeps_take_the_cpus_rounds(options):
    settings = {
        "count": 3,
        "seed": 0,
        "method": "paper",
        "steps": 60,
        "segments": 5,
        "processors": 7,
        **options,
    }
    here, there = (ds.sample(paper_gaussian(4, 3), device=device, **settings) for device in ("cpu", None))
    assert (there.rounds, there.converged) == (here.rounds, here.converged)
    assert relative_error(there.samples.cpu(), here.samples) < 1e-3


@pytest.mark.parametrize("processors", [1, 3])
def test_a_nan_is_traced_to_its_noise_level(processors):
    model = ds.wrap(lambda x, t: 0 * x * (t[:, None] - 2.5).log(), ds.NoiseSchedule.edm(), "sample")
    with pytest.raises(ds.ModelOutputError, match=r"NaN or infinity at noise level σ = 2 "):
        ds.sample(model, (2, 2), sigmas=[8, 4, 2, 1, 0], processors=processors, graph=True)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("method", ["auto", "midpoint", "paper"] if SIMULATED else ds.METHODS)
def test_a_sequential_run_never_waits_for_the_device(method, graph):
    model, settings = (
        ring(),
        settings_for(method, STEPS) | {"count": 9, "graph": graph, "check_finite": False},
    )
    expected = ds.sample(model, seed=1, **settings).samples
    with no_waits():
        samples = ds.sample(model, seed=1, **settings).samples
    assert torch.equal(samples, expected)


@pytest.mark.simulated
@pytest.mark.usefixtures("triton")
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    "settings", [{"steps": 12}, {"method": "midpoint", "steps": 12, "segments": 2}, {"plan": PLANS["banded"]}]
)
def test_a_sweep_is_at_most_twenty_launches_and_one_wait(settings, graph, monkeypatch):
    spent, count_round = [], ds.engine.SlidingSweeps.count_round

    def counted(run):
        count_round(run)
        spent.append(simulated.Counts(**vars(simulated.counts)))

    monkeypatch.setattr(ds.engine.SlidingSweeps, "count_round", counted)
    ds.sample(
        small_model(lambda x, t: x), count=2, seed=0, processors=3, tolerance=0, graph=graph, **settings
    )
    assert len(spent) >= 3
    for before, after in pairwise(spent):
        assert 5 <= after.kernels - before.kernels <= 20
        assert after.launches - before.launches <= (2 if graph else 20)
        assert after.waits - before.waits <= 1


@pytest.mark.simulated
def test_default_rows_follow_the_sample_and_the_free_memory(monkeypatch):
    model, picture = small_model(lambda x, t: x), (3, 256, 256)
    assert [model.default_rows(shape) for shape in [(3, 32, 32), picture, (3, 4096, 4096)]] == [256, 64, 1]
    monkeypatch.setattr(simulated.Backend, "free_memory", 2**33)
    assert model.default_rows(picture) == 8


@pytest.mark.cuda
def test_a_large_mixture_and_measured_processors_give_the_cpus_samples():
    assert_as_on_the_cpu(mixture(1000), 5e-3, {"count": 2, "seed": 0, "steps": 40}, processors="auto")


@pytest.mark.cuda
def test_true_float32_turns_tf32_off_however_it_was_turned_on(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x, kernel = ds.randn((16, 128, 32, 32), 0), ds.randn((128, 128, 3, 3), 1)

    def errors():
        products = (torch.nn.functional.conv2d, (x, kernel)), (torch.mm, (x.view(-1, 1024), x.view(1024, -1)))
        return [
            relative_error(f(a.cuda(), b.cuda()).cpu(), f(a.double(), b.double())) for f, (a, b) in products
        ]

    with true_float32():
        assert max(errors()) < 1e-5
    assert min(errors()) > 1e-4 or torch.cuda.get_device_capability() < (8, 0)


@pytest.mark.parametrize("name", ["banded", "parallel", "parallel and banded"])
def test_a_plans_signature_is_read_from_a_graph_as_from_the_cpu(name):
    network, plan, start = Small(), PLANS[name], ds.randn((1, *SHAPE), 0)
    model = small_model(network)
    run = Stepper(bind(plan, model.schedule, model.prediction), start)
    with torch.no_grad():
        run.finish(model.caller(model.conditioning, plan.processors))
    expected = traits_of(run.trail())
    model = small_model(network.to(default_device()))
    run = start_run(bind(plan, model.schedule, model.prediction), start.to(default_device()))
    with torch.no_grad():
        Driver(model, 8, graph=True).finish(run, model.conditioning)
    assert run.fused
    torch.testing.assert_close(traits_of(run.trail()), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("name", ["auto", "banded"])
def test_heads_and_a_free_step_run_as_on_the_cpu(name, graph):
    plain, network = PLANS[name], Small()
    heads = Heads(0, (16, 1), torch.arange(16), 0.1 * ds.randn((2, 32, 16, 1), 0), 0.1 * ds.randn((2, 32), 1))
    plan = RefinedPlan(Refinement(plain, ds.randn(SHAPE, 2), heads=heads))
    settings = {"count": 3, "seed": 0, "plan": plan}
    expected = ds.sample(small_model(network), **settings).samples
    model = small_model(network.to(default_device()))
    noise, module = (
        ds.randn((3, *SHAPE), 0, device=default_device()),
        ds.as_module(model, plan=plan, graph=graph),
    )
    with torch.no_grad():
        found = [ds.sample(model, graph=graph, **settings).samples for _ in range(2)]
        found += [module(noise) for _ in range(3)]
    assert max(relative_error(each.cpu(), expected) for each in found) < 1e-4
