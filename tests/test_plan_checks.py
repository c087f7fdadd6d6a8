"""A calibrated plan is refused where it would lose to auto, and costs nothing more where it is at home."""

import copy
import json
import warnings

import pytest
import torch

import diffsamp as ds
from diffsamp.calibration import course
from diffsamp.calibration.search import Choice
from diffsamp.cli import main
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.k_diffusion import sample_diffsamp
from diffsamp.models import targets
from diffsamp.plans import TablePlan
from helpers import recording, relative_error
from promise.unsuited import BETAS, Labelled, shapes, true_ratio

MODELS = shapes(64)
NOISE = ds.randn((1, 64), 11)  # lower seeds drew the models' own means
ROUNDS = 5


@pytest.fixture
def network():
    return Labelled(MODELS)


@pytest.fixture(scope="module")
def records():
    models = {label: Labelled(MODELS).model(label) for label in ("centred", "narrow", "modes")}
    return {
        # With no search, a plan keeps most of auto's weights, and suits the other labels too well.
        label: ds.calibrate(model, ROUNDS, trials=2, progress=False).to_record()
        for label, model in models.items()
    }


@pytest.fixture
def plans(records):
    """As another process would read them, remembering nothing."""
    return {label: TablePlan.from_record(record) for label, record in records.items()}


def in_sample(model, plan):
    return ds.sample(model, noise=NOISE, plan=plan).samples


def in_sweeps(model, plan):
    return ds.sample(model, noise=NOISE, plan=plan, processors=3, tolerance=0).samples


def in_a_module(model, plan):
    return ds.as_module(model, plan=plan)(NOISE)


def in_a_hand_loop(model, plan):
    scheduler, x = DiffsampScheduler(prediction_type="sample", clip_sample=False, plan=plan), NOISE
    scheduler.set_timesteps(plan.rounds)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t[None].float(), model.conditioning), t, x).prev_sample
    return x


def in_k_diffusion(model, plan):
    sigmas = torch.from_numpy(plan.levels())
    return sample_diffsamp(
        model.denoise, NOISE * float(1 + sigmas[0] ** 2) ** 0.5, sigmas, plan=plan, disable=True
    )


every_entry = pytest.mark.parametrize(
    "entry", [in_sample, in_sweeps, in_a_module, in_a_hand_loop, in_k_diffusion]
)


@every_entry
@pytest.mark.parametrize("label", ["narrow", "modes"])
def test_another_label_is_refused(network, plans, entry, label):
    assert true_ratio(network.model(label), plans["centred"], 16) > 5
    with pytest.raises(ds.UnsuitedPlanError, match="plan"):
        entry(network.model(label), plans["centred"])


@every_entry
@pytest.mark.filterwarnings("error::diffsamp.UnsuitedPlanWarning")
@pytest.mark.parametrize(("label", "gain"), [("modes", 1), ("modes, tuned", 1), ("modes", 1.01)])
def test_its_own_model_a_like_label_and_a_fine_tune_get_the_plans_samples(network, plans, entry, label, gain):
    network.gain.data *= gain
    model, plan = network.model(label), plans["modes"]
    assert relative_error(entry(model, plan).detach(), in_sample(model, plan.unchecked())) < 1e-4


@pytest.mark.parametrize("entry", [in_sample, in_a_module])
def test_other_weights_stand_trial_though_their_runs_look_the_same(entry, monkeypatch):
    def gaussian(variance):
        return ds.Gaussian(MODELS["narrow"].mean, variance, schedule=BETAS)

    # On a Gaussian every trial is exact, so rounding would decide whether the plan keeps auto's weights.
    levels = ds.make_plan(BETAS, steps=10).levels()[:-1, None]
    monkeypatch.setattr(course, "search", lambda *arguments: Choice(levels, 1.0))
    plan = ds.calibrate(gaussian(0.1), 10, trials=2, progress=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ds.UnsuitedPlanWarning)
        in_k_diffusion(gaussian(0.11), plan)
    assert true_ratio(gaussian(0.11), plan, 16) > 1.5
    with pytest.raises(ds.UnsuitedPlanError, match="where auto has"):
        entry(gaussian(0.11), plan)


def test_the_fitted_weights_pay_nothing_and_new_ones_pay_once(network, plans):
    def rows_spent():
        network.rows = 0
        in_sample(network.model("modes"), plans["modes"])
        return network.rows

    assert rows_spent() == ROUNDS
    network.gain.data *= 1.01
    assert rows_spent() > 100 * ROUNDS
    assert rows_spent() == ROUNDS


def test_an_unfamiliar_label_that_suits_the_plan_pays_once(network, plans):
    spent = []
    for seed in range(2):
        network.rows = 0
        ds.sample(network.model("centred"), count=16, seed=20 + seed, plan=plans["modes"])
        spent.append(network.rows)
    assert spent[0] > spent[1] == 16 * ROUNDS


