"""The survey's three checks, on recent pipelines that use their scheduler in ways of their own."""

import pytest

from benchmarks.survey.oracles import Oracles
from integrations.recent import BUILDERS, trial


@pytest.fixture(scope="module", params=BUILDERS)
def oracles(request):
    return Oracles(trial(request.param))


def test_ddim_on_the_stock_grid_is_the_stock_first_order_sampler(oracles):
    finding = oracles.first_order()
    assert finding.passed, finding


def test_a_short_run_is_the_replaced_schedulers(oracles):
    finding = oracles.short_run()
    assert finding.passed, finding


def test_a_long_run_is_about_as_near_to_converged_as_stock(oracles):
    finding = oracles.convergence()
    assert finding.passed, finding
