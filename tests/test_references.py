"""The deterministic methods against diffusers and against their orders."""

import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp.methods.registry import GRID_METHODS
from helpers import SCHEDULES, gaussian_model, gaussian_solution, recording, relative_error


def wavy(x, t):
    return 0.8 * x + 0.3 * torch.sin(2 * x + t[:, None] / 100)


@pytest.mark.parametrize("steps", [2, 5, 20])
@pytest.mark.parametrize(
    ("settings", "name", "options"),
    [
        ({"method": "ddim"}, "DDIMScheduler", {"clip_sample": False}),
        ({"method": "dpm++2m"}, "DPMSolverMultistepScheduler", {}),
        ({"method": "unipc"}, "UniPCMultistepScheduler", {}),
        ({"method": "unipc", "order": 3}, "UniPCMultistepScheduler", {"solver_order": 3}),
    ],
)
def test_matches_diffusers_on_the_same_grid(settings, name, options, steps):
    import diffusers

    stock = getattr(diffusers, name)(prediction_type="v_prediction", **options)
    stock.set_timesteps(steps)
    x = noise = ds.randn((4, 6), 0)
    for t in stock.timesteps:
        x = stock.step(wavy(x, t.expand(4)), t, x).prev_sample
    schedule = ds.NoiseSchedule.from_config(stock.config)
    sigmas = [*schedule.sigma(stock.timesteps.double()), 0]
    ours = ds.sample(ds.wrap(wavy, schedule, "v"), noise=noise, sigmas=sigmas, **settings).samples
    assert (ours - x).abs().max() < 1e-4


def test_ipndm_is_adams_bashforth_in_sigma():
    sigmas, noise = [10.0, 6, 3, 1, 0.4, 0], ds.randn((2, 3), 0).double()
    x, past = 10 * noise, []
    rules = [[1], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], [55 / 24, -59 / 24, 37 / 24, -9 / 24]]
    for step, sigma in enumerate(sigmas[:-1]):
        past.insert(0, wavy(x, torch.full((2,), sigma, dtype=x.dtype)))
        x = x + (sigmas[step + 1] - sigma) * sum(
            w * e for w, e in zip(rules[min(step, 3)], past, strict=False)
        )
    ours = ds.sample(ds.wrap(wavy, SCHEDULES["edm"]), noise=noise, sigmas=sigmas, method="ipndm").samples
    torch.testing.assert_close(ours, x)


@pytest.mark.parametrize(
    ("settings", "order"),
    [({"method": "ddim"}, 1), ({"method": "dpm++2m"}, 2), ({"method": "unipc"}, 3)],
)
def test_order_of_convergence(settings, order):
    model, noise = gaussian_model("edm", "sample"), ds.randn((2, 3), 0).double()
    exact = gaussian_solution(model.schedule, noise)
    coarse, fine = (
        relative_error(ds.sample(model, noise=noise, steps=steps, grid="log", **settings).samples, exact)
        for steps in (200, 400)
    )
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("method", [*GRID_METHODS, "midpoint"])
def test_few_steps_are_finite_and_stay_in_range(method, name):
    model = gaussian_model(name, "v")
    for steps in range(1, 17):
        model.fn, calls = recording(gaussian_model(name, "v").fn)
        assert ds.sample(model, (2, 3), seed=0, steps=steps, method=method).samples.abs().max() < 10
        assert len(calls) == steps
        assert (
            min(model.schedule.sigma(t.double()).min() for _, t in calls) > 0.999 * model.schedule.sigma_min
        )


@pytest.mark.parametrize("method", [*GRID_METHODS, "midpoint"])
def test_one_call_returns_its_denoised_value(method):
    model, noise = gaussian_model("edm", "sample"), ds.randn((2, 3), 0)
    samples = ds.sample(model, noise=noise, sigmas=[14.6, 0], method=method).samples
    torch.testing.assert_close(samples, model.denoise(14.6 * noise, 14.6))


@pytest.mark.parametrize("method", GRID_METHODS)
def test_a_repeated_level_is_a_round_that_changes_nothing(method):
    model, noise = gaussian_model("edm", "sample"), ds.randn((2, 3), 0)
    twice, once = (ds.sample(model, noise=noise, sigmas=s, method=method) for s in ([9, 9, 2, 0], [9, 2, 0]))
    assert twice.rounds == 3
    torch.testing.assert_close(twice.samples, once.samples)
