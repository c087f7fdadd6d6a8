import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged
from diffsamp.methods.midway import level_of
from diffsamp.plans.bands import Bands
from helpers import SCHEDULES, relative_error

SCHEDULE = SCHEDULES["betas"]


def field(x, time, gain):
    """The exact denoiser of a stationary Gaussian field of any size."""
    down, across = (torch.fft.fftfreq(size) for size in x.shape[-2:])
    variance = gain.view(-1, 1, 1, 1) * 0.01 / (0.002 + down[:, None] ** 2 + across**2)
    sigma = SCHEDULE.sigma(time).view(-1, 1, 1, 1)
    return torch.fft.ifft2(torch.fft.fft2(x / SCHEDULE.alpha(sigma)) * variance / (variance + sigma**2)).real


def model_at(size, guidance):
    on, off = {"gain": torch.ones(1)}, {"gain": torch.full((1,), 0.8)}
    return ds.wrap(
        field, SCHEDULE, "sample", shape=(1, *size), conditioning=on, unconditional=off, guidance=guidance
    )


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    found = ds.calibrate(
        model_at((8, 8), 2), 5, sizes=[(12, 12), (24, 20)], guidance=[2, 5], trials=1, progress=False
    )
    found.save(path := tmp_path_factory.mktemp("plans") / "a.json")
    return ds.Plan.load(path)


def test_a_frequency_has_one_band_at_every_size():
    bands = Bands((1, 32, 32), np.eye(1))
    assert np.array_equal(bands.on((1, 16, 8)).band.reshape(16, 8), bands.band.reshape(32, 32)[::2, ::4])
    assert bands.on((1, 23, 29)).band.max() < bands.count


def test_it_serves_a_size_and_a_scale_that_no_fit_saw(plan):
    model, noise = model_at((16, 18), 3.5), ds.randn((32, 1, 16, 18), 9)
    ours, auto = (ds.sample(model, noise=noise, **how).samples for how in ({"plan": plan}, {"steps": 5}))
    assert errors(ours, converged(model, noise)).mean() < 0.6 * errors(auto, converged(model, noise)).mean()
    assert relative_error(ds.as_module(model, plan=plan)(noise), ours) < 1e-5


@pytest.mark.parametrize("strength", [0.4, 0.63, 0.8])
def test_it_starts_midway(plan, strength):
    model = model_at((16, 18), 3.5)
    start, noise = converged(model, ds.randn((32, 1, 16, 18), 1)), ds.randn((32, 1, 16, 18), 2)
    ours = ds.sample(model, start=start, noise=noise, strength=strength, plan=plan)
    levels = plan.restart_near(SCHEDULE, level_of(SCHEDULE, strength)).levels()
    assert ours.rounds == round(5 * strength)
    auto, exact = (
        ds.sample(model, start=start, noise=noise, sigmas=grid).samples
        for grid in (levels, [*np.geomspace(levels[0], SCHEDULE.sigma_min, 60), 0])
    )
    assert errors(ours.samples, exact).mean() < 0.8 * errors(auto, exact).mean()


@pytest.mark.parametrize(
    ("size", "scale", "cause"), [((32, 16), 3, "to .1, 24, 20"), ((16, 16), 6, "guidance 2 to 5")]
)
def test_it_refuses_a_use_outside_its_range(plan, size, scale, cause):
    with pytest.raises(ds.UnsuitedPlanError, match=cause):
        ds.sample(model_at(size, scale), count=1, plan=plan)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sizes": (8, 8)}, "sizes must be a list"),
        ({"guidance": []}, "guidance must"),
        ({"sizes": [(0, 8)]}, "size"),
    ],
)
def test_a_bad_range_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        ds.calibrate(model_at((8, 8), 2), 5, **options)


def test_checking_it_for_another_scale_keeps_its_sizes(plan, tmp_path):
    model = model_at((16, 18), 5.5)
    ds.check_plan(model, plan).save(tmp_path / "a.json")
    assert ds.sample(model_at((12, 20), 5.5), count=2, plan=ds.Plan.load(tmp_path / "a.json")).rounds == 5
