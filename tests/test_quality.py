import json

import numpy as np
import pytest
import scipy
import torch
from hypothesis import given
from hypothesis import strategies as st

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.evaluation.distances import frechet, interval, measure_for, projections, wasserstein
from diffsamp.evaluation.metrics import mean_interval


@given(rows=st.integers(3, 40), others=st.integers(3, 40), seed=st.integers(0, 99))
def test_frechet_is_the_textbook_formula_even_with_fewer_rows_than_columns(rows, others, seed):
    first, second = ds.randn((rows, 8), seed).double(), ds.randn((others, 8), seed + 1).double().cumsum(1) + 1
    a, b = first.T.cov().numpy(), second.T.cov().numpy()
    roots = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum()
    expected = (first.mean(0) - second.mean(0)).square().sum() + np.trace(a + b) - 2 * roots
    assert frechet(first, second) == pytest.approx(float(expected), rel=1e-5)


def test_wasserstein_is_the_cheapest_matching():
    first, second = ds.randn((2, 30, 1), 0).exp()
    costs = (first - second.T).square().numpy()
    cheapest = costs[scipy.optimize.linear_sum_assignment(costs)].mean() ** 0.5
    assert wasserstein(first, second) == pytest.approx(cheapest, rel=1e-5)


def test_the_sliced_distance_of_a_shift_is_its_rms():
    points = ds.randn((50, 2, 5), 0)
    assert wasserstein(projections(points + 3), projections(points)) == pytest.approx(3, rel=0.15)
    assert wasserstein(projections(points.flip(0)), projections(points)) < 1e-6


def test_the_interval_is_the_normal_one():
    points = ds.randn((200, 2), 0)
    measure = measure_for(points)
    value, low, high = interval(measure.resampled(measure.describe(0.5 * points), measure.describe(points)))
    assert low < 0.5 < high
    # The distance is half the RMS of 400 normal values.
    assert (high - low) / value == pytest.approx(2 * 1.96 / 800**0.5, rel=0.2)


def test_errors_below_the_floor_count_as_equal():
    small = torch.full((4,), 1e-4)
    assert mean_interval(5 * small, small, least=1e-3) == (1, 1, 1)
    assert mean_interval(20 * small, small, least=1e-3)[0] == pytest.approx(2)


@pytest.mark.hub
def test_pictures_are_compared_by_what_they_show_in_any_range():
    noise = ds.randn((2, 12, 1, 8, 8), 0)
    stripes, more = 100 + torch.arange(8) % 2 + 0.05 * noise
    measure = measure_for(stripes)
    same, turned = (measure.distance(measure.describe(x), measure.describe(stripes)) for x in (more, more.mT))
    assert turned > 3 * same > 0


def test_the_command_tells_a_shrunken_distribution_from_a_right_one(tmp_path, capsys):
    options = [
        "--steps",
        "8",
        "--method",
        "auto",
        "--method",
        "ddim",
        "--count",
        "64",
        "--out",
        str(tmp_path),
    ]
    assert main(["bench", "quality", "latent", *options]) == 0
    auto, ddim = json.loads((tmp_path / "quality.json").read_text())["results"]
    assert auto["ratio"][2] < 1 < ddim["ratio"][1]
    assert ddim["ratio"][0] == pytest.approx(ddim["distance"][0] / ddim["peer_distance"][0], rel=2e-3)
    assert "sliced Wasserstein" in capsys.readouterr().out
