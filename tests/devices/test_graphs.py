"""A graph is captured once, and never replays what is no longer true."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import diffsamp as ds
import simulated
from devices.subjects import PLANS, SHAPE, Small, in_this_thread, no_waits, small_model
from diffsamp.evaluation.peers import peer_loops
from diffsamp.models.targets import mixture, ring
from diffsamp.support.devices import default_device
from helpers import relative_error, settings_for

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("triton")]


@pytest.fixture
def network():
    return Small().to(default_device())


def noise(seed=0, count=4):
    return ds.randn((count, *SHAPE), seed, device=default_device())


def sampling(model, graph):
    return lambda start, **inputs: (
        ds.sample(model.conditioned(inputs), noise=start, steps=3, graph=graph).samples
    )


def module(model, graph):
    return torch.no_grad()(ds.as_module(model, steps=3, graph=None if graph else False))


interfaces = pytest.mark.parametrize("interface", [sampling, module])


def test_new_seeds_and_schedules_need_no_new_capture(captures):
    model = ring()
    for seed in range(3):
        settings = settings_for("midpoint", 9 + seed) | {"count": 9, "seed": seed}
        eager = ds.sample(model, graph=False, **settings).samples
        torch.testing.assert_close(ds.sample(model, **settings).samples, eager)
    assert len(captures) == 1


@interfaces
def test_new_conditioning_needs_no_new_capture(interface, network, captures):
    graphed, eager = (interface(small_model(network), graph) for graph in (True, False))
    for seed in range(4):
        # The first two amounts print alike.
        inputs = {
            "obs": ds.randn((4, 16), seed),
            "amount": torch.tensor([0.01114, 0.0111, 0.01106, 2.0][seed]),
        }
        assert relative_error(graphed(noise(seed), **inputs), eager(noise(seed), **inputs)) < 1e-6
    assert len(captures) == 1


CHANGES = {
    "a weight, in place": lambda network: network.layer.weight.data.mul_(2),
    "a new weight": lambda network: setattr(
        network.layer, "weight", torch.nn.Parameter(2 * network.layer.weight)
    ),
    "a new buffer": lambda network: setattr(network, "offset", network.offset + 1),
    "an adapter's scale": lambda network: network.scaling.update(adapter=0.5),
    "a hook": lambda network: network.layer.register_forward_hook(lambda layer, inputs, output: -output),
    "a new layer": lambda network: setattr(network, "layer", torch.nn.Identity()),
}


@interfaces
@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_network_is_never_replayed_stale(interface, change, closed_over, network, captures):
    model = small_model((lambda x, t: network(x, t)) if closed_over else network)
    graphed, eager = (interface(model, graph) for graph in (True, False))
    before = [graphed(noise()) for _ in range(3)][-1]
    assert captures
    CHANGES[change](network)
    expected = eager(noise())
    assert relative_error(before, expected) > 1e-2
    assert max(relative_error(graphed(noise()), expected) for _ in range(3)) < 1e-6


@interfaces
def test_plain_arguments_are_never_replayed_stale(interface, network):
    class Amount:
        value = 1.0

    model = small_model(lambda x, t, amount: network(x, t, amount=getattr(amount, "value", amount)))
    graphed, eager, holder = interface(model, True), interface(model, False), Amount()
    for holder.value in (1.0, 1.0, 1.0, 0.5):
        for amount in (holder, holder.value):
            assert relative_error(graphed(noise(), amount=amount), eager(noise(), amount=amount)) < 1e-6


@interfaces
def test_eight_threads_each_get_the_single_threaded_result(interface, network):
    graphed, eager = (interface(small_model(network), graph) for graph in (True, False))

    def draw(run, seed):
        with in_this_thread():
            return [run(noise(seed, 1 + seed % 2), obs=ds.randn((1, 16), seed)).cpu() for _ in range(3)]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(draw, [graphed] * 8, range(8)))
    torch.testing.assert_close(found, [draw(eager, seed) for seed in range(8)])


@pytest.mark.cuda
def test_threads_on_their_own_streams_share_one_model_and_capture_others():
    shared = mixture(32)

    def draw(seed):
        settings = {"count": 4096, "seed": seed, "steps": 30, "processors": 1 + 3 * (seed % 2)}
        with torch.cuda.stream(torch.cuda.Stream()):
            return [ds.sample(model, **settings).samples.cpu() for model in (shared, mixture(32), shared)]

    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(draw, range(8))), list(map(draw, range(8))))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {}),
        (torch.bfloat16, {}),
        pytest.param(torch.float32, {"precision": "bf16"}, marks=pytest.mark.cuda),
        pytest.param(torch.float32, {"compile": True}, marks=pytest.mark.cuda),
        pytest.param(
            torch.float32, {"compile": True, "precision": "fp16", "processors": 4}, marks=pytest.mark.cuda
        ),
    ],
)
def test_precision_and_compilation_inside_a_graph(dtype, options, network):
    expected = ds.sample(small_model(Small()), count=4, seed=0).samples
    samples = ds.sample(small_model(network.to(dtype)), count=4, seed=0, graph=True, **options).samples
    assert relative_error(samples.cpu(), expected) < 2e-2


@pytest.mark.cuda
def test_lazy_tables_are_filled_before_a_compiled_model_is_captured():
    model = ds.Gaussian([0.0, 1.0], [1.0, 0.25], schedule=ds.NoiseSchedule.from_config({}))
    with torch._dynamo.config.patch(error_on_recompile=True):
        samples = ds.sample(model, count=4, seed=0, compile=True).samples
    assert relative_error(samples.cpu(), ds.sample(model, count=4, seed=0, device="cpu").samples) < 1e-4


@pytest.mark.cuda
def test_a_graph_outlives_the_callers_inference_mode_and_autocast(network):
    model, settings = small_model(network), {"count": 4, "seed": 0}
    with torch.inference_mode(), torch.autocast("cuda"):
        lowered = ds.sample(model, graph=True, **settings).samples
    expected = ds.sample(model, **settings).samples
    torch.testing.assert_close(ds.sample(model, graph=True, **settings).samples, expected)
    with torch.autocast("cuda"):
        torch.testing.assert_close(ds.sample(model, graph=True, **settings).samples, lowered)


def test_a_model_with_graphs_can_be_copied():
    model, settings = ring(), {"count": 4, "seed": 0, "steps": 3}
    expected = ds.sample(model, **settings).samples
    assert torch.equal(ds.sample(copy.deepcopy(model), **settings).samples, expected)


@pytest.mark.parametrize("name", PLANS)
def test_a_module_replays_its_whole_run_without_a_wait(name, captures):
    guidance = {"conditioning": {"amount": 0.7}, "unconditional": {"obs": torch.zeros(1, 16)}, "guidance": 2}
    run, starts = (
        ds.as_module(small_model(Small(), **guidance), plan=PLANS[name]),
        ds.randn((4, 2, *SHAPE), 0),
    )
    with torch.inference_mode():
        expected = [run(start, obs=start.flatten(1)) for start in starts]
    run, starts = run.to(default_device()), starts.to(default_device())
    with torch.inference_mode():
        found = [run(start, obs=start.flatten(1)) for start in starts[:2]]
    with no_waits(), torch.no_grad():
        found += [run(start, obs=start.flatten(1)) for start in starts[2:]]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_device=False)
    assert len(captures) == 1


@pytest.mark.simulated
def test_a_modules_run_is_one_launch_beside_its_copies(network):
    run, start = module(small_model(network), True), noise()
    for _ in range(3):
        with simulated.counting() as spent:
            run(start)
    assert spent.launches == 3


@pytest.mark.parametrize("habit", ["waits", "uploads", "counts"])
def test_a_module_leaves_alone_a_network_that_a_graph_would_break(habit, network, captures):
    calls = []

    def predict(x, t):
        if habit == "counts":
            calls.append(len(x))
        amount = {"waits": lambda: float(t[0] > 0), "uploads": lambda: torch.ones(1).to(x.device)}.get(
            habit, lambda: 1
        )
        return network(x, t, amount=amount())

    run, expected = module(small_model(predict), True), module(small_model(network), False)(noise())
    assert max(relative_error(run(noise()), expected) for _ in range(4)) < 1e-6
    assert (len(captures), len(calls)) == (0, 12 if habit == "counts" else 0)


def test_gradients_flow_through_a_module_on_the_device(network):
    gradients = []
    for each in (Small(), network):
        ds.as_module(small_model(each), steps=3)(noise().to(each.offset.device)).square().sum().backward()
        gradients.append(each.layer.weight.grad.cpu())
    assert relative_error(*gradients) < 1e-4


@pytest.mark.cuda
def test_a_module_can_be_compiled_or_join_the_callers_own_graph(network):
    run, start = module(small_model(network), True), noise()
    expected, graph = run(start), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(start)
    graph.replay()
    compiled = torch.compile(ds.as_module(small_model(network), steps=3), fullgraph=True)
    torch.testing.assert_close([replayed, compiled(start).detach()], [expected] * 2)


@pytest.mark.parametrize("name", ["UniPC-2 log", "DDIM trailing"])
def test_a_peers_graph_gives_its_eager_samples(name, network, captures):
    pytest.importorskip("diffusers")
    graphed, eager = (
        peer_loops()[name](small_model(network), noise(), steps=5, graph=graph) for graph in (True, False)
    )
    with torch.no_grad():
        assert max(relative_error(graphed().samples, eager().samples) for _ in range(2)) < 1e-5
    assert len(captures) == 1
