import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import fft

import diffsamp as ds
from diffsamp import calibration
from diffsamp.calibration import course
from diffsamp.calibration.aim import best_aim
from diffsamp.calibration.report import is_gain
from diffsamp.cli import main
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.reference import converged
from diffsamp.models import targets
from diffsamp.plans.bands import Bands
from diffsamp.shipped import config_path, shipped_plans
from helpers import BETAS, SCHEDULES, gaussian_model, recording, relative_error

SHAPE = (3, 8, 8)


def textured(name="betas"):
    """A Gaussian whose variance depends on colour and frequency, as an image's does."""
    colours = np.linalg.qr(np.array([[1.0, 1, 0], [1, -1, 1], [1, 0, -1]]))[0].T
    bands = Bands(SHAPE, colours)
    basis = bands.transform(torch.device("cpu"), torch.float64).forward(torch.eye(192).double())
    variances = 30 * 0.7 ** torch.from_numpy(bands.band).double()
    return ds.Gaussian(torch.zeros(SHAPE), basis * variances @ basis.T, schedule=SCHEDULES[name])


@pytest.fixture(scope="module")
def banded():
    return ds.calibrate(textured(), 4, trials=4, budget=6000, progress=False)


def fresh_error(model, **settings):
    noise = ds.randn((200, *model.shape), 9)
    return float(errors(ds.sample(model, noise=noise, **settings).samples, converged(model, noise)).mean())


def test_the_band_transform_is_the_cosine_transform():
    x = ds.randn((2, 3, 5, 4, 6), 0).double()
    basis = Bands(x.shape[1:], np.eye(3)[::-1]).transform(x.device, x.dtype)
    expected = fft.dctn(x.numpy(), axes=(-2, -1), norm="ortho")[:, ::-1]
    np.testing.assert_allclose(basis.forward(x.flatten(1)).view(x.shape), expected, atol=1e-12)
    torch.testing.assert_close(basis.inverse(basis.forward(x.flatten(1))), x.flatten(1))


def test_the_teacher_follows_the_closed_form_between_its_nodes():
    model = ds.Gaussian(torch.zeros(4), 0.25, schedule=SCHEDULES["flow"])
    teacher = calibration.Teacher(model, 8)
    for sigma in (100, 3.3, 0.4, 0.02):
        assert relative_error(teacher.state(sigma), teacher.noise * (0.25 + sigma**2) ** 0.5) < 5e-4


def test_bands_solve_a_textured_gaussian_almost_exactly(banded):
    assert fresh_error(textured(), plan=banded) < 0.05 * fresh_error(textured(), steps=4)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("processors", [1, 3])
def test_a_plan_beats_auto_on_fresh_noise_and_reports_its_error(name, processors):
    model = targets.latent(SCHEDULES[name], guidance=2)
    plan = ds.calibrate(model, 5, processors, trials=18, progress=False)
    result, error = ds.sample(model, count=1, plan=plan), fresh_error(model, plan=plan)
    assert (result.rounds, result.evaluations) == (5, 5 * processors)
    assert error <= 0.75 * fresh_error(model, steps=5)
    assert plan.report["error"] == pytest.approx(error, rel=0.6)


@pytest.mark.parametrize("budget", [4000, 30_000])
def test_the_budget_is_kept_without_gradients(budget):
    inner = targets.latent(targets.latent_schedule())
    network, calls = recording(
        lambda x, t, **inputs: torch.set_grad_enabled(False).prev or inner.fn(x, t, **inputs)
    )
    inputs = {
        "conditioning": {"conditional": torch.tensor([0.0, 1, 1])},
        "unconditional": {"conditional": torch.zeros(1)},
    }
    model = ds.wrap(network, inner.schedule, "sample", guidance=3, **inputs)
    plan = ds.calibrate(model, 6, 4, shape=(256,), budget=budget, progress=False)
    assert sum(len(x) for x, _ in calls) == plan.report["evaluations"] <= budget


def test_a_fit_that_does_not_win_gives_auto(monkeypatch):
    fit = course.fit_weights

    def spoiled(*arguments, **options):
        found = fit(*arguments, **options)
        spoilt = replace(found.plan, weights=1.5 * found.plan.weights)
        return found._replace(plan=spoilt, residuals=[part + 0.5 for part in found.residuals])

    monkeypatch.setattr(course, "fit_weights", spoiled)
    plan = ds.calibrate(targets.ring(), 8, 2, trials=1, progress=False)
    assert fresh_error(targets.ring(), plan=plan) == fresh_error(targets.ring(), steps=8)
    assert "this is auto" in calibration.describe(plan)


def test_one_hard_sample_does_not_hide_a_gain_but_a_loss_in_the_mean_does():
    auto = torch.ones(100)
    assert is_gain(torch.cat([0.5 * auto[1:], torch.tensor([40.0])]), auto)
    assert not is_gain(torch.cat([0.5 * auto[1:], torch.tensor([60.0])]), auto)


def test_a_large_teacher_leaves_room_for_the_search(monkeypatch):
    model, sizes, fit = targets.ring(), [], course.fit_weights
    teacher = calibration.Teacher(model, 2000, steps=24)

    def counted(lessons, *arguments, **options):
        sizes.append(len(lessons[0].rows))
        return fit(lessons, *arguments, **options)

    monkeypatch.setattr(course, "fit_weights", counted)
    ds.calibrate(model, 4, teacher=teacher, budget=teacher.evaluations + 5000, trials=6, progress=False)
    assert sum(size < max(sizes) for size in sizes) >= 4


