import copy
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.engine import driver
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged
from helpers import relative_error
from networks import SHAPE, Telling, telling

NOISE = ds.randn((300, *SHAPE), 9)
QUICK = {"budget": 12_000, "trials": 1, "gradients": False, "progress": False}


def error(model, plan):
    return float(errors(ds.sample(model, noise=NOISE, plan=plan).samples, converged(model, NOISE)).mean())


@pytest.fixture(scope="module")
def fitted():
    model = telling()
    return model, ds.calibrate(model, 3, **QUICK)


@pytest.mark.parametrize(("kind", "name"), [("conv", "betas"), ("tokens", "flow"), ("transposed", "edm")])
def test_heads_gain_on_fresh_noise_as_reported_and_within_the_budget(kind, name):
    model, rows = telling(kind, name), []
    with model.fn.register_forward_hook(lambda module, inputs, output: rows.append(len(output))):
        plan = ds.calibrate(model, 3, **QUICK)
        assert sum(rows) == plan.report["evaluations"] <= QUICK["budget"]
        rows.clear()
        assert ds.sample(model, noise=NOISE[:64], plan=plan).rounds == len(rows) == 3
    assert plan.refinement.heads is not None
    assert error(model, plan) < 0.8 * error(model, plan.without_heads())
    for each in plan, plan.without_heads():
        assert each.report["error_low"] < error(model, each) < each.report["error_high"]


def test_a_network_may_cut_its_batch_into_parts(fitted):
    (model, plan), noise = fitted, NOISE[:16]
    parted = ds.wrap(
        lambda x, time: torch.cat([*map(model.fn, x.split(5), time.split(5))]), model.schedule, "sample"
    )
    ours, expected = (ds.sample(each, noise=noise, plan=plan).samples for each in (parted, model))
    assert relative_error(ours, expected) < 1e-4


def test_guided_heads_read_both_halves():
    on, off = {"shift": torch.tensor([0.3])}, {"shift": torch.zeros(1)}
    model = telling(conditioning=on, unconditional=off, guidance=2)
    plan = ds.calibrate(model, 3, **QUICK | {"budget": 24_000, "trials": 8, "gradients": None})
    assert plan.refinement.heads is not None
    assert plan.report["error_low"] < error(model, plan) < plan.report["error_high"]
    assert error(model, plan) < 0.8 * error(model, plan.without_heads())


@pytest.mark.traces
def test_every_way_of_running_heads_agrees(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_compiled", partial(torch.compile, backend="eager"))
    (model, plan), noise = fitted, NOISE[:16]
    plan.save(tmp_path / "a.json")
    expected, loaded = ds.sample(model, noise=noise, plan=plan).samples, ds.Plan.load(tmp_path / "a.json")
    module, closure = ds.as_module(model, plan=loaded), lambda x, time: model.fn(x, time)
    found = [
        module(noise),
        torch.export.export(module, (noise,)).module()(noise),
        torch.compile(module, fullgraph=True, backend="eager")(noise),
        ds.sample(model, noise=noise, plan=loaded, max_rows=5, callback=lambda preview: None).samples,
        ds.sample(model, noise=noise, plan=loaded, compile=True).samples,
        ds.sample(model, noise=noise, plan=loaded, differentiable=True).samples,
        ds.sample(ds.wrap(closure, model.schedule, "sample"), noise=noise, plan=loaded).samples,
    ]
    with ThreadPoolExecutor(3) as pool:
        found += pool.map(lambda _: ds.sample(model, noise=noise, plan=plan).samples, range(6))
    assert max(relative_error(each, expected) for each in found) < 1e-4
    assert not model.fn.last._forward_pre_hooks


def test_other_weights_and_other_entry_points_run_the_plan_without_heads(fitted):
    (model, plan), noise = fitted, NOISE[:16]
    tuned = copy.deepcopy(model)
    tuned.fn.last.bias += 1e-4
    plain = ds.sample(model, noise=noise, plan=plan.without_heads()).samples
    assert relative_error(ds.sample(model, noise=noise, plan=plan).samples, plain) > 0.01
    assert relative_error(ds.sample(tuned, noise=noise, plan=plan).samples, plain) < 0.002
    assert (
        relative_error(ds.sample(model, noise=noise, plan=plan, processors=3, tolerance=0).samples, plain)
        < 1e-4
    )
    assert "refinement" not in DiffsampScheduler(plan=plan, prediction_type="sample").config.plan


def test_a_layer_can_be_named_and_a_wrong_name_is_refused():
    class Followed(Telling):
        def forward(self, x, time):
            output = super().forward(x, time)
            self.other(time[:, None])
            return output

    model = telling()
    model.fn.__class__, model.fn.other = Followed, torch.nn.Linear(1, 1)
    assert getattr(ds.calibrate(model, 3, **QUICK).refinement, "heads", None) is None
    assert ds.calibrate(model, 3, heads="last", **QUICK).refinement.heads is not None
    assert ds.calibrate(model, 3, heads=False, **QUICK).refinement is None
    for name, cause in ("final", "must name one"), ("other", "cannot carry heads"):
        with pytest.raises(ValueError, match=cause):
            ds.calibrate(model, 3, heads=name, **QUICK)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-40], lambda text: "AAAA" + text[4:], lambda text: "?"]
)
def test_damaged_heads_are_refused(fitted, tmp_path, damage):
    record = fitted[1].to_record()
    record["refinement"]["tensors"] = damage(record["refinement"]["tensors"])
    (tmp_path / "a.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="refinement are damaged"):
        ds.Plan.load(tmp_path / "a.json")
