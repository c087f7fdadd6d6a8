"""Starting midway, masks and inversion."""

import math

import pytest
import torch
from diffusers import DDIMInverseScheduler, DDIMScheduler, EulerDiscreteScheduler

import diffsamp as ds
from diffsamp.diffusers import DiffsampInverseScheduler, DiffsampScheduler
from diffsamp.evaluation.metrics import errors
from diffsamp.k_diffusion import sample_diffsamp
from diffsamp.methods import inverse
from diffsamp.methods.midway import level_of
from helpers import (
    MEAN,
    SCHEDULES,
    VARIANCE,
    gaussian_model,
    gaussian_network,
    gaussian_solution,
    relative_error,
)

NOISE = ds.randn((64, 6), 0)
DATA = MEAN + VARIANCE**0.5 * ds.randn((64, 6), 1)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("strength", [0.05, 0.6, 1])
@pytest.mark.parametrize("how", [{}, {"method": "unipc"}, {"method": "midpoint"}, {"processors": 4}])
def test_a_start_comes_back_as_the_closed_form_says(name, strength, how):
    model = gaussian_model(name, "sample")
    sigma = level_of(model.schedule, strength)
    result = ds.sample(model, start=DATA, noise=NOISE, strength=strength, steps=60, **how)
    expected = MEAN + (DATA - MEAN + sigma * NOISE.double()) * (VARIANCE / (VARIANCE + sigma**2)) ** 0.5
    assert relative_error(result.samples, expected) < 0.01


def test_strength_is_a_share_of_the_models_time():
    assert SCHEDULES["betas"].time(torch.tensor(level_of(SCHEDULES["betas"], 0.6))) == pytest.approx(599.4)
    assert level_of(ds.NoiseSchedule.flow(3), 0.5) == pytest.approx(3)
    assert torch.equal(ds.sample(gaussian_model(), start=DATA, strength=0).samples, DATA)
    variations = ds.sample(
        gaussian_model(), start=DATA[:1], count=500, strength=0.1, seed=0, method="sde"
    ).samples
    assert relative_error(variations.mean(0), DATA[0]) < 0.4
    assert variations.std(0).min() > 0.1


@pytest.mark.parametrize("method", ["auto", "sde"])
def test_a_mask_gives_a_gaussians_conditional_where_replacement_does_not(method):
    schedule, mask = SCHEDULES["betas"], torch.tensor([True, False])
    exact = ds.Gaussian(torch.zeros(2), torch.tensor([[1, 0.8], [0.8, 1]]), schedule=schedule)
    blind = ds.wrap(torch.no_grad()(lambda x, time: exact(x, time, {})), schedule, "sample", shape=(2,))
    with torch.inference_mode():
        ours, replaced = (
            ds.sample(
                model, count=4000, seed=0, method=method, known=torch.tensor([1.5, math.nan]), mask=mask
            ).samples
            for model in (exact, blind)
        )
    assert (ours[:, 0] == 1.5).all()
    assert (float(ours[:, 1].mean()), float(ours[:, 1].std())) == pytest.approx((1.2, 0.6), abs=0.08)
    assert 0.1 < replaced[:, 1].mean() < 1.0


def test_each_sample_has_its_own_mask_in_any_chunks():
    mask, model = NOISE > 0, gaussian_model()
    whole, parts = (
        ds.sample(model, known=DATA, mask=mask, seed=0, max_rows=rows).samples for rows in (64, 5)
    )
    assert torch.equal(whole[mask], DATA[mask])
    assert relative_error(parts, whole) < 1e-5
    assert relative_error(whole[~mask], ds.sample(model, DATA.shape, seed=0).samples[~mask]) < 1e-3


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("steps", "most"), [(10, 0.05), (30, 0.01), (200, 0.002)])
def test_inversion_finds_the_closed_forms_noise(name, steps, most):
    model = gaussian_model(name, "sample")
    data = gaussian_solution(model.schedule, NOISE).float()
    found = ds.invert(model, data, steps=steps, max_rows=50)
    assert found.rounds == steps
    assert relative_error(found.samples, NOISE) < most
    assert relative_error(ds.sample(model, noise=found.samples, steps=steps).samples, data) < most


@pytest.mark.parametrize("lowest", [0, 1e-4, 0.5])
def test_rising_sigmas_invert_in_k_diffusion(lowest):
    exact = ds.Gaussian(torch.full((6,), MEAN), VARIANCE)
    sigmas = torch.cat([torch.tensor([lowest]), torch.logspace(math.log10(max(0.03, 1.2 * lowest)), 1, 20)])
    spread = (VARIANCE + sigmas**2).sqrt()
    found = sample_diffsamp(exact.denoise, MEAN + spread[0] * NOISE, sigmas)
    assert relative_error(found, MEAN + spread[-1] * NOISE) < 0.01


