import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diffsamp as ds
from diffsamp.bench import accuracy
from diffsamp.models import targets
from helpers import SCHEDULES, gaussian_model, gaussian_solution, relative_error

grids = st.lists(st.floats(0.02, 1.5), min_size=1, max_size=30).map(
    lambda gaps: np.append(np.maximum(80 * np.exp(-np.cumsum(gaps)), 0.002), 0)
)


@given(sigmas=grids, value=st.floats(-30, 30))
def test_a_point_mass_is_hit_on_any_grid(sigmas, value):
    model = ds.wrap(lambda x, t: torch.full_like(x, value), SCHEDULES["edm"], "sample")
    assert (ds.sample(model, (2, 3), seed=0, sigmas=sigmas).samples - value).abs().max() < 1e-3


@given(sigmas=grids)
def test_weights_stay_moderate_on_uneven_grids(sigmas):
    # A slope between two close nodes needs weights of about 1 / gap.
    gap = min((gap for gap in -np.diff(np.log(sigmas[:-1])) if gap > 0), default=1)
    assert np.abs(ds.make_plan(SCHEDULES["edm"], sigmas=sigmas).weights).sum(2).max() < 20 / gap


@pytest.mark.parametrize("name", SCHEDULES)
def test_error_keeps_falling_with_more_steps(name):
    model, noise = gaussian_model(name, "v"), ds.randn((16, 4), 0)
    exact = gaussian_solution(model.schedule, noise)
    errors = [
        relative_error(ds.sample(model, noise=noise, steps=n).samples, exact) for n in (5, 20, 80, 1000)
    ]
    assert errors[0] > 10 * errors[1] > 50 * errors[2]
    assert errors[3] < 5e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda: targets.mixture(16, seed=11, schedule=SCHEDULES["betas"]),
        lambda: targets.latent(targets.latent_schedule(), seed=11),
        lambda: targets.latent(ds.NoiseSchedule.flow(), seed=11),
    ],
)
def test_beats_every_peer_on_new_draws_of_the_families_that_it_was_tuned_on(make):
    testbed = accuracy.Testbed(make(), count=128)
    for steps in (5, 10):
        assert testbed.ours("auto", steps=steps).errors.mean() < 0.9 * testbed.peers(steps)[0].errors.mean()


def test_uses_the_mean_that_a_flow_models_first_call_reveals():
    model, noise = gaussian_model("flow", "flow", conditioning={"mean": 2.0}), ds.randn((16, 4), 0)
    exact = gaussian_solution(model.schedule, noise, mean=2.0)
    ours, peer = (
        relative_error(ds.sample(model, noise=noise, steps=5, grid="time", method=method).samples, exact)
        for method in ("auto", "ipndm")
    )
    assert ours < peer


@pytest.mark.parametrize("name", ["betas", "flow"])
def test_beats_ddim_on_a_family_that_it_was_not_tuned_on(name):
    """Pictures of a cross, whose bars may lie anywhere."""
    bars = ((torch.arange(8.0) - torch.linspace(0, 7, 15)[:, None]).abs() < 1.2).float()
    crosses = 2 * bars[:, None, :, None].maximum(bars[None, :, None, :]).reshape(225, 64) - 1
    testbed = accuracy.Testbed(
        ds.GaussianMixture(torch.ones(225) / 225, crosses, 0.01, schedule=SCHEDULES[name]), 128
    )
    ours, ddim = (testbed.ours(method, method=method, steps=10).errors.mean() for method in ("auto", "ddim"))
    assert ours < 0.5 * ddim
