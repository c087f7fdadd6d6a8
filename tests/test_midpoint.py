import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diffsamp as ds
from diffsamp.exact import exact_kl
from diffsamp.models.targets import paper_gaussian
from helpers import SCHEDULES, gaussian_model, gaussian_network, gaussian_solution, recording, relative_error


@given(steps=st.integers(1, 40), segments=st.integers(1, 40), name=st.sampled_from(list(SCHEDULES)))
def test_a_point_mass_is_hit_exactly_with_any_steps_and_segments(steps, segments, name):
    network, calls = recording(lambda x, t: torch.full_like(x, 0.7))
    model = ds.wrap(network, SCHEDULES[name], "sample")
    result = ds.sample(model, (3, 2), seed=0, method="midpoint", steps=steps, segments=min(steps, segments))
    assert len(calls) == steps
    assert (result.samples - 0.7).abs().max() < 1e-3


@pytest.mark.parametrize(("options", "distinct"), [({}, 5), ({"schedule_seed": 1}, 1)])
def test_nodes_are_drawn_for_each_sample_or_for_the_run(options, distinct):
    network, calls = recording(gaussian_network("betas", "epsilon"))
    ds.sample(ds.wrap(network, SCHEDULES["betas"]), (5, 1), seed=0, method="midpoint", steps=8, **options)
    assert [len(t.unique()) for _, t in calls] == [1] + [distinct] * 7


def test_noise_goes_between_segments_only():
    network, calls = recording(gaussian_network("betas", "epsilon"))
    ds.sample(ds.wrap(network, SCHEDULES["betas"]), (1, 1), seed=0, method="midpoint", steps=23, segments=4)
    assert np.flatnonzero(torch.cat([t for _, t in calls]).diff() > 0).tolist() == [4, 10, 16]
    assert ds.make_plan(SCHEDULES["betas"], "midpoint", 23, segments=4).noisy == {4, 10, 16}


def test_converges_at_third_order_or_better():
    model, noise = gaussian_model("edm", "sample"), ds.randn((64, 2), 0).double()
    exact = gaussian_solution(model.schedule, noise)
    coarse, fine = (
        relative_error(ds.sample(model, noise=noise, seed=0, method="midpoint", steps=steps).samples, exact)
        for steps in (40, 160)
    )
    assert np.log(coarse / fine) / np.log(4) > 2.7


def test_beats_the_verbatim_weights_with_noise_too():
    target = paper_gaussian(10, 10)
    ours, verbatim = (
        ds.make_plan(target.schedule, method, 200, segments=10) for method in ("midpoint", "paper")
    )
    assert exact_kl(ours, target).mean() < 0.1 * exact_kl(verbatim, target).mean()


@pytest.mark.parametrize("method", ["midpoint", "paper"])
def test_long_runs_are_stable_in_float32(method):
    target, noise = paper_gaussian(4, 4), ds.randn((2, 4), 0)
    narrow, wide = (
        ds.sample(target, noise=z, seed=0, method=method, steps=6000) for z in (noise, noise.double())
    )
    assert relative_error(narrow.samples, wide.samples) < 1e-4
