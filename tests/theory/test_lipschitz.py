import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diffsamp as ds
from diffsamp.reproduce.two_modes import two_modes
from diffsamp.theory import estimate_lipschitz, jacobian_norm
from diffsamp.training import from_array, train
from helpers import SCHEDULES, VARIANCE, gaussian_model, gaussian_network


def closed_form(estimate, least_variance):
    return estimate.sigmas**2 / (estimate.sigmas**2 + least_variance)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("least", [0, 0.5])
def test_gaussians_match_the_closed_form_at_every_level(least, gradients):
    target = ds.Gaussian(torch.ones(300), torch.linspace(least, 10, 300))
    estimate = estimate_lipschitz(target, (4, 300), levels=8, gradients=gradients)
    ratio = estimate.per_level / closed_form(estimate, least)
    assert 0.97 < ratio.min() <= ratio.max() < 1.0001
    assert estimate.value == pytest.approx(1, abs=1e-3)
    assert "from below" in repr(estimate)


@pytest.mark.parametrize(
    ("name", "prediction"), [("betas", "epsilon"), ("vp", "v"), ("edm", "score"), ("flow", "flow")]
)
def test_every_convention_gives_the_same_curve(name, prediction):
    estimate = estimate_lipschitz(gaussian_model(name, prediction), (2, 3, 2), levels=[10, 0.5, 0.2])
    torch.testing.assert_close(estimate.per_level, closed_form(estimate, VARIANCE), rtol=1e-3, atol=0)


@pytest.mark.parametrize("prediction", ["epsilon", "sample"])
@pytest.mark.parametrize("hide", ["no_grad", "numpy"])
def test_a_model_without_gradients_is_noticed(hide, prediction):
    network = gaussian_network("betas", prediction)
    hidden = {
        "no_grad": torch.no_grad()(network),
        "numpy": lambda x, t: network(torch.from_numpy(x.numpy()), t),
    }
    estimate = estimate_lipschitz(
        ds.wrap(hidden[hide], SCHEDULES["betas"], prediction), (2, 8), levels=[3, 0.3]
    )
    torch.testing.assert_close(estimate.per_level, closed_form(estimate, VARIANCE), rtol=0.01, atol=0)


def test_two_modes_are_smooth_where_their_points_are():
    model = two_modes(400, 1e-4)
    estimate = estimate_lipschitz(model, (128, 400), iterations=3)
    assert 2.5 < estimate.value <= estimate.largest.max() < 20
    for sigma in (1, 0.3, 0.1):
        spread = sigma**2 + 1e-4
        expected = sigma**2 * (400 / spread - 1) / spread
        assert jacobian_norm(model, torch.zeros(1, 400), sigma).item() == pytest.approx(expected, rel=1e-6)


def linear(matrix):
    """A model whose τ∇s at σ = 1 is `matrix`."""
    return ds.wrap(lambda x, t: x @ matrix.T, SCHEDULES["edm"], "score")


def test_it_is_the_operator_norm_and_not_the_largest_eigenvalue():
    matrix = -torch.eye(200)
    matrix[0, 1] = 5
    found = jacobian_norm(linear(matrix), ds.randn((3, 200), 0), 1)
    np.testing.assert_allclose(found, torch.linalg.matrix_norm(matrix, 2), rtol=0.01)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 1000), st.booleans())
def test_it_is_a_lower_bound_that_becomes_exact(size, iterations, seed, gradients):
    matrix, x = ds.randn((2, size, size), seed).double()
    ratio = jacobian_norm(linear(matrix), x, 1, iterations=iterations, gradients=gradients)
    ratio /= torch.linalg.matrix_norm(matrix, 2)
    assert ratio.max() < 1 + 1e-6
    assert iterations < size or ratio.min() > 1 - 1e-6


def test_a_unet_matches_its_full_jacobian(checkpoint):
    model, x = ds.load(checkpoint, device="cpu"), ds.randn((1, 3, 8, 8), 0)
    rows = x.expand(192, -1, -1, -1).clone().requires_grad_()
    (jacobian,) = torch.autograd.grad(model.score(rows, 1.0), rows, torch.eye(192).view(rows.shape))
    with torch.inference_mode():
        found = jacobian_norm(model, x.clone(), 1.0, iterations=12)
    assert found.item() == pytest.approx(torch.linalg.matrix_norm(jacobian.flatten(1), 2).item(), rel=0.02)


def test_the_units_of_training_data_do_not_matter(tmp_path):
    data = ds.randn((64, 2), 0).numpy()
    plain, scaled = (
        estimate_lipschitz(
            train(from_array(values), tmp_path / name, steps=20, width=8), count=4, levels=[1, 0.3]
        )
        for name, values in [("plain", data), ("scaled", 1000 + 64 * data)]
    )
    torch.testing.assert_close(plain.norms, scaled.norms, rtol=1e-3, atol=0)


def test_each_point_keeps_its_conditioning_across_calls():
    scales = torch.arange(1.0, 6.0)
    model = ds.wrap(
        lambda x, t, scale: -scale * x, SCHEDULES["edm"], "score", conditioning={"scale": scales[:, None]}
    )
    state = torch.get_rng_state()
    estimate = estimate_lipschitz(model, data=torch.ones(5, 3), levels=[1], quantile=0.5, max_rows=2)
    np.testing.assert_allclose(estimate.norms[0], scales, rtol=1e-5)
    assert (estimate.value, estimate.largest.item()) == pytest.approx((3, 5), rel=1e-5)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantile": 99}, "quantile"),
        ({"levels": 0}, "levels"),
        ({"levels": []}, "levels"),
        ({"levels": [1000]}, "range"),
        ({"iterations": 0}, "iterations"),
        ({"data": torch.ones(2, 2)}, "already sets"),
        ({"shape": None, "data": torch.full((2, 2), torch.nan)}, "finite"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        estimate_lipschitz(gaussian_model(), **{"shape": (2, 2), **settings})


@pytest.mark.parametrize("gradients", [True, False])
def test_a_broken_model_is_named(gradients):
    with pytest.raises(ds.ModelOutputError, match="σ = 1"):
        jacobian_norm(linear(torch.full((2, 2), torch.nan)), torch.ones(1, 2), 1, gradients=gradients)
