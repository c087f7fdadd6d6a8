import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import diffsamp as ds
from diffsamp.schedules.predictions import PREDICTIONS
from helpers import (
    MEAN,
    SCHEDULES,
    gaussian_model,
    gaussian_network,
    gaussian_solution,
    recording,
    relative_error,
    settings_for,
    tiny_unet,
)

CONVENTIONS = [(s, p) for s in SCHEDULES for p in PREDICTIONS if s != "flow" or p not in ("epsilon", "score")]


@pytest.mark.parametrize("method", ["auto", "unipc", "ipndm", "midpoint"])
@pytest.mark.parametrize(("name", "prediction"), CONVENTIONS)
def test_every_convention_reaches_the_closed_form(name, prediction, method):
    noise = ds.randn((4, 3), 0)
    samples = ds.sample(gaussian_model(name, prediction), noise=noise, steps=100, method=method).samples
    assert relative_error(samples, gaussian_solution(SCHEDULES[name], noise)) < 2e-3


@pytest.mark.parametrize("shape", [(5,), (2, 7), (2, 3, 4, 5), (1, 2, 3, 2, 2)])
def test_any_sample_shape(shape):
    samples = ds.sample(gaussian_model(), shape, seed=3).samples
    assert samples.shape == shape
    assert relative_error(samples, gaussian_solution(SCHEDULES["betas"], ds.randn(shape, 3))) < 1e-2


def test_zero_snr_needs_a_prediction_that_carries_the_data():
    schedule = ds.NoiseSchedule.from_config({"rescale_betas_zero_snr": True})
    with pytest.raises(ValueError, match="zero terminal SNR"):
        ds.wrap(lambda x, t: x, schedule, "epsilon")

    def unit_gaussian(x, t):
        return torch.zeros_like(x)

    noise = ds.randn((3, 4), 0)
    assert relative_error(ds.sample(ds.wrap(unit_gaussian, schedule, "v"), noise=noise).samples, noise) < 1e-2


@pytest.mark.parametrize("options", [{}, {"max_rows": 4}, {"processors": 4, "tolerance": 0, "max_rows": 6}])
def test_guidance_follows_each_samples_condition(options):
    means, noise = torch.arange(5.0)[:, None], ds.randn((5, 2), 0)
    model = gaussian_model(conditioning={"mean": means}, unconditional={"mean": torch.ones(1, 1)}, guidance=3)
    samples = ds.sample(model, noise=noise, steps=60, **options).samples
    assert relative_error(samples, gaussian_solution(model.schedule, noise, 1 + 3 * (means - 1))) < 1e-3


def test_guidance_is_one_batched_call():
    network, calls = recording(gaussian_network("betas", "epsilon"))
    inputs = {"conditioning": {"mean": torch.ones(1, 1)}, "unconditional": {"mean": torch.zeros(1, 1)}}
    result = ds.sample(ds.wrap(network, SCHEDULES["betas"], guidance=2, **inputs), (3, 2), steps=7)
    assert [len(x) for x, _ in calls] == [6] * 7
    assert (result.rounds, result.evaluations) == (7, 7)


def test_learned_variance_channels_are_dropped():
    network = gaussian_network("betas", "epsilon")
    model = ds.wrap(lambda x, t: torch.cat([network(x, t), 99 + x], 1), SCHEDULES["betas"])
    expected = ds.sample(gaussian_model(), (2, 3, 4), seed=0).samples
    assert torch.equal(ds.sample(model, (2, 3, 4), seed=0).samples, expected)


@pytest.mark.parametrize("steps", [30, 400, 1500])
@pytest.mark.parametrize("method", ["auto", "dpm++2m", "unipc", "ipndm", "midpoint"])
def test_integer_timesteps_are_snapped_before_the_weights(method, steps):
    network, calls = recording(lambda x, t: gaussian_network("betas", "epsilon")(x, t))
    model, noise = ds.wrap(network, SCHEDULES["betas"], integer_timesteps=True), ds.randn((4, 3), 0)
    samples = ds.sample(model, noise=noise, steps=steps, method=method).samples
    assert len(calls) == steps
    assert all(t.dtype == torch.int64 for _, t in calls)
    assert relative_error(samples, gaussian_solution(model.schedule, noise)) < (0.03 if steps == 30 else 5e-3)


