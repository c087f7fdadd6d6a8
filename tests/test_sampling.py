import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import diffsamp as ds
from diffsamp.models.targets import ring
from helpers import SCHEDULES, gaussian_model, gaussian_network, recording, relative_error, settings_for


def test_import_loads_neither_diffusers_nor_triton():
    code = "import sys, diffsamp; assert not {'diffusers', 'triton'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("processors", [1, 5])
@pytest.mark.parametrize("method", ds.METHODS)
def test_a_sample_depends_on_its_seed_and_index_alone(method, processors):
    model, settings = gaussian_model(), settings_for(method) | {"seed": 5, "processors": processors}
    whole = ds.sample(model, (7, 3), **settings).samples
    torch.testing.assert_close(ds.sample(model, (7, 3), max_rows=3 * processors, **settings).samples, whole)
    torch.testing.assert_close(ds.sample(model, (1, 3), first=4, **settings).samples, whole[4:5])
    assert not torch.allclose(ds.sample(model, (7, 3), **settings | {"seed": 6}).samples, whole)


def test_without_a_seed_the_noise_decides():
    noise, settings = ds.randn((4, 3), 0), settings_for("midpoint")
    whole = ds.sample(gaussian_model(), noise=noise, **settings).samples
    torch.testing.assert_close(ds.sample(gaussian_model(), noise=noise[2:], **settings).samples, whole[2:])


