from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, EulerAncestralDiscreteScheduler
from hypothesis import given, settings
from hypothesis import strategies as st

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.testbed import Testbed as Bed
from diffsamp.exact import exact_variances
from diffsamp.k_diffusion import sample_diffsamp
from diffsamp.models import targets
from diffsamp.plans.path import Path, mixed_noise
from diffsamp.support.seeds import sample_keys
from helpers import MEAN, SCHEDULES, VARIANCE, gaussian_model, gaussian_network, relative_error

NOISE = ds.randn((64, 16), 0)


def gram(first, second):
    """The covariances of two paths' noises, round by round."""
    rows = [
        [dict(zip(c.tolist()[::-1], w.tolist()[::-1], strict=True)) for c, w in zip(*path.table, strict=True)]
        for path in (first, second)
    ]
    return np.array([[sum(w * b.get(c, 0) for c, w in a.items()) for b in rows[1]] for a in rows[0]])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 3), min_size=1, max_size=12), st.floats(0.05, 4))
def test_each_rounds_noise_is_a_unit_gaussian_independent_of_the_others(gaps, eta):
    path = Path(80 * np.exp(-np.cumsum([0, *gaps])), eta)
    np.testing.assert_allclose(gram(path, path), np.eye(len(gaps)), atol=1e-5)


def test_a_long_steps_noise_is_the_weighted_sum_of_short_ones():
    levels = np.exp([1.0, 0.75, 0.25, 0.0])
    shares = np.diff(levels**-2) / (levels[-1] ** -2 - levels[0] ** -2)
    np.testing.assert_allclose(gram(Path(levels[[0, -1]], 1.0), Path(levels, 1.0))[0], shares**0.5, rtol=1e-5)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 3), min_size=2, max_size=12), st.floats(0.05, 4), st.booleans())
def test_exact_variances_are_a_runs_on_any_grid(gaps, eta, to_zero):
    """Rounds share pieces of noise, so the analysis must follow those; and the path must blend them."""
    target = ds.Gaussian(torch.zeros(2), torch.tensor([0.3, 4.0]), schedule=ds.NoiseSchedule.edm(1e-15))
    sigmas = [*(40 * np.exp(-np.cumsum([0, 0.5, *gaps]))), *[0] * to_zero]
    plan = ds.make_plan(target.schedule, "sde", sigmas=sigmas, eta=eta)
    found = ds.sample(target, noise=ds.randn((20_000, 2), 0).double(), plan=plan).samples.var(0)
    torch.testing.assert_close(found, exact_variances(plan, target)[0][0], rtol=0.05, atol=0)
    np.testing.assert_allclose(gram(plan.path, plan.path).diagonal(), 1, atol=1e-4)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    ("steps", "eta", "most"), [(10, 1, 0.1), (20, 0.5, 0.04), (40, 2, 0.04), (300, 1, 0.01)]
)
def test_gaussians_get_their_variances(name, steps, eta, most):
    target = ds.Gaussian(torch.zeros(3), torch.tensor([0.1, 0.5, 2.0]), schedule=SCHEDULES[name])
    found, wanted = exact_variances(ds.make_plan(target.schedule, "sde", steps, eta=eta), target)
    assert (found / wanted).sqrt().sub(1).abs().max() < most


def test_one_seed_gives_nearly_the_same_sample_at_any_step_count():
    model = targets.latent(SCHEDULES["flow"])
    short, long, other, plain = (
        ds.sample(model, count=64, **{"seed": 0, "method": "sde", "steps": 100} | change).samples
        for change in ({"steps": 17}, {}, {"seed": 1}, {"eta": 0})
    )
    assert errors(short, long).median() < 0.15 * errors(other, long).median()
    assert errors(plain, long).median() > 0.7 * errors(other, long).median()
    assert torch.equal(plain, ds.sample(model, count=64, seed=0, steps=100).samples)


@pytest.mark.parametrize("steps", [4, 5, 6])
@pytest.mark.parametrize("schedule", [ds.NoiseSchedule.from_config({}), ds.NoiseSchedule.flow()])
def test_a_short_run_does_not_carry_the_first_calls_error_to_the_end(schedule, steps):
    """A network's estimate of the data is poorest there: it is σ times an error in a predicted noise."""

    def run(flaw):
        def network(x, time):
            sigma = schedule.sigma(time.double()).clamp(max=1e9).float()[:, None]
            return x / schedule.alpha(sigma) * 0.1 / (0.1 + sigma**2) + flaw * (sigma > 50)

        model = ds.wrap(network, schedule, "sample")
        return ds.sample(model, noise=NOISE, method="sde", steps=steps).samples

    assert (run(1) - run(0)).abs().mean() < 0.1


def test_long_runs_converge_to_one_solution():
    model = targets.mixture(8, seed=4)
    fitted, long, longer = (
        ds.sample(model, count=256, seed=0, method="sde", steps=steps).samples for steps in (100, 500, 1500)
    )
    assert max(errors(each, longer).median() for each in (fitted, long)) < 0.005


