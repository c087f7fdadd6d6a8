"""`as_module`: eager, differentiated, compiled, exported and in ONNX Runtime."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._inductor import config as inductor

import diffsamp as ds
from devices.subjects import PLANS, SHAPE, Small, small_model
from diffsamp.models.targets import ring
from helpers import SCHEDULES, gaussian_model, gaussian_solution, relative_error

GUIDED = {"conditioning": {"amount": 0.7}, "unconditional": {"obs": torch.zeros(1, 16)}, "guidance": 2}
every_plan = pytest.mark.parametrize("name", PLANS)


def inputs(count, seed=0):
    return ds.randn((count, *SHAPE), seed), ds.randn((count, 16), seed + 1)


def module(name):
    return ds.as_module(small_model(Small().eval(), **GUIDED), plan=PLANS[name])


def sampled(name, noise, obs):
    model = small_model(Small(), **GUIDED | {"conditioning": {"amount": 0.7, "obs": obs}})
    return ds.sample(model, noise=noise, plan=PLANS[name]).samples


def assert_samples(run, name, counts=(3, 1, 7)):
    for count in counts:
        noise, obs = inputs(count, count)
        assert relative_error(run(noise, obs=obs).detach(), sampled(name, noise, obs)) < 1e-5


def with_dynamic_batch(*names, **limits):
    return {name: {0: torch.export.Dim("batch", **limits)} for name in names}


@every_plan
def test_it_is_sample_with_new_conditioning(name):
    assert_samples(module(name), name)
    assert_samples(copy.deepcopy(module(name)), name)


@pytest.mark.parametrize("method", ["auto", "midpoint"])
def test_it_reaches_the_closed_form_and_its_derivatives(method):
    noise, mean = ds.randn((4, 3), 0).double().requires_grad_(), ds.randn((4, 1), 1).double().requires_grad_()
    found = ds.as_module(gaussian_model(), steps=150, method=method)(noise, mean=mean)
    exact = gaussian_solution(SCHEDULES["betas"], noise, mean)
    gradients = (torch.autograd.grad(each.square().sum(), (noise, mean)) for each in (found, exact))
    torch.testing.assert_close(found, exact, atol=2e-3, rtol=0)
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)


@every_plan
def test_gradients_agree_with_finite_differences(name):
    run, (noise, obs) = module(name).double(), (part.double().requires_grad_() for part in inputs(2))
    weight = run.network.layer.weight.detach().requires_grad_()

    def samples(noise, obs, weight):
        return torch.func.functional_call(run, {"network.layer.weight": weight}, noise, {"obs": obs})

    assert torch.autograd.gradcheck(samples, (noise, obs, weight), fast_mode=True, check_forward_ad=True)


@every_plan
def test_vmap_over_conditioning_alone(name):
    run, (noise, obs) = module(name), inputs(3)
    found = torch.vmap(lambda row: run(noise, obs=row[None]))(obs)
    torch.testing.assert_close(
        found, torch.stack([run(noise, obs=row[None]) for row in obs]), atol=1e-4, rtol=1e-4
    )


@every_plan
@pytest.mark.traces
@inductor.patch({"cpp.vec_isa_ok": True})  # probing the compiler outlasts the test
def test_it_compiles_whole(name):
    torch.compiler.reset()
    backend = "inductor" if name == "auto" else "aot_eager"
    assert_samples(torch.compile(module(name), fullgraph=True, backend=backend), name, (3, 5))


@every_plan
@pytest.mark.traces
def test_it_exports_with_a_dynamic_batch_and_leaves_ordinary_calls_sound(name, tmp_path):
    run, (noise, obs) = module(name), inputs(4)
    program = torch.export.export(
        run, (noise,), {"obs": obs}, dynamic_shapes=with_dynamic_batch("noise", "obs")
    )
    torch.export.save(program, tmp_path / "run.pt2")
    assert_samples(program.module(), name)
    assert_samples(run, name)


@every_plan
@pytest.mark.traces
def test_it_runs_in_onnx_runtime(name, tmp_path):
    import onnxruntime

    noise, obs = inputs(4)
    shapes = with_dynamic_batch("noise", "obs")
    program = torch.export.export(module(name), (noise,), {"obs": obs}, dynamic_shapes=shapes)
    torch.onnx.export(program, f=tmp_path / "run.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "run.onnx")

    def run(noise, obs):
        return torch.from_numpy(session.run(None, {"noise": noise.numpy(), "obs": obs.numpy()})[0])

    assert_samples(run, name)


@pytest.mark.parametrize("kind", ["closure", "mixture", "checkpoint"])
@pytest.mark.traces
def test_other_kinds_of_model_export(kind, request):
    network = Small()
    models = {
        "closure": lambda: small_model(lambda x, t: network(x, t)),
        "mixture": lambda: ring(SCHEDULES["betas"]),
        "checkpoint": lambda: ds.load(request.getfixturevalue("checkpoint"), device="cpu"),
    }
    model = models[kind]()
    # diffusers' UNet takes another path from 64 samples on.
    noise, other = (ds.randn((count, *model.shape), count) for count in (3, 5))
    program = torch.export.export(
        ds.as_module(model, steps=2), (noise,), dynamic_shapes=with_dynamic_batch("noise", max=63)
    )
    assert (
        relative_error(program.module()(other).detach(), ds.sample(model, noise=other, steps=2).samples)
        < 1e-4
    )


def test_casts_and_state_dicts_reach_the_network_and_not_the_plan():
    run, (noise, obs) = module("banded"), inputs(3)
    assert set(run.state_dict()) == {"network.layer.weight", "network.offset"}
    assert 0 < relative_error(run.half()(noise, obs=obs).detach(), sampled("banded", noise, obs)) < 5e-3
    run.float().network.load_state_dict(Small().state_dict())
    assert_samples(run, "banded")


def test_eight_threads_each_get_the_single_threaded_result():
    run, model = module("parallel and banded"), ring()

    def draw(seed):
        noise, obs = inputs(1 + seed, seed)
        settings = {"count": 50, "seed": seed, "method": "midpoint", "processors": 1 + seed % 3}
        return run(noise, obs=obs).detach(), ds.sample(model, **settings).samples

    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(
            list(pool.map(draw, range(24))), list(map(draw, range(24))), atol=0, rtol=0
        )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: module("auto")(torch.ones(2, 3)), r"needs \(count, 2, 2, 4\)"),
        (lambda: module("auto")(torch.ones(2, *SHAPE).long()), "floating-point"),
        (lambda: module("auto")(inputs(2)[0], obs=inputs(3)[1]), "'obs' has 3 rows"),
        (lambda: ds.as_module(ring())(torch.ones(2, 2), obs=1), "takes no conditioning"),
        (lambda: ds.as_module(Small()), "use diffsamp.load"),
        (lambda: ds.as_module(ring(), processors=4), "'processors'"),
        (lambda: ds.as_module(ring(), plan=ds.make_plan(ring().schedule, "midpoint")), "schedule_seed"),
    ],
)
def test_bad_calls_name_their_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
