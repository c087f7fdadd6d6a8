import math

import pytest
import torch

import diffsamp as ds
from diffsamp.models import targets
from helpers import MEAN, SCHEDULES, VARIANCE, gaussian_model


def log_density(mixture, x):
    squares, size = torch.cdist(x.double(), mixture.means) ** 2, x.shape[1]
    logs = (
        mixture.weights.log()
        - squares / (2 * mixture.variances)
        - size / 2 * (2 * math.pi * mixture.variances).log()
    )
    return logs.logsumexp(1)


@pytest.mark.parametrize("schedule", [None, SCHEDULES["flow"], ds.NoiseSchedule.flow(noise_at=0)])
def test_a_mixtures_density_in_40_calls(schedule):
    mixture = targets.mixture(3, seed=5, schedule=schedule)
    data = ds.sample(mixture, count=100, seed=0, steps=60).samples
    assert (ds.log_likelihood(mixture, data) - log_density(mixture, data)).abs().mean() < 0.03


@pytest.mark.parametrize("prediction", ["epsilon", "v", "score", "sample"])
def test_each_prediction_gives_a_gaussians_density(prediction):
    data = MEAN + VARIANCE**0.5 * ds.randn((8, 2, 3), 0)
    expected = torch.distributions.Normal(MEAN, VARIANCE**0.5).log_prob(data).sum((1, 2))
    with torch.inference_mode():
        found = ds.log_likelihood(gaussian_model("betas", prediction), data, max_rows=3)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)


def test_the_estimate_in_many_dimensions_is_unbiased_and_narrows_with_probes():
    factor = ds.randn((100, 100), 1) / 10
    covariance = factor @ factor.T + 0.1 * torch.eye(100)
    model, point = (
        ds.Gaussian(torch.zeros(100), covariance),
        ds.randn((1, 100), 2) @ torch.linalg.cholesky(covariance).T,
    )
    exact = torch.distributions.MultivariateNormal(torch.zeros(100), covariance).log_prob(point)
    one, many = (
        ds.log_likelihood(model, point.expand(200, -1), probes=probes) - exact for probes in (None, 8)
    )
    assert abs(one.mean()) < 0.1 + 3 * one.std() / 200**0.5
    assert 0 < many.std() < 0.6 * one.std()
    assert abs(ds.log_likelihood(model, point, probes=100) - exact) < 0.1


def test_densities_and_edits_are_in_the_datas_units():
    model, data = gaussian_model(shape=(2,)), MEAN + 0.5 * ds.randn((4, 2), 0)
    plain = ds.log_likelihood(model, data)
    model.units = torch.tensor([100.0, 0]), torch.tensor([10.0, 3])
    data = model.decode(data)
    torch.testing.assert_close(ds.log_likelihood(model, data), plain - math.log(30), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        ds.sample(model, noise=ds.invert(model, data).samples).samples, data, atol=0.1, rtol=0
    )
    torch.testing.assert_close(ds.sample(model, start=data, strength=0.002).samples, data, atol=1, rtol=0)


def test_a_model_without_gradients_and_bad_data_are_refused():
    model = gaussian_model()
    with pytest.raises(ValueError, match="no gradient"):
        ds.log_likelihood(ds.wrap(torch.no_grad()(model.fn), model.schedule), torch.zeros(2, 2))
    with pytest.raises(ValueError, match="data contains NaN"):
        ds.log_likelihood(model, torch.full((2, 2), math.nan))