def run(scheduler, x):
    network = gaussian_network("betas", "epsilon")
    scheduler.set_timesteps(12)
    x = x * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        x = scheduler.step(
            network(scheduler.scale_model_input(x, time), time.expand(len(x))), time, x
        ).prev_sample
    return x


@pytest.mark.parametrize(
    "stock", [DDIMScheduler(clip_sample=False), EulerDiscreteScheduler()], ids=["ddim", "euler"]
)
def test_the_inverse_scheduler_undoes_ours_far_better_than_ddims_does_its_own(stock, tmp_path):
    DiffsampInverseScheduler.from_config(stock.config).save_pretrained(tmp_path)
    inverse = DiffsampInverseScheduler.from_pretrained(tmp_path)
    ours = run(DiffsampScheduler.from_config(stock.config), run(inverse, DATA))
    theirs = run(DDIMScheduler(clip_sample=False), run(DDIMInverseScheduler(clip_sample=False), DATA))
    assert relative_error(ours, DATA) < 0.25 * relative_error(theirs, DATA)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": DATA, "strength": 1.2}, "strength must be a number from 0 to 1"),
        ({"start": DATA, "strength": math.nan}, "strength must"),
        ({"start": DATA}, "start needs a strength"),
        ({"noise": NOISE, "strength": 0.5}, "pass start="),
        ({"start": DATA * math.nan, "strength": 0.5}, "start contains NaN"),
        ({"start": DATA[:, :3], "noise": NOISE, "strength": 0.5}, "start has shape"),
        ({"noise": NOISE, "known": DATA, "mask": torch.ones(5, dtype=torch.bool)}, r"mask has shape \(5,\)"),
        ({"noise": NOISE, "known": DATA, "mask": torch.full((6,), 0.5)}, "only True and False"),
        ({"noise": NOISE, "known": DATA * math.nan, "mask": NOISE > 0}, "known contains NaN"),
        ({"noise": NOISE, "known": DATA}, "go together"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        ds.sample(gaussian_model(), **options)


@pytest.mark.parametrize("method", ["sde", "midpoint"])
def test_a_stochastic_plan_is_not_inverted(method):
    model = gaussian_model()
    with pytest.raises(ValueError, match="stochastic"):
        ds.invert(model, DATA, plan=ds.make_plan(model.schedule, method, 10))
    with pytest.raises(ValueError, match="stochastic"):
        DiffsampInverseScheduler.from_config(DDIMScheduler().config, method=method)


def test_a_model_outside_autograd_takes_a_mask():
    exact, mask = gaussian_model(), NOISE > 0
    outside = ds.wrap(lambda x, time: exact.fn(torch.from_numpy(x.numpy()), time), exact.schedule)
    ours, expected = (ds.sample(model, known=DATA, mask=mask, seed=0).samples for model in (outside, exact))
    assert relative_error(ours, expected) < 1e-3


def test_a_long_inversion_restores_detail_that_the_last_denoising_would_remove(monkeypatch):
    def error():
        model = ds.Gaussian(torch.zeros(6), torch.logspace(-3, 0, 6), schedule=ds.NoiseSchedule.edm(0.1))
        data = ds.sample(model, noise=NOISE, steps=100).samples
        found = ds.invert(model, data, steps=30)
        assert found.evaluations == 30
        return float(errors(ds.sample(model, noise=found.samples, steps=30).samples, data).median())

    ours = error()
    monkeypatch.setattr(inverse, "FEWEST_MOVED", 100)
    assert ours < 0.7 * error()


def test_a_round_trip_undoes_a_networks_flaws_too():
    """They differ from level to level, so that no weights but the run's own can cancel them."""
    exact, schedule = gaussian_model("edm", "sample"), SCHEDULES["edm"]

    def flawed(x, sigma):
        sigma = sigma[:, None]
        return exact.fn(x, sigma[:, 0]) + 0.1 * sigma / (1 + sigma) * torch.sin(
            50 * sigma.log() + torch.arange(6)
        )

    model = ds.wrap(flawed, schedule, "sample")
    data = ds.sample(exact, noise=NOISE, steps=20).samples
    effect = relative_error(ds.sample(model, noise=NOISE, steps=20).samples, data)
    back = ds.sample(model, noise=ds.invert(model, data, steps=20).samples, steps=20).samples
    assert relative_error(back, data) < 0.1 * effect