def test_a_banded_plan_runs_alike_in_parallel(banded):
    settings = {"count": 3, "seed": 0, "plan": banded}
    expected = ds.sample(textured(), **settings).samples
    assert (
        relative_error(ds.sample(textured(), processors=3, tolerance=0, **settings).samples, expected) < 1e-5
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_plan_gives_the_same_samples_however_the_file_is_saved_again(banded, tmp_path, encoding):
    path = tmp_path / "plan.json"
    banded.save(path)
    path.write_text(
        json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), encoding, newline="\r\n"
    )
    loaded = ds.Plan.load(path)
    assert loaded.report == banded.report
    first, second = (ds.sample(textured(), count=2, seed=0, plan=plan).samples for plan in (banded, loaded))
    assert torch.equal(first, second)


def test_a_plan_fits_the_same_schedule_however_it_was_wrapped(banded):
    source = textured()
    narrow = ds.NoiseSchedule.from_betas(BETAS.float())
    model = ds.wrap(lambda x, t: source(x, t.to(x), {}), narrow, "sample", integer_timesteps=True)
    ours, expected = (ds.sample(each, (2, *SHAPE), seed=0, plan=banded).samples for each in (model, source))
    assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize(
    ("model", "shape", "cause"),
    [
        (gaussian_model("vp"), SHAPE, "another noise schedule"),
        (gaussian_model("flow", "flow"), SHAPE, "another noise schedule"),
        (gaussian_model(), (3, 4, 16), r"shape \(3, 8, 8\)"),
        (
            gaussian_model(conditioning={"mean": 1}, unconditional={"mean": 1}, guidance=5),
            SHAPE,
            "guidance 1, not 5",
        ),
    ],
)
def test_a_plan_refuses_another_model(banded, model, shape, cause):
    with pytest.raises(ValueError, match=cause):
        ds.sample(model, (1, *shape), plan=banded)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "line"),
        (lambda text: "[]", "diffsamp-plan"),
        (lambda text: text.replace('"version": 2', '"version": 9'), "version is 9"),
        (lambda text: text.replace('"carry"', '"cary"'), "carry"),
        (lambda text: text.replace('"sigmas": [[', '"sigmas": [[5],['), "do not match 5 rounds"),
        (lambda text: text.replace('"sigmas": [[', '"sigmas": [[-'), "positive"),
        (lambda text: text.replace('"basis": [1.0', '"basis": [NaN'), "finite"),
    ],
)
def test_a_damaged_file_is_refused_by_name(banded, tmp_path, damage, cause):
    path = tmp_path / "mine.json"
    banded.save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=rf"mine\.json is not a usable plan file.*{cause}"):
        ds.Plan.load(path)


def test_the_command_makes_plans_that_sample_takes(tmp_path, capsys):
    assert (
        main(
            [
                "calibrate",
                "ring",
                "--rounds",
                "4",
                "--rounds",
                "6",
                "--processors",
                "2",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert capsys.readouterr().out.count("auto has") == 2
    assert main(["sample", "--plan", str(tmp_path / "6x2.json"), "--out", str(tmp_path / "a.npy")]) == 0
    assert "6 rounds" in capsys.readouterr().out


def test_every_shipped_plan_opens_and_fits_the_cifar_schedule():
    paths = sorted(config_path("plans", "ddpm-cifar10-32").glob("*.json"))
    assert {path.stem for path in paths} == {"5x1", "7x1", "10x1", "20x1", "5x8", "7x8", "10x8"}
    for path in paths:
        plan = ds.Plan.load(path)
        plan.check_fits(SCHEDULES["betas"], (3, 32, 32), 1.0)
        assert f"{plan.rounds}x{plan.processors}" == path.stem


def test_other_weights_on_that_schedule_get_no_shipped_plan(checkpoint):
    assert shipped_plans(ds.load(checkpoint)) == {}


@pytest.mark.hub
def test_the_command_states_its_cost_without_a_terminal(tmp_path, capsys):
    assert main(["calibrate", "ring", "--rounds", "3", "--out", str(tmp_path)]) == 0
    assert "Calibrating takes up to" in capsys.readouterr().out


def test_the_command_uses_a_shipped_plan_and_it_matches_a_long_run(tmp_path, capsys):
    name, out = "google/ddpm-cifar10-32", tmp_path / "a.npy"
    assert main(["sample", name, "--count", "2", "--steps", "10", "--out", str(out)]) == 0
    assert "shipped plan 10x1" in capsys.readouterr().out
    long_run = ds.sample(ds.load(name), count=2, seed=0, steps=40).samples.cpu()
    assert errors(torch.from_numpy(np.load(out)), long_run).mean() < 0.02


def test_the_aim_minimises_a_linear_residual():
    slopes, best = ds.randn((8, 5, 40), 0), np.linspace(-1, 1, 8)
    floor = 0.01 * ds.randn((5, 40), 1)
    found = best_aim(
        lambda aim: floor + torch.tensordot(torch.from_numpy(aim.ravel() - best).float(), slopes, 1)
    )
    np.testing.assert_allclose(found.ravel(), best, atol=0.02)
