"""Closed forms for the loss (θ − u)²/2 with u ~ N(0, 1), from θ = 1, at n = 16 and m = 4."""

import math

import pytest
import torch
from torch import nn

from diffsamp.optim import LAWS, ReplicaMSGD, gaussian_sgd, gradient_descent, gradient_flow, msgd_mean, sde

RUN = {"lr": 0.1, "m": 4, "steps": 10}


def identity(x):
    return x


def ones(paths, p=1):
    return torch.ones(paths, p, dtype=torch.float64)


def msgd_paths(loss, theta, steps, law="gaussian"):
    """θ after each step, with every path a replica. `loss` draws its own data."""
    torch.manual_seed(0)
    theta = nn.Parameter(theta)
    optimizer = ReplicaMSGD([theta], lr=0.1, m=4, law=law)
    for _ in range(steps):
        optimizer.zero_grad()
        msgd_mean(loss(theta, torch.randn(2, len(theta), 16)), optimizer).sum().backward()
        optimizer.step()
        yield theta.detach().clone()


def squared_distance(mean, variance, other_mean, other_variance):
    """W₂² between two Gaussians."""
    return (mean - other_mean) ** 2 + (variance**0.5 - other_variance**0.5) ** 2


@pytest.mark.parametrize("law", LAWS)
def test_msgd_moments_and_distance_to_the_sde(law):
    # The second column sees the data −u, which takes the sampling error out of the mean.
    def loss(theta, u):
        return ((theta[:, :1] - u[0]).square() + (theta[:, 1:] + u[0]).square()) / 2

    *_, theta = msgd_paths(loss, ones(10_000, 2), 10, law)
    assert theta.mean() == pytest.approx(0.34868, rel=1e-4)
    assert theta.var() == pytest.approx(0.011558, rel=0.04)
    quantiles = torch.special.ndtri((torch.arange(20_000) + 0.5) / 20_000)
    exact = math.exp(-1) + math.sqrt(0.010808) * quantiles
    assert (theta.flatten().sort().values - exact).square().mean() == pytest.approx(3.81e-4, rel=0.08)


def test_strongly_convex_rate():
    """For the loss (aθ − b)²/2, g − g* = θ²/2 and λ = L = p = Tr σ²(θ*) = 1, with L₁² = 2."""
    paths = msgd_paths(lambda theta, ab: (ab[0] * theta - ab[1]).square() / 2, torch.ones(5000, 1), 70)
    gaps = torch.stack([theta.square().mean() / 2 for theta in paths])
    assert gaps[9] == pytest.approx(0.0705, rel=0.03)
    assert gaps[40:].mean() == pytest.approx(0.00676, rel=0.03)
    rho = 1 - 0.1 * (2 - 0.1) + 2 * 2 * 0.1**2 / 4
    floor = 0.1**2 / (4 * (1 - rho))
    bounds = rho ** torch.arange(1, 71) / 2 + floor
    assert (rho, bounds[9], floor) == pytest.approx((0.82, 0.0826, 0.0139), rel=1e-3)
    assert (gaps < bounds).all()


@pytest.mark.parametrize(
    ("process", "mean", "variance"), [(gaussian_sgd, 0.34868, 0.011558), (sde, 0.36788, 0.010808)]
)
def test_noisy_process_moments(process, mean, variance):
    x = process(identity, 1.0, ones(100_000), **RUN)
    assert x.mean() == pytest.approx(mean, abs=1e-3)
    assert x.var() == pytest.approx(variance, rel=0.015)


@pytest.mark.parametrize(
    ("lr", "gap", "distance"), [(0.1, 0.0192, 3.81e-4), (0.05, 0.0094, 8.98e-5), (0.025, 0.0046, 2.18e-5)]
)
def test_gaps_shrink_with_the_step(lr, gap, distance):
    run = {"lr": lr, "steps": round(1 / lr)}
    descent, flow = (
        process(identity, ones(1), **run).item() for process in (gradient_descent, gradient_flow)
    )
    assert descent == pytest.approx((1 - lr) ** run["steps"], rel=1e-12)
    assert flow == pytest.approx(math.exp(-1), rel=1e-8)
    assert flow - descent == pytest.approx(gap, abs=5e-5)
    # One substep gives both processes the same noise, so their sampling errors cancel.
    discrete = gaussian_sgd(identity, 1.0, ones(10_000), m=4, **run).var().item()
    continuous = sde(identity, 1.0, ones(10_000), m=4, substeps=1, **run).var().item()
    assert squared_distance(descent, discrete, flow, continuous) == pytest.approx(distance, rel=0.01)


def test_flow_is_fourth_order():
    exact = 3**-0.5  # of x′ = −x³ at t = 1
    coarse, fine = (
        gradient_flow(lambda x: x**3, ones(1), lr=1, steps=1, substeps=k) - exact for k in (64, 128)
    )
    assert math.log2(coarse / fine) == pytest.approx(4, abs=0.2)


def test_state_dependent_noise_is_ito():
    """Geometric Brownian motion keeps its mean; read as Stratonovich it would grow by 28%."""
    x = sde(torch.zeros_like, identity, ones(20_000), lr=0.1, m=0.2, steps=10)
    assert x.mean() == pytest.approx(1, abs=0.02)
    assert x.var() == pytest.approx(math.expm1(0.5), rel=0.1)


def test_matrix_sigma():
    root = torch.tensor([[1.0, 0.0, 1.0], [0.5, 2.0, 0.0]], dtype=torch.float64)
    x = gaussian_sgd(torch.zeros_like, lambda x: root[None], ones(50_000, 2), lr=2, m=4, steps=1)
    torch.testing.assert_close(x.T.cov(), root @ root.T, rtol=0.02, atol=0.03)


@pytest.mark.parametrize("process", [gaussian_sgd, sde])
def test_rows_have_their_own_settings_and_ignore_each_other(process):
    path = process(identity, 1.0, ones(3, 2), lr=[0.2, 0.1, 0.3], m=[1, 4, 9], steps=10, path=True)
    assert path.shape == (11, 3, 2)
    assert torch.equal(path[0], ones(3, 2))
    torch.testing.assert_close(path[-1, 1], process(identity, 1.0, ones(2, 2), **RUN)[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": torch.ones(3)}, "start"),
        ({"sigma": torch.eye(2)}, "sigma"),
        ({"lr": -1}, "lr"),
        ({"m": 0}, "m must"),
        ({"steps": -1}, "steps"),
        ({"substeps": 0}, "substeps"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        sde(identity, **{"sigma": 1.0, "start": ones(2, 2), **RUN, **change})
