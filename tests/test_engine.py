"""The step is pure, plans never change, and nothing that a run keeps can reach another."""

import gc
import weakref
from dataclasses import FrozenInstanceError
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import diffsamp as ds
from devices.subjects import PLANS, Small, small_model
from diffsamp.engine import Row, State, step
from diffsamp.engine.ranks import exchange_device
from diffsamp.evaluation.reference import converged
from diffsamp.plans import NOISE, TablePlan
from diffsamp.support.devices import upload
from diffsamp.theory import jacobian_norm
from helpers import SCHEDULES, gaussian_model, gaussian_network, relative_error


@given(depth=st.integers(1, 5), known=st.integers(0, 4))
def test_the_step_is_its_formula_and_changes_nothing(depth, known):
    (a, b, carry, spread, *weights), tensors = ds.randn((4 + depth,), 0), ds.randn((8, 2, 3), depth)
    x, output, noise, *history = tensors[: 3 + min(known, depth - 1)]
    state = step(Row(a, b, carry, spread, weights), State(x, tuple(history)), output, noise)
    stored = [a * x + b * output, *history]
    torch.testing.assert_close(state.x, carry * x + spread * noise + sum(map(torch.mul, weights, stored)))
    torch.testing.assert_close(state.history, tuple(stored[: depth - 1]))
    assert torch.equal(tensors, ds.randn((8, 2, 3), depth))


def test_a_plan_cannot_be_changed():
    model, weights = gaussian_model(), np.ones((2, 1))
    before = ds.sample(model, (2, 3), seed=0).samples
    plan = ds.make_plan(model.schedule)
    with pytest.raises(RuntimeError, match="Inplace update"):
        plan.weights[:] *= 2
    plan.weights.numpy()[:] *= 2
    plan.levels()[:] = 1
    assert torch.equal(ds.sample(model, (2, 3), seed=0).samples, before)
    for each in (plan, ds.make_plan(model.schedule, "midpoint")):
        with pytest.raises(FrozenInstanceError):
            each.depth = 1
    own = TablePlan.sequential(np.array([2.0, 1, 0]), np.ones(2), weights, NOISE)
    weights *= 2
    assert own.weights.max() == 1


@pytest.mark.traces
def test_tracing_a_sample_call_leaves_no_stand_in_behind():
    model = ds.wrap(lambda x, t: x * model.schedule.sigma(t)[:, None] / 200, ds.NoiseSchedule.from_config({}))
    plan = ds.make_plan(model.schedule, steps=3)

    class Sampling(torch.nn.Module):
        def forward(self, noise):
            return ds.sample(model, noise=noise, plan=plan, check_finite=False).samples

    noise = ds.randn((2, 3), 0)
    program = torch.export.export(Sampling(), (noise,))
    assert type(Sampling()(noise)) is torch.Tensor
    torch.testing.assert_close(Sampling()(noise), program.module()(noise))


def test_nothing_outlives_its_model():
    model = ds.Gaussian([0.0, 1.0], [1.0, 2.0])
    ds.sample(model, count=2, processors=2)
    left = [weakref.ref(part) for part in (model, model.schedule, ds.make_plan(model.schedule))]
    del model
    gc.collect()
    assert [part() for part in left] == [None] * 3


@pytest.mark.parametrize("options", [{}, {"processors": 3, "tolerance": 0}])
def test_a_model_or_a_callback_may_edit_what_it_is_given(options):
    network, noise = gaussian_network("betas", "epsilon"), ds.randn((1, 3), 0)

    def careless(x, t):
        output = network(x, t)
        x.zero_(), t.zero_()
        return output

    def callback(preview):
        preview.x.zero_(), preview.sigma.zero_()

    for _ in range(2):
        found = ds.sample(ds.wrap(careless, SCHEDULES["betas"]), noise=noise, callback=callback, **options)
        assert relative_error(found.samples, ds.sample(gaussian_model(), noise=noise).samples) < 1e-5


def test_a_mistyped_argument_is_named_as_such():
    with pytest.raises(TypeError, match="unexpected keyword argument 'procesors'"):
        ds.sample(gaussian_model(), (2, 3), procesors=4)


def test_default_rows_shrink_until_they_fit():
    network = gaussian_network("betas", "epsilon")

    def cramped(x, t):
        if len(x) > 5:
            raise torch.OutOfMemoryError
        return network(x, t)

    model, settings = ds.wrap(cramped, SCHEDULES["betas"]), {"shape": (32, 3), "seed": 0}
    torch.testing.assert_close(
        ds.sample(model, **settings).samples, ds.sample(gaussian_model(), **settings).samples
    )
    with pytest.raises(torch.OutOfMemoryError):
        ds.sample(model, max_rows=8, **settings)


class WeightCasts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._to_copy.default and args[0].shape == (16, 16)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("replayable", [False, True])
def test_half_precision_casts_weights_once_a_run_and_follows_their_edits(replayable):
    network, settings = Small().requires_grad_(not replayable), {"count": 2, "seed": 0, "precision": "bf16"}
    model = small_model(network)
    model.replayable = replayable
    for _ in range(2):
        with WeightCasts() as casts:
            samples = ds.sample(model, **settings).samples
        assert casts.count <= 1
        assert 1e-6 < relative_error(samples, ds.sample(model, count=2, seed=0).samples) < 2e-2
        network.layer.weight.data *= -1
    assert network.layer.weight.dtype == torch.float32


def test_offloaded_and_compressed_weights_do_not_mislead():
    from accelerate import cpu_offload
    from diffusers.hooks import apply_layerwise_casting

    settings, compressed, rounded = {"count": 2, "seed": 0, "plan": PLANS["auto"]}, Small(), Small()
    expected = ds.sample(small_model(Small()), **settings).samples
    torch.testing.assert_close(
        ds.sample(small_model(cpu_offload(Small(), "cpu")), **settings).samples, expected
    )
    apply_layerwise_casting(compressed, torch.float8_e4m3fn, torch.float32)
    rounded.layer.to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(
        *(ds.sample(small_model(each), **settings).samples for each in (compressed, rounded))
    )


@pytest.mark.parametrize(
    "measure",
    [
        lambda model: converged(model, torch.ones(1, 2), 2),
        lambda model: ds.make_teacher(model, 1200),
        lambda model: jacobian_norm(model, torch.ones(1, 2), 1.0),
    ],
)
def test_references_teachers_and_derivatives_use_true_float32(measure, request):
    renamed, seen = torch.__version__ >= "2.9", []
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv if renamed else torch.backends.cudnn
    name, on, off = ("fp32_precision", "tf32", "ieee") if renamed else ("allow_tf32", True, False)
    for switch in switches:
        request.addfinalizer(partial(setattr, switch, name, getattr(switch, name)))
        setattr(switch, name, on)
    model = ds.wrap(
        lambda x, t: seen.append({getattr(each, name) for each in switches}) or x, SCHEDULES["vp"], shape=(2,)
    )
    measure(model)
    assert seen[0] == {off}
    assert {getattr(switch, name) for switch in switches} == {on}


@pytest.mark.parametrize(("device", "staged"), [("cuda", True), ("mps", False)])
def test_only_cuda_is_sent_host_memory_without_waiting(device, staged, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking)
    assert upload(torch.ones(2), torch.device(device)) is staged


@pytest.mark.parametrize(
    ("backends", "device", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo", "mps", "cpu"),
    ],
)
def test_tensors_are_exchanged_where_the_group_has_a_backend(backends, device, expected):
    assert exchange_device(backends, torch.device(device)) == torch.device(expected)