def test_a_function_is_known_to_the_process_that_calibrated_it():
    function, calls = recording(lambda x, t: MODELS["centred"](x, t, {}))
    model = ds.wrap(function, BETAS, "sample", shape=(64,))
    plan = ds.calibrate(model, 3, trials=1, budget=4000, progress=False)
    calls.clear()
    in_sample(model, plan)
    assert len(calls) == 3
    in_sample(model, copy.deepcopy(plan))
    assert len(calls) > 30


def test_a_few_unsuited_rows_in_a_batch_are_found(plans):
    def by_row(x, t, odd):
        return torch.where(odd[:, None], MODELS["wide"](x, t, {}), MODELS["centred"](x, t, {}))

    model = ds.wrap(by_row, BETAS, "sample", shape=(64,), conditioning={"odd": torch.tensor([False])})
    ds.sample(model, count=40, seed=11, plan=plans["centred"])
    with pytest.raises(ds.UnsuitedPlanError):
        ds.sample(
            model.conditioned({"odd": torch.arange(40) % 8 == 7}), count=40, seed=11, plan=plans["centred"]
        )


def test_a_module_checks_its_first_calls_and_then_only_on_request(network, plans):
    run = ds.as_module(network.model("centred"), plan=plans["centred"])
    run(NOISE, label="centred")
    with pytest.raises(ds.UnsuitedPlanError):
        run(NOISE, label="wide")
    for _ in range(7):
        run(NOISE, label="centred")
    network.rows = 0
    run(NOISE, label="centred")
    assert network.rows == ROUNDS
    with pytest.raises(ds.UnsuitedPlanError):
        run.check(NOISE, label="wide")


class Shrinking(torch.nn.Module):
    def __init__(self, variance):
        super().__init__()
        self.variance = torch.nn.Parameter(torch.tensor(variance))

    def forward(self, x, sigma):
        return x * self.variance / (self.variance + sigma[:, None] ** 2)


@pytest.mark.traces
def test_a_module_exports_at_once_on_the_fitted_weights_and_after_a_call_on_others():
    base, tuned = (
        ds.wrap(Shrinking(each), ds.NoiseSchedule.edm(), "sample", shape=(64,)) for each in (1.0, 1.001)
    )
    plan = ds.calibrate(base, 2, trials=1, budget=4000, progress=False)
    runs = [ds.as_module(model, plan=plan) for model in (base, tuned)]
    with pytest.raises(ds.UnsuitedPlanError, match="call the module once"):
        torch.export.export(runs[1], (NOISE,))
    runs[1](NOISE)
    for run in runs:
        torch.testing.assert_close(torch.export.export(run, (NOISE,)).module()(NOISE), run(NOISE))


def test_check_plan_ties_a_plan_to_a_use_that_the_scheduler_refused(network, plans):
    model, plan = network.model("centred"), plans["modes"]
    with pytest.raises(ds.UnsuitedPlanError, match="check_plan"):
        in_a_hand_loop(model, plan)
    checked = ds.check_plan(model, plan)
    assert torch.equal(in_a_hand_loop(model, checked), in_a_hand_loop(model, plan.unchecked()))
    ratio = checked.report["error"] / checked.report["auto_error"]
    assert ratio == pytest.approx(true_ratio(model, plan), rel=0.2)
    with pytest.raises(ds.UnsuitedPlanError, match="where auto has"):
        ds.check_plan(network.model("modes"), plans["centred"])


def test_only_a_signature_needs_version_2_and_check_plan_adds_one(network, plans, tmp_path):
    path, model = tmp_path / "plan.json", network.model("modes")
    plans["modes"].unchecked().save(path)
    assert json.loads(path.read_text())["version"] == 1
    assert "signature" not in path.read_text()
    checked = ds.check_plan(model, ds.Plan.load(path))
    checked.save(path)
    record = json.loads(path.read_text())
    assert (record["version"], ds.Plan.load(path).signature) == (2, checked.signature)
    record["fitted_for"]["signature"]["centre"].pop()
    path.write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"not a usable plan file.*traits"):
        ds.Plan.load(path)


def test_a_model_that_gives_nan_is_blamed_and_not_the_plan(network, plans):
    network.gain.data *= torch.nan
    with pytest.raises(ds.ModelOutputError):
        in_sample(network.model("modes"), plans["modes"])


def test_the_command_writes_nothing_with_an_unsuited_plan(tmp_path, capsys):
    ring = targets.ring()
    gaussian = ds.Gaussian([0.0, 0.0], 0.25, schedule=ring.schedule)
    ds.calibrate(gaussian, ROUNDS, trials=1, progress=False).save(tmp_path / "plan.json")
    assert (
        main(["sample", "ring", "--plan", str(tmp_path / "plan.json"), "--out", str(tmp_path / "a.npy")]) == 1
    )
    assert "does not suit" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.npy"))
