"""`processors="auto"`, on models whose cost is charged to a simulated clock."""

import pytest
import torch

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.engine import sweep
from diffsamp.support import devices
from helpers import SCHEDULES, gaussian_network, relative_error


@pytest.fixture
def timed(monkeypatch):
    """Makes a model whose call takes `cost(rows)`, and the list of those times."""
    spent, network = [], gaussian_network("betas", "epsilon")
    monkeypatch.setattr(devices, "clock", lambda device: sum(spent))

    def make(cost):
        return ds.wrap(
            lambda x, t: spent.append(cost(len(x))) or network(x, t), SCHEDULES["betas"], shape=(300,)
        )

    return make, spent


@pytest.mark.parametrize(
    ("cost", "settings", "expected"),
    [
        (lambda rows: max(1, rows / 16), {"count": 1}, 16),
        (lambda rows: max(1, rows / 32), {"count": 4, "method": "midpoint"}, 8),
        (lambda rows: 1, {"count": 1, "max_rows": 8}, 8),
        (lambda rows: 1, {"count": 300, "max_rows": 100}, 1),
        (lambda rows: rows, {"count": 1}, 1),
        (lambda rows: 1 + 0.45 * (rows > 1) + 9 * (rows > 2), {"count": 1}, 1),
        (lambda rows: 1 + 0.4 * (rows > 1), {"count": 1, "tolerance": 0, "max_rows": 4}, 1),
    ],
)
def test_auto_is_never_slower_than_sequential_and_measures_once(timed, cost, settings, expected):
    (make, spent), settings = timed, settings | {"steps": 60, "seed": 0}
    model = make(cost)
    sequential, limit = ds.sample(model, **settings), sum(spent)
    first = ds.sample(model, processors="auto", **settings)
    spent.clear()
    again = ds.sample(model, processors="auto", **settings)
    assert first.processors == again.processors == expected
    assert sum(spent) <= (limit if expected == 1 else 0.85 * limit)
    assert torch.equal(first.samples, again.samples)
    assert relative_error(again.samples, sequential.samples) < 5e-3


def test_the_command_takes_auto(tmp_path, capsys):
    assert main(["sample", "--processors", "auto", "--count", "3", "--out", str(tmp_path / "a.npy")]) == 0
    assert (
        main(["sample", "--processors", "many"])
        == main(["sample", "--processors", "auto", "--sweeps", "2"])
        == 1
    )
    assert capsys.readouterr().err.count("auto") == 2


@pytest.mark.parametrize(("sweep_cost", "expected"), [(0.2, 16), (2, 1)])
def test_a_sweeps_own_time_counts(timed, monkeypatch, sweep_cost, expected):
    (make, spent), slide = timed, sweep.slide
    monkeypatch.setattr(sweep, "slide", lambda window: spent.append(sweep_cost) or slide(window))
    model, settings = make(lambda rows: max(1, rows / 16)), {"count": 1, "steps": 60, "seed": 0}
    assert ds.sample(model, processors="auto", **settings).processors == expected
    spent.clear()
    ds.sample(model, processors="auto", **settings)
    assert sum(spent) <= 60