def autograd_score(distribution, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(distribution.log_prob(x).sum(), x)[0]


@given(sigma=st.floats(-3, 3).map(lambda power: 10.0**power), rank=st.integers(1, 4))
def test_gaussian_scores_match_autograd(sigma, rank):
    factor, mean, x = (ds.randn(shape, seed).double() for seed, shape in enumerate([(4, rank), (4,), (6, 4)]))
    for covariance in (factor @ factor.T, factor.square().sum(1) * (torch.arange(4) < rank)):
        full = covariance if covariance.ndim == 2 else covariance.diag()
        noisy = distributions.MultivariateNormal(mean, full + sigma**2 * torch.eye(4).double())
        model, expected = ds.Gaussian(mean, covariance), autograd_score(noisy, x)
        assert relative_error(model.score(x, sigma), expected) < 1e-6
        assert relative_error(model.denoise(x, sigma), x + sigma**2 * expected) < 1e-6


@pytest.mark.parametrize("sigma", [1e-6, 1e-3, 0.3, 10, 1e4])
def test_mixture_scores_are_accurate_in_float32_at_every_level(sigma):
    weights, variances = torch.tensor([0.2, 0.5, 0.3]).double(), torch.tensor([0, 0.5, 0]).double()
    means = (3 * ds.randn((3, 20), 0)).double()
    spread = (variances + sigma**2).sqrt()[:, None]
    x = (means + spread * ds.randn((3, 20), 1)).float()
    components = distributions.Independent(distributions.Normal(means, spread), 1)
    expected = autograd_score(
        distributions.MixtureSameFamily(distributions.Categorical(weights), components), x.double()
    )
    model = ds.GaussianMixture(weights, means, variances)
    for row in range(3):
        assert relative_error(model.score(x, sigma)[row], expected[row]) < 1e-3
    assert relative_error(model.denoise(x, sigma), x + sigma**2 * expected) < 1e-3


@pytest.mark.parametrize("method", ds.METHODS)
def test_a_mixture_of_points_is_sampled_with_its_weights(method):
    model = ds.GaussianMixture([0.2, 0.8], [[-1.0], [2.0]], [0, 0])
    samples = ds.sample(model, count=4000, seed=0, **settings_for(method, 200)).samples
    assert torch.minimum((samples + 1).abs(), (samples - 2).abs()).max() < 0.1
    assert (samples > 0).float().mean() == pytest.approx(0.8, abs=0.025)


@pytest.mark.parametrize("method", ["auto", "midpoint", "paper"])
@pytest.mark.parametrize("scale", [1, 1000])
def test_defaults_follow_the_targets_scale(scale, method):
    model = ds.Gaussian(torch.tensor([5.0 * scale]), scale**2)
    samples = ds.sample(model, count=4000, seed=0, method=method, steps=400).samples / scale
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((5, 1), abs=0.06)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ds.GaussianMixture([0.5, 0.7], [[0], [1]], [1, 1]), "distribution"),
        (lambda: ds.GaussianMixture([1.5, -0.5], [[0], [1]], [1, 1]), "distribution"),
        (lambda: ds.GaussianMixture([0.5, 0.5], [[0]], [1, 1]), "means must have shape"),
        (lambda: ds.GaussianMixture([1], [[0]], [-1]), "negative"),
        (lambda: ds.Gaussian([0, 0], [1, 1, 1]), "shape"),
        (lambda: ds.Gaussian([0, 0], [[1, 2], [2, 1]]), "semi-definite"),
        (lambda: ds.Gaussian([float("nan")], 1), "finite"),
        (lambda: ds.wrap(lambda x, t: x, SCHEDULES["vp"], "x0"), "unknown prediction"),
        (lambda: gaussian_model(guidance=2), "unconditional"),
        (
            lambda: ds.sample(gaussian_model(conditioning={"mean": torch.zeros(3, 1)}), (4, 1)),
            "'mean' has 3 rows",
        ),
    ],
)
def test_bad_models_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_load_reads_the_network_and_its_conventions(checkpoint):
    model = ds.load(checkpoint, device="cpu")
    by_hand = ds.wrap(tiny_unet(), SCHEDULES["betas"], "v")
    assert model.shape == (3, 8, 8)
    ours, expected = (ds.sample(each, (2, 3, 8, 8), seed=0, steps=4).samples for each in (model, by_hand))
    assert relative_error(ours, expected) < 1e-4


def test_load_refuses_pickles_and_other_architectures(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    weights = folder / "unet/diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(ValueError, match="no safetensors"):
        ds.load(folder)
    (folder / "unet/config.json").write_text(json.dumps({"_class_name": "UNet2DConditionModel"}))
    with pytest.raises(ValueError, match="UNet2DConditionModel"):
        ds.load(folder)


def test_a_wrapped_network_gives_denoiser_and_score():
    x, model = ds.randn((3, 2), 0).double(), gaussian_model("vp", "v")
    torch.testing.assert_close(model.score(x, 2.0), (MEAN - x) / 4.25)
    torch.testing.assert_close(model.denoise(x, 2.0), MEAN + (x - MEAN) / 17)


@pytest.mark.parametrize("method", ["auto", "sde", "midpoint"])
def test_a_flow_may_run_from_noise_to_data(method):
    usual = gaussian_model("flow", "flow")
    turned = ds.wrap(
        lambda x, time: -usual.fn(x, 1000 * (1 - time)), ds.NoiseSchedule.flow(noise_at=0), "flow"
    )
    ours, expected = (ds.sample(model, (8, 3), seed=0, method=method).samples for model in (turned, usual))
    assert relative_error(ours, expected) < 1e-3


def test_each_row_of_conditioning_may_have_several_samples():
    means, noise = torch.tensor([[-5.0], [5.0]]), ds.randn((6, 3), 0)
    expected = ds.sample(
        gaussian_model(conditioning={"mean": means.repeat_interleave(3, 0)}), noise=noise
    ).samples
    assert torch.equal(
        ds.sample(gaussian_model(conditioning={"mean": means}), noise=noise, max_rows=4).samples, expected
    )
    assert relative_error(ds.as_module(gaussian_model())(noise, mean=means), expected) < 1e-6
    with pytest.raises(ValueError, match="has 2 rows"):
        ds.sample(gaussian_model(conditioning={"mean": means}), noise=noise[:5])
