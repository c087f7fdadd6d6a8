import math
import re

import numpy as np
import pytest
import torch
from scipy import stats

import diffsamp as ds
from diffsamp.exact import exact_kl, exact_variances, gaussian_kl
from diffsamp.models.targets import paper_gaussian
from diffsamp.support.seeds import sample_keys
from diffsamp_kernels.random import normal, split
from helpers import SCHEDULES, gaussian_model, gaussian_network, recording, relative_error

HALF_STEPS = np.array([50, 100, 200, 400, 800, 1600])
FIGURE_2 = {
    (10, 10): [7.6e-3, 1.5e-3, 3.2e-4, 7.5e-5, 1.2e-5, 2.4e-6],
    (100, 10): [1.2e-2, 1.9e-3, 3.7e-4, 8.0e-5, 1.2e-5, 2.5e-6],
    (500, 100): [9.7e-2, 1.7e-2, 3.4e-3, 7.7e-4, 1.2e-4, 2.4e-5],
}


def test_the_schedule_is_the_papers():
    T, K, c0, c1 = 40, 5, 1.5, 3.0
    drawn = ds.randomized_schedule(T, K, c0, c1, count=500, seed=0)
    grid = [T**-c0]
    for _ in range(T + T // K + 1):
        grid.append(grid[-1] + c1 * math.log(T) / T * grid[-1] * (1 - grid[-1]))
    np.testing.assert_allclose(drawn.alpha_hat, grid, rtol=1e-12)
    offsets = (drawn.alpha_bar - drawn.alpha_hat[:-1]) / drawn.alpha_hat.diff()
    assert stats.kstest(offsets.flatten(), "uniform").pvalue > 0.01
    assert (offsets.T.corrcoef() - torch.eye(offsets.shape[1])).abs().max() < 0.2
    shared = ds.randomized_schedule(T, K, c0, c1, count=3, seed=0, shared=True).tau
    assert torch.equal(shared[0], shared[2])


def by_the_book(score, y, T, K, seed, sweeps=None):
    """The paper's equations, in its own variables, on the engine's draws."""
    drawn, N = ds.randomized_schedule(T, K, count=len(y), seed=seed), 2 * T // K
    for k in range(K):
        tau, hat = drawn.tau.T[k * N // 2 :, :, None], 1 - drawn.alpha_hat[k * N // 2 + 1 :]
        states = [y / (1 - tau[0]).sqrt()] * (N + 1)
        for _ in range(sweeps or N):
            F = [score(states[i] * (1 - tau[i]).sqrt(), tau[i]) / (2 * (1 - tau[i]) ** 1.5) for i in range(N)]
            for n in range(1, N + 1):
                inner = sum(F[i] * (hat[i - 1] - hat[i]) for i in range(1, n))
                states[n] = states[0] + F[0] * (tau[0] - hat[0]) + inner + F[n - 1] * (hat[n - 1] - tau[n])
        z = normal(split(sample_keys(seed, range(len(y))), (k + 1) * N - 1), y.shape[1])
        y = (1 - tau[N // 2]).sqrt() * states[N] + ((tau[N // 2] - tau[N]) / (1 - tau[N])).sqrt() * z
    return y


@pytest.mark.filterwarnings("ignore::diffsamp.ConvergenceWarning")
@pytest.mark.parametrize("sweeps", [None, 1, 3])
def test_the_engine_runs_the_papers_equations(sweeps):
    target, noise = paper_gaussian(4, 3), ds.randn((3, 4), 1).double()
    expected = by_the_book(lambda y, tau: -y / ((1 - tau) * target.variances + tau), noise, 30, 5, 7, sweeps)
    parallel = {"processors": 12, "sweeps": sweeps} if sweeps else {}
    result = ds.sample(target, noise=noise, seed=7, method="paper", steps=60, segments=5, **parallel)
    assert relative_error(result.samples, expected) < 1e-7
    assert result.rounds == 5 * (sweeps or 12)


@pytest.mark.parametrize("size", FIGURE_2)
def test_figure_2(size):
    target = paper_gaussian(*size)
    plans = (ds.make_plan(target.schedule, "paper", 2 * int(T)) for T in HALF_STEPS)
    kl = np.array([exact_kl(plan, target, schedules=256).mean() for plan in plans])
    assert np.abs(np.log(kl / FIGURE_2[size])).max() < np.log(1.5)
    assert np.polyfit(np.log(HALF_STEPS), np.log(kl / np.log(HALF_STEPS) ** 4), 1)[0] < -2.7


@pytest.mark.parametrize(("method", "steps"), [("paper", 40), ("midpoint", 6)])
def test_monte_carlo_agrees_with_the_exact_variances(method, steps):
    target, count = paper_gaussian(4, 3), 100_000
    plan = ds.make_plan(target.schedule, method, steps, segments=2, schedule_seed=3)
    exact, wanted = (part[0, :3] for part in exact_variances(plan, target))
    measured = ds.sample(target, count=count, seed=0, plan=plan).samples.double().square().mean(0)[:3]
    noise_level = math.sqrt(2 / count)
    assert (measured / exact - 1).abs().max() < 4 * noise_level
    assert (wanted / exact - 1).abs().max() > 8 * noise_level  # the sampler's own error is resolved


def test_parallel_reaches_the_sequential_kl_in_few_rounds():
    target = paper_gaussian(500, 100)
    plan = ds.make_plan(target.schedule, "paper", 800, segments=10, schedule_seed=0)
    exact, wanted = exact_variances(plan, target)
    sequential, parallel = (ds.sample(target, count=48, seed=1, plan=plan, processors=n) for n in (1, 80))
    # On shared noise, the ratio of variances has far less sampling error than either has.
    ratio = parallel.samples.double().square().sum(0) / sequential.samples.double().square().sum(0)
    assert gaussian_kl(wanted, exact * ratio) == pytest.approx(gaussian_kl(wanted, exact), rel=0.1)
    assert parallel.converged
    assert parallel.rounds <= 150


def test_too_few_sweeps_are_never_passed_off_as_good():
    settings = {"count": 2, "seed": 0, "method": "paper", "steps": 800, "processors": 80}
    with pytest.warns(ds.ConvergenceWarning):
        assert not ds.sample(paper_gaussian(50, 10), sweeps=4, **settings).converged
    assert ds.sample(paper_gaussian(50, 10), sweeps=16, **settings).converged


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_refusal_names_a_step_count_that_works_within_the_range(name):
    network, calls = recording(gaussian_network(name, "v"))
    model = ds.wrap(network, SCHEDULES[name], "v")
    with pytest.raises(ValueError, match="unstable") as refusal:
        ds.sample(model, (1, 2), method="paper", steps=10)
    steps = int(re.search(r"at least (\d+) steps", str(refusal.value))[1])
    samples = ds.sample(model, (2000, 2), seed=0, method="paper", steps=steps).samples
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((0.3, 0.5), abs=0.05)
    levels = torch.cat([model.schedule.sigma(t.double()) for _, t in calls])
    assert model.schedule.sigma_min <= levels.min() < 2 * model.schedule.sigma_min
    assert levels.max() <= model.schedule.sigma_max


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (paper_gaussian(2, 2), {"steps": 40, "c1": 7}, r"h = 1\.05; use at least 60 steps"),
        (paper_gaussian(2, 2), {"steps": 110, "segments": 10}, "multiple of 2·segments"),
        (paper_gaussian(2, 2), {"steps": 101}, "multiple of 2·segments"),
        (gaussian_model(), {"steps": 800, "c0": 2}, "outside the model's noise range"),
        (gaussian_model(), {"steps": 800, "c1": 9}, "outside the model's noise range"),
    ],
)
def test_bad_constants_are_refused(model, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ds.sample(model, (1, 2), method="paper", **settings)
