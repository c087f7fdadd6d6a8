import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from diffsamp.optim import LAWS, sample_weights
from diffsamp.optim.streams import signed_uniform, to_normal
from diffsamp_kernels.random import GAMMA, mix


def draws(count, n, m, law, dtype=torch.float64):
    blocks = np.array_split(np.arange(count), math.ceil(count * n / 20_000))
    return torch.cat([sample_weights(n, m, law, seed=seeds, dtype=dtype) for seeds in blocks])


@pytest.mark.parametrize("law", LAWS)
def test_moment_identities(law):
    w = draws(200_000, 10, 4, law)
    torch.manual_seed(0)
    u, h = torch.randn_like(w), torch.empty_like(w).exponential_()
    covariance = w.T.cov()
    measured = {
        0.1: w.mean(0),
        0.015: covariance.diag(),
        -1 / 600: (covariance.sum(0) - covariance.diag()) / 9,
        0.25: torch.stack([w.square().sum(1).mean(), (w * u).sum(1).var()]),
        1.375: (w * torch.arange(10)).sum(1).var(),
        0.7351: (2 * (w * u).sum(1) - math.sqrt(10) * u.mean(1)).square().mean(),
        1.25: (w * h).sum(1).square().mean(),
        2.3125: (1 + 0.5 * (w * h).sum(1)).square().mean(),  # the paper's Lemma 11 would give 2.0375
    }
    if law == "dirichlet":
        measured[1 / 112] = w.pow(3).mean()
        measured[1 / 256] = w.pow(4).mean()
        measured[3.348e-4] = (w * w.roll(1, 1)).square().mean()
    for expected, values in measured.items():
        assert values.numpy() == pytest.approx(expected, rel=0.02)
    assert covariance[~torch.eye(10, dtype=bool)].numpy() == pytest.approx(-1 / 600, rel=0.08)


@pytest.mark.parametrize("law", LAWS)
def test_central_limit_at_small_m(law):
    gradients = np.random.default_rng(0).exponential(size=(512, 1000)) - 1
    errors = math.sqrt(2) * draws(500, 512, 2, law).numpy() @ gradients
    low, high = {"minibatch": (0.085, 0.1), "dirichlet": (0.1, 0.125)}.get(law, (0, 0.015))
    assert low < stats.kstest(errors.ravel()[::5], "norm").statistic < high


def test_sum_of_squares_follows_the_underlying_variables():
    x = to_normal(signed_uniform(10, 7, 0, torch.device("cpu")))
    w = sample_weights(10, 4, seed=7, dtype=torch.float64)
    assert 4 * w.square().sum().item() == pytest.approx(0.4 + 6 / 9 * x.var(correction=0).item(), rel=1e-12)


def test_share_of_negative_gaussian_weights():
    assert (draws(200, 512, 8, "gaussian") < 0).double().mean() == pytest.approx(0.45, abs=0.005)


@pytest.mark.parametrize("m", [1.001, 1.01])
def test_dirichlet_does_not_underflow(m):
    w = draws(2000, 256, m, "dirichlet", torch.float32)
    assert w.amax(1).min() > 0.25
    assert m * w.square().sum(1).mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("m", [1.5, 4, 9.99])
def test_dirichlet_marginal_is_beta(m):
    alpha = (m - 1) / (10 - m)
    assert (
        stats.kstest(draws(10_000, 10, m, "dirichlet")[:, 0], stats.beta(alpha, 9 * alpha).cdf).pvalue > 1e-3
    )


@pytest.mark.parametrize(("law", "m"), [("dirichlet", 1), ("minibatch", 1), ("minibatch", 4)])
def test_subsets_are_exact_and_even(law, m):
    w = draws(5000, 8, m, law)
    assert ((w == 1 / m).sum(1) == m).all()
    assert stats.chisquare((w != 0).sum(0)).pvalue > 1e-3


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(LAWS), st.integers(1, 70), st.floats(0, 1), st.integers(-(2**63), 2**63 - 4))
def test_rows_sum_to_one_and_ignore_each_other(law, n, fraction, seed):
    middle = 1 + fraction * (n - 1)
    sizes = [1, round(middle) if law == "minibatch" else middle, n]
    together = sample_weights(n, sizes, law, seed=seed, draw=5)
    alone = [sample_weights(n, m, law, seed=seed + row, draw=5) for row, m in enumerate(sizes)]
    torch.testing.assert_close(together, torch.stack(alone))
    torch.testing.assert_close(together.sum(1), torch.ones(3))
    assert torch.equal(together[2], torch.full((n,), 1 / n))


def test_stream_is_splitmix64():
    """Checkpoints store a seed and a count, so the stream must never change."""
    outputs = mix(torch.arange(1, 3) * GAMMA).numpy().view(np.uint64)
    assert outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_neighbouring_seeds_and_draws_are_uncorrelated():
    w = torch.stack([sample_weights(20_000, 8, seed=s, draw=d) for s in range(4) for d in range(4)])
    assert (w.corrcoef() - torch.eye(16)).abs().max() < 0.03


def test_only_unseeded_draws_use_the_global_generator():
    state = torch.manual_seed(0).get_state()
    sample_weights(8, 2, seed=0)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(sample_weights(8, 2), sample_weights(8, 2))


@pytest.mark.parametrize("law", LAWS)
def test_no_value_is_read_back_from_the_device(law):
    assert sample_weights(16, [2, 4], law, seed=0, device="meta").is_meta


@pytest.mark.parametrize(
    ("m", "options", "message"),
    [
        (0, {}, "positive"),
        (math.nan, {}, "positive"),
        (9, {}, "at most n"),
        (2.5, {"law": "minibatch"}, "whole"),
        (0.5, {"law": "dirichlet"}, "m ≥ 1"),
        (2, {"law": "normal"}, "gaussian"),
        (2, {"dtype": torch.bfloat16}, "float32"),
        (2, {"seed": 0.5}, "integer"),
        ([2, 3], {"seed": [1]}, "2 entries"),
    ],
)
def test_bad_settings_are_named(m, options, message):
    with pytest.raises(ValueError, match=message):
        sample_weights(8, m, **options)
