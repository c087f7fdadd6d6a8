"""Data far from unit scale, and grids far from the usual."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diffsamp as ds
from helpers import SCHEDULES, relative_error
from promise.flawed import quantiles
from promise.settings import SETTINGS

NOISE = quantiles()[:, None].float()
GRID_METHODS = ("auto", "ddim", "dpm++2m", "unipc", "ipndm")


def gaussian(schedule, std=1.0):
    """Hides its scale from the sampler, as a network does."""

    def denoised(x, time):
        sigma = schedule.sigma(time.double())[:, None]
        return (x / schedule.alpha(sigma) * std**2 / (std**2 + sigma**2)).float()

    return ds.wrap(denoised, schedule, "sample")


def error(model, std=1.0, **options):
    return relative_error(ds.sample(model, noise=NOISE, **options).samples, std * NOISE)


@pytest.mark.parametrize("steps", [5, 10, 20, 50])
@pytest.mark.parametrize("std", [0.01, 0.1, 10])
def test_flow_data_of_any_size_are_no_worse_than_with_ddim(std, steps):
    model = gaussian(SCHEDULES["flow"], std)
    assert error(model, std, steps=steps) <= error(model, std, steps=steps, method="ddim")


@pytest.mark.parametrize("offset", [0, 100, 1000])
def test_a_mixture_is_right_at_any_offset(offset):
    mixture = ds.GaussianMixture([0.3, 0.7], [[offset - 1.0], [offset + 1.0]], [0.1, 0.1])
    samples = ds.sample(mixture, noise=quantiles(4096)[:, None].float(), steps=50).samples - offset
    assert (samples.abs() < 0.25).float().mean() == pytest.approx(0.009, abs=0.003)
    assert (samples > 0).float().mean() == pytest.approx(0.7, abs=0.015)


@pytest.mark.parametrize("grid", [None, "time"])
def test_more_steps_are_never_much_worse(grid):
    model = gaussian(SETTINGS["scaled-linear epsilon"].schedule, 0.3)
    errors = [error(model, 0.3, steps=steps, grid=grid) for steps in (100, 128, 129, 200, 300)]
    errors = np.maximum(errors, 1e-3)  # less than the model's lowest level leaves
    assert max(errors[1:] / np.minimum.accumulate(errors)[:-1]) < 1.5


@given(st.sampled_from(GRID_METHODS), st.sampled_from([30, 69, 140]), st.floats(-7, -2), st.integers(1, 30))
def test_nearly_repeated_levels_do_no_harm(method, count, log_gap, every):
    model, levels = gaussian(SCHEDULES["betas"]), np.geomspace(150, 0.02, count)
    crowded = sorted([*levels, *levels[1:-1:every] * (1 - 10**log_gap)], reverse=True)
    plain = error(model, method="ddim", sigmas=[*levels, 0])
    assert error(model, method=method, sigmas=[*crowded, 0]) <= 1.01 * plain


@pytest.mark.parametrize("method", GRID_METHODS[1:])
@pytest.mark.parametrize(("name", "grid"), [("flow", "time"), ("edm", "karras")])
def test_a_reference_takes_the_grid_that_its_users_would(name, grid, method):
    levels = [ds.make_plan(SCHEDULES[name], method, 5, grid=each).levels() for each in (None, grid)]
    np.testing.assert_allclose(*levels)


@pytest.mark.parametrize("steps", [3, 10, 20])
def test_timesteps_are_whole_where_that_costs_nothing(steps):
    times = []
    ds.sample(ds.wrap(lambda x, t: times.append(t[0]) or x, SCHEDULES["betas"]), (1, 1), steps=steps)
    assert torch.equal(torch.stack(times), torch.stack(times).round())


def test_a_flow_grid_that_starts_just_short_of_pure_noise_is_as_good():
    model = gaussian(ds.NoiseSchedule.flow(3.0))
    levels = ds.make_plan(model.schedule, grid="time").levels()
    assert error(model, sigmas=[1e6, *levels[1:]]) < 1.1 * error(model, sigmas=levels)
