import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.schedules.predictions import conversions
from diffsamp.training import from_array, train
from diffsamp.training.objectives import OBJECTIVES

# Three modes, in columns whose units differ by a factor of a million.
WEIGHTS, CENTRES, WIDTH = [0.2, 0.3, 0.5], np.array([[-1, 0], [1, 0], [0, 1.5]]), 0.15
OFFSET, SCALE = np.array([5e4, 0]), np.array([1e3, 1e-3])
RANDOM = np.random.default_rng(0)
MODES = RANDOM.choice(3, 5000, p=WEIGHTS)
POINTS = OFFSET + SCALE * RANDOM.normal(CENTRES[MODES], WIDTH)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    train(
        from_array(POINTS, np.array(["left", "right", "top"])[MODES]), folder, steps=600, batch=256, width=32
    )
    return folder


def run(command, *more):
    return main([*command.split(), *map(str, more)])


def nearest(points):
    """Each point's mode, and its distance from that in widths."""
    distances = np.linalg.norm((np.asarray(points)[:, None] - OFFSET) / SCALE - CENTRES, axis=2)
    return distances.argmin(1), distances.min(1) / WIDTH


@pytest.mark.parametrize("objective", OBJECTIVES.values())
def test_the_target_is_what_the_sampler_takes_it_for(objective):
    data, noise = ds.randn((2, 50, 3), 0).double()
    x, time, target = objective.example(data, noise, torch.linspace(0, 1, 50, dtype=torch.float64))
    sigma = objective.schedule.sigma(time)[:, None]
    weights = conversions(objective.prediction, sigma, objective.schedule.alpha(sigma))
    for (on_input, on_output), expected in zip(weights, (data, noise), strict=True):
        torch.testing.assert_close(on_input * x + on_output * target, expected)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_mode_weights_come_back_in_the_units_of_the_data(objective):
    np.savetxt("points.csv", POINTS, delimiter=",")
    assert run(f"train points.csv --steps 1000 --batch 256 --width 32 --objective {objective}") == 0
    assert run("sample model --count 4000 --out a.npy") == 0
    modes, distances = nearest(np.load("a.npy"))
    np.testing.assert_allclose(np.bincount(modes) / 4000, WEIGHTS, atol=0.04)
    assert np.median(distances) == pytest.approx(np.sqrt(2 * np.log(2)), rel=0.25)


@pytest.mark.parametrize(("stock", "weighted"), [("sgd", "msgd"), ("adamw", "adamw")])
def test_msgd_weights_change_the_run_unless_m_is_the_batch(stock, weighted):
    def weights(optimizer, m=None):
        model = train(from_array(POINTS), f"m{m}", optimizer=optimizer, m=m, steps=3, batch=16, width=8)
        return torch.nn.utils.parameters_to_vector(model.fn.parameters())

    plain = weights(stock)
    assert torch.equal(weights(weighted, 16), plain)
    assert not torch.allclose(weights(weighted, 2), plain)


def test_the_command_goes_round_the_labels(labelled):
    for options, cycle in (("", [0, 1, 2]), ("--label top --label left --guidance 2", [2, 0])):
        assert run(f"sample --count 100 --max-rows 14 --steps 8 --out a.npy {options}", labelled) == 0
        assert (nearest(np.load("a.npy"))[0] == np.resize(cycle, 100)).mean() > 0.97


def test_without_a_label_the_classes_keep_their_shares(labelled):
    model = ds.load(labelled, device="cpu")
    modes, _ = nearest(ds.sample(model, count=2000, seed=0).samples)
    np.testing.assert_allclose(np.bincount(modes) / 2000, WEIGHTS, atol=0.07)


def test_guidance_extrapolates_from_the_unlabelled_prediction(labelled):
    model, x = ds.load(labelled, device="cpu"), ds.randn((5, 2), 0)
    plain, top, guided = (m.denoise(x, 1.0) for m in (model, model.labelled("top"), model.labelled("top", 3)))
    assert not torch.allclose(plain, top, atol=0.1)
    torch.testing.assert_close(guided, plain + 3 * (top - plain))


def test_a_guided_model_is_calibrated_and_benchmarked(labelled, capsys):
    assert run("calibrate --guidance 2 --rounds 4 --trials 3 --out plan.json", labelled) == 0
    bench = "bench accuracy --guidance 2 --plan plan.json --steps 4 --method auto --processors 1 --count 8"
    assert run(bench, labelled) == 0
    results = json.loads(Path("out/accuracy/accuracy.json").read_text())["results"]
    errors = {record["name"]: record["error"] for record in results}
    assert errors["plan plan"][0] < errors["DDIM trailing"][0]
    assert run("sample --plan plan.json", labelled) == 1
    assert "fitted for guidance 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("offset", "width", "dtype"),
    [(1.7e9, 50, "float64"), (0, 1e45, "float64"), (0, 1e-50, "float64"), (2000, 50, "float32")],
)
def test_samples_are_float64_where_float32_cannot_hold_the_data(offset, width, dtype):
    data = offset + width * np.random.default_rng(0).random(500)
    model = train(from_array(data), "model", steps=60, batch=256, width=16, device="cpu")
    assert run("sample model --count 300 --out a.npy") == run("sample model --count 300 --out folder") == 0
    returned = ds.sample(model, count=300, seed=0).samples.numpy()
    for samples in returned, np.load("a.npy"), np.load("folder/000000.npy"):
        assert samples.dtype == dtype
        assert len(np.unique(samples)) > 295
        np.testing.assert_allclose(
            np.quantile((samples - offset) / width, [0.25, 0.75]), [0.25, 0.75], atol=0.1
        )


def test_a_folder_of_pictures_is_learnt_by_class():
    colours = {"blue": (20, 40, 220), "red": (230, 30, 30)}
    for name, colour in colours.items():
        Path("data", name).mkdir(parents=True)
        Image.new("RGB", (9, 7), colour).save(f"data/{name}/a.png")
    assert run("train data --size 3 --width 32 --batch 16 --lr 0.005 --steps 200") == 0
    assert run("sample model --count 2 --steps 5 --out pictures") == 0
    for path, colour in zip(sorted(Path("pictures").glob("*.png")), colours.values(), strict=True):
        pixels = np.array(Image.open(path))
        assert pixels.shape == (3, 3, 3)
        np.testing.assert_allclose(pixels.mean((0, 1)), colour, atol=30)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train missing.npy", "missing.npy does not exist"),
        ("train x.npy --steps 0", "steps: Input should be greater"),
        ("train x.npy --lr nan", "lr: Input should be a finite"),
        ("train x.npy --optimizer lion", "'adamw', 'sgd' or 'msgd'"),
        ("train x.npy --optimizer msgd", "needs m"),
        ("train x.npy --size 8", "applies to a folder"),
        ("train x.npy --out x.npy", "is a file"),
        ("sample plain --label 0", "trained with labels"),
        ("calibrate ring --rounds 3 --guidance 2", "trained with labels"),
        ("sample undropped --label 3", "the classes are '0', '1', '2'"),
        ("sample undropped --guidance 2", "label dropout"),
    ],
)
def test_a_mistake_is_named(command, cause, capsys):
    np.save("x.npy", POINTS)
    train(from_array(POINTS), "plain", steps=1, width=8, progress=False)
    train(from_array(POINTS, MODES), "undropped", steps=1, width=8, label_dropout=0, progress=False)
    assert run(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