def test_a_drawn_seed_is_reported_and_the_global_generator_is_untouched():
    before = torch.get_rng_state()
    first, second = (ds.sample(ring(), count=4, method="paper", steps=100) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(first.samples, second.samples)
    assert torch.equal(
        ds.sample(ring(), count=4, method="paper", steps=100, seed=first.seed).samples, first.samples
    )


@pytest.mark.parametrize("name", ["betas", "flow"])
@pytest.mark.parametrize("method", ds.METHODS)
def test_parallel_at_tolerance_zero_equals_sequential(method, name):
    model, settings = ring(SCHEDULES[name]), settings_for(method) | {"count": 6, "seed": 0}
    sequential = ds.sample(model, **settings)
    parallel = ds.sample(model, processors=8, tolerance=0, **settings)
    assert relative_error(parallel.samples, sequential.samples) < 1e-5
    assert parallel.rounds <= sequential.rounds


@given(steps=st.integers(1, 30), processors=st.integers(2, 40), segments=st.integers(1, 5))
def test_any_window_equals_sequential(steps, processors, segments):
    noise = ds.randn((3, 2), steps).double()
    settings = {"noise": noise, "method": "midpoint", "steps": steps, "segments": min(segments, steps)}
    parallel = ds.sample(ring(), processors=processors, tolerance=0, **settings)
    assert relative_error(parallel.samples, ds.sample(ring(), **settings).samples) < 1e-9


@pytest.mark.parametrize("method", ds.METHODS)
def test_the_default_tolerance_saves_rounds_and_keeps_the_samples(method):
    settings = settings_for(method) | {"count": 32, "seed": 0}
    parallel = ds.sample(ring(), processors=16, **settings)
    assert relative_error(parallel.samples, ds.sample(ring(), **settings).samples) < 2e-3
    assert parallel.converged
    assert parallel.rounds <= 40


def test_a_guess_that_breaks_the_model_does_not_spoil_the_result():
    network = gaussian_network("betas", "epsilon")

    def brittle(x, t):
        return torch.where((t < t.max() - 300)[:, None], torch.nan, network(x, t))

    settings = {"shape": (1, 3), "seed": 0, "steps": 20}
    parallel = ds.sample(ds.wrap(brittle, SCHEDULES["betas"]), processors=20, tolerance=0, **settings)
    assert relative_error(parallel.samples, ds.sample(gaussian_model(), **settings).samples) < 1e-5


@pytest.mark.parametrize(("options", "widest"), [({}, 256), ({"max_rows": 20}, 16), ({"max_rows": 3}, 3)])
def test_rows_a_call_are_bounded_and_counted(options, widest):
    network, calls = recording(gaussian_network("betas", "epsilon"))
    result = ds.sample(
        ds.wrap(network, SCHEDULES["betas"]), (32, 3), seed=0, processors=8, steps=12, **options
    )
    assert max(len(x) for x, _ in calls) == widest
    assert 12 * 32 <= sum(len(x) for x, _ in calls) <= result.evaluations * 32
    assert options or len(calls) == result.rounds


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.tensors += [
            (t.device.type, t.dtype, t.numel()) for t in tree_leaves(result) if torch.is_tensor(t)
        ]
        return result


@pytest.mark.parametrize("method", ds.METHODS)
def test_a_sequential_run_reads_nothing_back_and_sends_no_float64(method):
    # The meta device has no values, so any read on the host raises.
    model = ds.wrap(lambda x, t: x * t[:, None], SCHEDULES["betas"], integer_timesteps=True)
    with Allocations() as seen:
        result = ds.sample(model, (3, 2), seed=0, device="meta", check_finite=False, **settings_for(method))
    assert result.samples.is_meta
    assert not [entry for entry in seen.tensors if entry[:2] == ("meta", torch.float64)]


@pytest.mark.parametrize("method", ["auto", "midpoint", "paper"])
def test_no_tensor_grows_with_the_step_count(method):
    def largest(steps):
        plan = ds.make_plan(SCHEDULES["edm"], method, steps)
        with Allocations() as seen:
            ds.sample(ds.wrap(lambda x, t: 0 * x, SCHEDULES["edm"]), (2, 2), seed=0, plan=plan)
        return max(size for *_, size in seen.tensors)

    assert largest(900) == largest(300)


def test_previews_show_the_denoised_estimate_and_can_end_the_run():
    model, previews = gaussian_model("edm", "epsilon"), []

    def callback(preview):
        previews.append(preview)
        if preview.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ds.sample(model, (2, 3), seed=0, callback=callback, progress=True)
    assert [preview.round for preview in previews] == [0, 1, 2, 3]
    for preview in previews:
        torch.testing.assert_close(
            preview.denoised, model.denoise(preview.x, preview.sigma), atol=1e-4, rtol=0
        )


def test_half_precision_models_get_half_inputs_and_a_float32_state():
    class Half(torch.nn.Linear):
        def forward(self, x, t):
            assert (x.dtype, t.dtype) == (torch.bfloat16, torch.float32)
            return gaussian_network("betas", "v")(x, t)

    half = ds.sample(
        ds.wrap(Half(1, 1).bfloat16(), SCHEDULES["betas"], "v"), (8, 8), seed=0, steps=200
    ).samples
    assert half.dtype == torch.float32
    assert relative_error(half, ds.sample(gaussian_model(), (8, 8), seed=0, steps=200).samples) < 3e-3


def test_precision_and_compile_change_only_rounding():
    matrix = 0.2 * ds.randn((4, 4), 0)
    model = ds.wrap(lambda x, t: (x @ matrix).tanh(), SCHEDULES["betas"], "v")
    plain, lowered, compiled = (
        ds.sample(model, (3, 4), seed=0, **options).samples
        for options in ({}, {"precision": "bf16"}, {"compile": True})
    )
    assert 1e-6 < relative_error(lowered, plain) < 2e-2
    assert relative_error(compiled, plain) < 1e-5


@pytest.mark.parametrize("processors", [1, 4])
def test_a_nan_is_traced_to_its_noise_level(processors):
    model = ds.wrap(lambda x, t: 0 * x * (t[:, None] - 2.5).log(), SCHEDULES["edm"], "sample")
    with pytest.raises(ds.ModelOutputError, match=r"NaN or infinity at noise level σ = 2 "):
        ds.sample(model, (2, 2), sigmas=[8, 4, 2, 1, 0], processors=processors)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"shape": (4, 3)}, r"needs \(count, 2\)"),
        ({"shape": (0, 2)}, "at least 1"),
        ({"shape": None}, "give shape"),
        ({"noise": torch.zeros(3, 2)}, "differs from the noise"),
        ({"noise": torch.full((4, 2), torch.nan)}, "noise contains NaN"),
        ({"method": "euler"}, "unknown method 'euler'; choose from auto"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 10**9}, "steps must be at most"),
        ({"processors": 0}, "processors must be at least 1"),
        ({"tolerance": -1}, "tolerance"),
        ({"sweeps": 3}, "two or more processors"),
        ({"segments": 2}, "method 'auto' has no option 'segments'"),
        ({"method": "midpoint", "steps": 3, "segments": 4}, "at least 4 steps"),
        ({"sigmas": [1, 2, 0]}, "descend"),
        ({"sigmas": [2, 1, 0], "steps": 5}, "already sets"),
        ({"precision": "fp8"}, "unknown precision"),
    ],
)
def test_bad_requests_name_their_cause(settings, cause):
    with pytest.raises(ValueError, match=cause):
        ds.sample(ring(), **{"shape": (4, 2)} | settings)


@pytest.mark.parametrize(
    ("output", "cause"), [(torch.zeros(2, 1), r"returned shape \(2, 1\)"), (None, "NoneType")]
)
def test_bad_outputs_name_their_cause(output, cause):
    with pytest.raises(ds.ModelOutputError, match=cause):
        ds.sample(ds.wrap(lambda x, t: output, SCHEDULES["vp"]), (2, 3))