def test_it_follows_the_path_more_closely_than_the_peers_at_twice_the_calls():
    bed = Bed(targets.mixture(2, seed=9), 512, noisy=True)
    assert bed.ours("sde", method="sde", steps=10).errors.mean() < 0.6 * bed.peers(20)[0].errors.mean()


@pytest.mark.parametrize("worth_keeping", [0, 2**30])
def test_sweeps_the_module_and_k_diffusion_agree_with_sample(worth_keeping, monkeypatch):
    model = gaussian_model("edm", "sample")
    plan = ds.make_plan(model.schedule, "sde", 12, eta=0.7)
    expected = ds.sample(model, noise=NOISE, plan=plan).samples
    monkeypatch.setattr("diffsamp.engine.noise.WORTH_KEEPING", worth_keeping)
    module = ds.as_module(model, plan=plan)
    found = [
        ds.sample(model, noise=NOISE, plan=plan, processors=5, tolerance=0).samples,
        ds.sample(model, noise=NOISE, plan=plan, max_rows=7).samples,
        module(NOISE),
        torch.compile(module, fullgraph=True, backend="eager")(NOISE),
    ]
    assert max(relative_error(each, expected) for each in found) < 1e-5
    theirs = sample_diffsamp(
        model.fn, 80 * NOISE, torch.tensor(plan.levels()), eta=0.7, seed=3, schedule=model.schedule
    )
    assert relative_error(theirs, ds.sample(model, noise=NOISE, plan=plan, seed=3).samples) < 1e-5


def test_a_noise_sampler_is_asked_once_for_each_piece_and_may_be_any_brownian_path():
    model, asked = gaussian_model("edm", "sample"), []
    plan = ds.make_plan(model.schedule, "sde", 10)
    keys, pieces = sample_keys(3, range(len(NOISE))), Path(plan.path.levels, 1.0)

    def along_the_path(high, low):
        asked.append((float(high), float(low)))
        return mixed_noise(keys, *(part[len(asked) - 1] for part in pieces.table), NOISE.shape[1])

    sigmas, options = torch.tensor(plan.levels()), {"method": "sde", "schedule": model.schedule}
    found = sample_diffsamp(model.fn, 80 * NOISE, sigmas, noise_sampler=along_the_path, **options)
    np.testing.assert_allclose(asked, list(pairwise(pieces.levels[:-1])), rtol=1e-5)
    assert relative_error(found, ds.sample(model, noise=NOISE, plan=plan, seed=3).samples) < 1e-5


def loop(scheduler, steps, first=0, x=None, **options):
    network = gaussian_network("betas", "epsilon")
    scheduler.set_timesteps(steps)
    timesteps = scheduler.timesteps[first:]
    noise = ds.randn((4000, 1, 2, 2), 1)
    if first:
        scheduler.set_begin_index(first)
    x = scheduler.add_noise(x, noise, timesteps[:1]) if first else noise * scheduler.init_noise_sigma
    for time in timesteps:
        output = network(scheduler.scale_model_input(x, time), time.expand(len(x)))
        x = scheduler.step(output, time, x, **options).prev_sample
    return x


@pytest.mark.parametrize(("config", "call"), [({"method": "sde"}, {}), ({}, {"eta": 1.0})])
@pytest.mark.parametrize("first", [0, 6])
def test_a_scheduler_adds_noise_from_its_generator_also_midway(config, call, first):
    scheduler = DiffsampScheduler.from_config(DDIMScheduler(clip_sample=False).config, **config)
    data = MEAN + VARIANCE**0.5 * ds.randn((4000, 1, 2, 2), 2)
    one, again, other = (
        loop(scheduler, 20, first, data, generator=torch.Generator().manual_seed(seed), **call)
        for seed in (0, 0, 1)
    )
    assert torch.equal(one, again)
    assert relative_error(other, one) > 0.5
    assert (float(one.mean()), float(one.var())) == pytest.approx((MEAN, VARIANCE), rel=0.08)


def test_ddim_with_eta_is_diffusers_euler_ancestral():
    stock, generator = EulerAncestralDiscreteScheduler(), torch.Generator().manual_seed(0)
    expected = loop(stock, 10, generator=generator)
    exact, generator = ds.Gaussian(torch.full((1, 2, 2), MEAN), VARIANCE), torch.Generator().manual_seed(0)
    start, fresh = (
        ds.randn((4000, 1, 2, 2), 1) * stock.init_noise_sigma,
        lambda *levels: torch.randn(expected.shape, generator=generator),
    )
    ours = sample_diffsamp(exact.denoise, start, stock.sigmas, noise_sampler=fresh, method="ddim", eta=1.0)
    assert relative_error(ours, expected) < 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"eta": -1}, "eta must"), ({"eta": 9}, "at most"), ({"method": "unipc", "eta": 1}, "no option")],
)
def test_a_bad_eta_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        ds.sample(gaussian_model(), noise=NOISE, **{"method": "sde"} | options)
