import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp.calibration import Teacher, Use, costs_of, course, fit_plans, polish
from diffsamp.calibration.descent import Descent
from diffsamp.calibration.fitting import fit_weights
from diffsamp.calibration.site import find_site
from diffsamp.calibration.student import Lesson
from diffsamp.engine import bind, start_run
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged
from diffsamp.models import targets
from diffsamp.plans.refined import RefinedPlan
from diffsamp.plans.refinement import Refinement
from helpers import relative_error
from networks import SHAPE, telling

QUICK = {"budget": 16_000, "trials": 1, "progress": False}


def fresh_error(model, plan):
    noise = ds.randn((600, *model.shape), 9)
    return float(errors(ds.sample(model, noise=noise, plan=plan).samples, converged(model, noise)).mean())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (telling, {"heads": False}),
        (telling, {"processors": 2}),
        (lambda: targets.mixture(4, 0), {"gradients": True}),
    ],
)
def test_gradients_gain_at_the_same_budget_and_the_report_holds(make, options):
    model = make()
    plan, unpolished = (ds.calibrate(model, 3, **QUICK | options | own) for own in ({}, {"gradients": False}))
    error = fresh_error(model, plan)
    assert error < 0.95 * fresh_error(model, unpolished)
    assert plan.report["error_low"] < error < plan.report["error_high"]


def test_the_budget_counts_backward_passes_and_the_network_is_left_alone():
    model, rows = telling(), []
    model.fn.requires_grad_().train()
    before = copy.deepcopy(model.fn.state_dict())

    def count(module, inputs, output):
        assert not module.training
        rows.append(len(output) * (3 if output.requires_grad else 1))

    with model.fn.register_forward_hook(count):
        plan = ds.calibrate(model, 3, **QUICK)
    assert 0.95 * QUICK["budget"] < sum(rows) == plan.report["evaluations"] <= QUICK["budget"]
    assert model.fn.training
    assert all(part.grad is None for part in model.fn.parameters())
    torch.testing.assert_close(model.fn.state_dict(), before, rtol=0, atol=0)


def test_a_network_without_gradients_is_calibrated_unless_they_are_asked_for():
    inner = telling()
    model = ds.wrap(
        lambda x, time: inner.fn(x, time).detach(), inner.schedule, "sample", shape=SHAPE, clip=3.0
    )
    plan = ds.calibrate(model, 3, **QUICK)
    assert plan.report["error"] < plan.report["auto_error"]
    with pytest.raises(ValueError, match="gives no gradient"):
        ds.calibrate(model, 3, gradients=True, **QUICK)
    with pytest.raises(ValueError, match="gradients need a budget of at least 2,700"):
        ds.calibrate(inner, 3, gradients=True, budget=2000)


def test_a_teacher_that_leaves_little_budget_still_gets_its_plan():
    teacher = Teacher(model := telling(), 200, steps=24)
    plan = ds.calibrate(model, 3, teacher=teacher, budget=teacher.evaluations + 200, progress=False)
    assert plan.report["evaluations"] <= teacher.evaluations + 200


def test_a_short_plan_counts_the_teacher_that_it_shares_with_a_long_one():
    uses = [Use(telling(), SHAPE)]
    forms = [costs_of(uses, rounds, 1, False, False) for rounds in (3, 20)]
    assert forms[0].least_to_polish(1, None) == 2700
    short, unpolished = (
        next(fit_plans(uses, forms, 2700, trials=1, gradients=each)) for each in (None, False)
    )
    assert short.report == unpolished.report


def test_inference_mode_is_a_request_for_no_gradients():
    model = telling()
    with torch.inference_mode():
        plan = ds.calibrate(model, 3, **QUICK)
    # Finding that out took one evaluation.
    expected = ds.calibrate(model, 3, gradients=False, **QUICK | {"budget": QUICK["budget"] - 1})
    assert plan.report["error"] == pytest.approx(expected.report["error"])


