"""Both forms of the mixture score against its definition in float64."""

import pytest
import torch

import diffsamp as ds
from diffsamp.support.devices import default_device
from diffsamp_kernels import mixture
from helpers import relative_error

DEVICE = default_device()


def definition(x, sigma, weights, means, variances):
    """(denoised, score)."""
    away, spread = x.double()[:, None] - means, variances + sigma.double()[:, None] ** 2
    logits = weights.log() - 0.5 * (x.shape[1] * spread.log() + away.square().sum(2) / spread)
    posterior = logits.softmax(1)[..., None]
    denoised = (posterior * (means + (variances / spread)[..., None] * away)).sum(1)
    return denoised, -(posterior * away / spread[..., None]).sum(1)


def target(total, size, shared):
    """A third of the components have no weight, so that a first tile can be empty."""
    weights = ds.randn((total,), 0).double().exp() * (torch.arange(total) >= total // 3)
    variances = torch.full((total,), 0.1) if shared else ds.randn((total,), 1).clamp(min=0)
    return weights / weights.sum(), ds.randn((total, size), 2).double(), variances.double()


@pytest.fixture(params=["chosen", "tiled", "fused"])
def estimate(request, monkeypatch):
    monkeypatch.setattr(mixture, "CPU_TILE", 64)
    form = mixture.tiled_estimate if request.param == "tiled" else mixture.mixture_estimate
    if request.param == "fused":
        form = pytest.importorskip("diffsamp_kernels.mixture_triton").fused_estimate

    def both(x, sigma, *parameters):
        x, sigma = x.to(DEVICE), sigma.to(DEVICE)
        components = mixture.Components.of(*parameters, x)
        return [form(x, sigma, components, score).cpu() for score in (False, True)]

    return both


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("count", "total", "size"), [(1, 1, 1), (70, 5, 2), (9, 61, 37), (3, 13, 128), (3, 450, 100)]
)
def test_mixture_equals_its_definition(estimate, count, total, size, shared):
    parameters, sigma = target(total, size, shared), torch.logspace(-2, 9, count)
    x = parameters[1][-1].float() + sigma[:, None] * ds.randn((count, size), 3)
    for actual, expected in zip(
        estimate(x, sigma, *parameters), definition(x, sigma, *parameters), strict=True
    ):
        assert max(map(relative_error, actual, expected)) < 2e-4


@pytest.mark.parametrize("sigma", [1e-2, 1e-4])
def test_near_duplicates_far_from_the_origin_are_told_apart(estimate, sigma):
    means = (3 * ds.randn((1, 50), 0) + 0.2 * sigma * ds.randn((40, 50), 1)).double()
    parameters = torch.full((40,), 1 / 40).double(), means, torch.zeros(40).double()
    x, levels = means[:6].float() + sigma * ds.randn((6, 50), 2), torch.full((6,), sigma)
    score = estimate(x, levels, *parameters)[1]
    # Float32 holds the means themselves to about 1e-7·3/σ of the noise.
    assert relative_error(score, definition(x, levels, *parameters)[1]) < 1e-6 / sigma


@pytest.mark.parametrize("shared", [False, True])
def test_the_score_is_differentiable_across_tiles(monkeypatch, shared):
    monkeypatch.setattr(mixture, "CPU_TILE", 8)
    model, x = ds.GaussianMixture(*target(12, 3, shared)), ds.randn((3, 3), 5).double()
    with torch.inference_mode():
        model.score(x, 0.7)
    assert torch.autograd.gradcheck(lambda x: model.score(x, 0.7), x.requires_grad_(), check_forward_ad=True)


def test_devices_without_float64_get_the_same_score_from_differences():
    parameters, x, sigma = target(20, 6, False), ds.randn((5, 6), 3), torch.full((5,), 0.3)
    assert {part.dtype for part in mixture.Components.of(*parameters, x.to("meta"))} == {torch.float32}
    narrow = mixture.Components.of(*parameters, x)._replace(wide_means=x[:0])
    assert (
        relative_error(mixture.tiled_estimate(x, sigma, narrow, True), definition(x, sigma, *parameters)[1])
        < 1e-5
    )


def test_forward_derivatives_avoid_the_fused_forms():
    parameters, x, sigma = target(9, 20, True), ds.randn((2, 20), 3), torch.full((2,), 3.0)
    model = ds.GaussianMixture(*parameters)
    actual = torch.func.jvp(lambda x: model.score(x, sigma), (x,), (x,))[1]
    assert (
        relative_error(actual, torch.func.jvp(lambda x: definition(x, sigma, *parameters)[1], (x,), (x,))[1])
        < 1e-4
    )