def test_heads_are_polished_too():
    model = telling()
    lesson = Lesson(teacher := Teacher(model, 200, steps=24), torch.arange(200))
    with torch.no_grad():
        refining = {"mean": teacher.mean, "site": find_site(teacher, None)[0]}
        fit = fit_weights([lesson], teacher.bands, np.array([[3.0], [0.5]]), **refining)
    both, table = (
        polish.polish([lesson], each, 6000, False) for each in (fit, fit._replace(head_moments={}))
    )
    assert both.fit.errors.log().mean() < table.fit.errors.log().mean() < table.before.log().mean()
    # What was stored is what was measured.
    refined = RefinedPlan(Refinement(both.fit.plan, teacher.mean, heads=both.fit.heads))
    held = torch.arange(len(both.before))
    with torch.no_grad():
        run = start_run(bind(refined, model.schedule, model.prediction), teacher.noise[held])
        torch.testing.assert_close(
            teacher.errors(teacher.driver.finish(run, teacher.conditioning(held)), held),
            both.fit.errors,
            rtol=0.01,
            atol=1e-4,
        )


def test_recomputing_activations_bounds_the_rows_and_changes_nothing(monkeypatch):
    model, rows = telling(), []
    lesson = Lesson(teacher := Teacher(model, 20, steps=24), torch.arange(20))
    with torch.no_grad():
        fit = fit_weights([lesson], teacher.bands, np.array([[20.0], [2.0], [0.3]]))
    kept = polish.polish([lesson], fit, 900, False).fit.plan
    monkeypatch.setattr(polish, "free_bytes", lambda device: 0)
    with model.fn.register_forward_pre_hook(
        lambda _, given: rows.append(len(given[0]) * given[0].requires_grad)
    ):
        recomputed = polish.polish([lesson], fit, 900, False).fit.plan
    assert max(rows) == 1
    assert relative_error(recomputed.weights, kept.weights) < 0.02 * relative_error(
        fit.plan.weights, kept.weights
    )


def test_a_polish_that_diverges_slows_down_and_still_gains(monkeypatch):
    lesson = Lesson(teacher := Teacher(telling(), 200, steps=24), torch.arange(200))
    with torch.no_grad():
        fit = fit_weights([lesson], teacher.bands, np.array([[20.0], [2.0], [0.3]]))
    monkeypatch.setattr(polish, "RATE", 20.0)
    found = polish.polish([lesson], fit, 12_000, False)
    assert found.fit.errors.mean() < found.before.mean()


def test_a_polish_that_loses_is_dropped(monkeypatch):
    def spoiled(lessons, fit, *rest):
        found = polish.polish(lessons, fit, *rest)
        plan = replace(fit.plan, weights=2 * fit.plan.weights)
        return found._replace(fit=found.fit._replace(plan=plan, residuals=[2 * found.fit.residuals[0]]))

    monkeypatch.setattr(course, "polish", spoiled)
    plan = ds.calibrate(model := telling(), 3, heads=False, **QUICK)
    assert fresh_error(model, plan) < plan.report["error_high"] < plan.report["auto_error"]


def test_a_range_of_guidance_is_polished_as_one():
    on, off = {"shift": torch.tensor([0.3])}, {"shift": torch.zeros(1)}
    model = telling(conditioning=on, unconditional=off, guidance=2)
    settings = QUICK | {"guidance": [1.5, 2.5], "img2img": False, "budget": 40_000}
    plan, unpolished = (ds.calibrate(model, 3, gradients=each, **settings) for each in (None, False))
    assert fresh_error(model, plan) < 0.95 * fresh_error(model, unpolished)


def test_whitening_descends_a_narrow_valley_sooner():
    mixing = torch.linalg.qr(ds.randn((12, 12), 0).double())[0] * torch.logspace(0, -1.5, 12)
    wanted = ds.randn((4, 12), 1).double()

    def distance(whitens):
        place = torch.zeros_like(wanted)
        descent = Descent(place, 150, 0.2, whitens)
        for step in range(150):
            probes = ds.randn((12, 6), 2 + step).double()
            place += descent.move((place - wanted) @ mixing @ probes @ probes.T @ mixing.T)
        return float((place - wanted).norm())

    assert distance(True) < 0.8 * distance(False)


def test_a_trial_with_foresight_foretells_the_fit_to_many_trajectories():
    teacher, levels = Teacher(telling(), 240, steps=24), np.array([[40.0], [8.0], [2.0], [0.7], [0.2]])

    @torch.no_grad()
    def error(parts, foresight):
        lessons = [Lesson(teacher, rows) for rows in torch.arange(240).chunk(parts)]
        fits = [fit_weights([each], teacher.bands, levels, foresight=foresight) for each in lessons]
        return float(torch.cat([fit.errors for fit in fits]).log().mean())

    truth = error(1, 0.0)
    assert abs(error(20, 0.475) - truth) < 0.5 * abs(error(20, 0.0) - truth)
