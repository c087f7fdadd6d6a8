import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import diffsamp as ds
from diffsamp.bench import accuracy
from diffsamp.bench.suite import caches, flows, imputer, recipes, transformer
from diffsamp.bench.suite.galaxies import galaxies
from diffsamp.bench.suite.scores import score
from diffsamp.bench.suite.subjects import Subject
from diffsamp.cli import main
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.peers import SHIPPED, peers
from diffsamp.evaluation.reference import converged
from helpers import SCHEDULES, gaussian_model, gaussian_network, gaussian_solution, relative_error


def wavy(x, t):
    return 0.8 * x + 0.3 * torch.sin(2 * x + t[:, None] / 100)


@pytest.mark.parametrize("peer", ["Heun time", SHIPPED])
def test_flow_peers_are_diffusers_schedulers(peer):
    from diffusers import FlowMatchEulerDiscreteScheduler, FlowMatchHeunDiscreteScheduler

    model = ds.wrap(wavy, ds.NoiseSchedule.flow(time_scale=1000), "flow")
    if peer == SHIPPED:
        stock = FlowMatchEulerDiscreteScheduler()
    else:  # its grid ends at the last training timestep, and ours one step before the end
        stock = FlowMatchHeunDiscreteScheduler()
        stock.sigma_min = 0.25 + 0.75e-3
    stock.set_timesteps(7 if peer == SHIPPED else 4)
    x = noise = ds.randn((4, 6), 0)
    for t in stock.timesteps:
        x = stock.step(wavy(x, t.expand(4)), t, x).prev_sample
    assert (peers(model.schedule)[peer](model, noise, 7) - x).abs().max() < 1e-4


@pytest.mark.parametrize("calls", [1, 2, 5, 10])
def test_heun_spends_the_calls_that_it_is_given(calls):
    seen = []
    peers()["Heun log"](ds.wrap(lambda x, t: seen.append(t) or x, SCHEDULES["edm"]), torch.ones(1, 1), calls)
    assert len(seen) == calls


def test_the_reference_of_a_network_with_few_timesteps_is_not_first_order():
    schedule, noise = imputer.SCHEDULE, ds.randn((16, 4), 0)

    def denoise(x, t):
        sigma = schedule.sigma(t)[:, None]
        return gaussian_network("edm", "sample")(x / schedule.alpha(sigma), sigma)

    model = ds.wrap(denoise, schedule, "sample", integer_timesteps=True)
    assert relative_error(converged(model, noise), gaussian_solution(schedule, noise)) < 0.005


def test_a_recipe_is_seeded_and_trains_once(tmp_path, monkeypatch):
    def weights():
        network = recipes.trained(
            "toy", partial(torch.nn.Linear, 2, 1), lambda: made.append(1) or loss, 200, 0.1
        )
        return network.weight

    def loss(network):
        x = torch.randn(16, 2)
        return (network(x) - 3 * x[:, :1]).square().mean()

    made = []
    first, again = weights(), weights()
    monkeypatch.setenv("DIFFSAMP_CACHE", str(tmp_path / "another"))
    torch.manual_seed(5)
    assert torch.equal(first, again)
    assert torch.equal(first, weights())
    assert len(made) == 2
    assert first[0].tolist() == pytest.approx([3, 0], abs=0.02)


def test_reflow_straightens_the_paths(monkeypatch):
    for name, value in {"WIDTH": 32, "TRAINING_STEPS": 300, "PAIRS": 2000, "BATCH": 128}.items():
        monkeypatch.setattr(flows, name, value)
    noise = ds.randn((256, 2), 5)
    curved, straight = (
        errors(ds.sample(model, noise=noise, steps=1).samples, converged(model, noise)).mean()
        for model in (flows.flow(), flows.reflow())
    )
    assert straight < 0.3 * curved


@pytest.fixture(scope="module")
def small_transformer():
    torch.manual_seed(0)
    network = transformer.Transformer(layers=3).eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        if not weight.any() or "timestep_embedder" in name:
            weight.normal_(std=0.02)
    return transformer.guided(network).for_rows(torch.arange(2))


@pytest.mark.parametrize(
    ("setting", "most"),
    [("TaylorSeer lite of order 2, every 4", 4.1), ("FirstBlockCache 0.2", 6), ("MagCache 0.2", 6)],
)
def test_each_cache_saves_work_and_stays_near(small_transformer, setting, most, monkeypatch):
    monkeypatch.setattr(caches, "CALIBRATION_COUNT", 1)
    run = partial(
        caches.cached_run, order=1, steps=7, model=small_transformer, noise=ds.randn((2, 1, 28, 28), 0)
    )
    cached, plain = run(dict(caches.settings())[setting]), run(lambda model, steps: None)
    assert plain[0, -1] == 7
    assert 1 < cached[0, -1] < most
    assert 0 < relative_error(cached[:, :-1], plain[:, :-1]) < 0.05


def test_a_cache_is_chosen_within_its_budget(small_transformer, monkeypatch):
    monkeypatch.setattr(caches, "STEPS", (7, 14))
    monkeypatch.setattr(caches, "SOLVERS", {"Euler": 1})
    few = list(caches.settings())[4:5]
    monkeypatch.setattr(caches, "settings", lambda: few)
    monkeypatch.setattr("diffsamp.evaluation.reference.NETWORK_STEPS", 30)
    best = caches.best_caches(accuracy.Testbed(small_transformer, 2), [2, 5, 10])
    assert [(budget, cache.name.split()[-4]) for budget, cache in best.items()] == [(5, "7"), (10, "14")]


def test_outside_weights_of_another_kind_are_refused(tmp_path):
    with (tmp_path / "other.eqx").open("wb") as file:
        np.save(file, np.zeros(3))
    with pytest.raises(ValueError, match="not one of galaxygrad's mixers"):
        galaxies(tmp_path / "other.eqx")


def test_the_imputer_leaves_known_entries_at_zero(tmp_path):
    save_file(imputer.Imputer().state_dict(), tmp_path / "csdi.safetensors")
    model = imputer.imputer(tmp_path / "csdi.safetensors").for_rows(torch.arange(1))
    samples, known = (
        ds.sample(model, count=1, steps=2).samples,
        model.conditioning["conditional"]["known"] > 0,
    )
    assert samples[known].abs().max() < 1e-3 < samples[~known].abs().mean()


def test_your_own_model_is_scored_against_the_best_peer():
    model = gaussian_model("flow", "flow", shape=(3,))
    (cell,) = score(Subject("mine", lambda: model, count=16), [5])
    noise = ds.randn((16, 3), 1000)
    exact = gaussian_solution(model.schedule, noise)
    best = min(errors(solve(model, noise, 5), exact).mean() for solve in peers(model.schedule).values())
    ours = errors(ds.sample(model, noise=noise, steps=5).samples, exact).mean()
    assert cell["ratio"][0] == pytest.approx(float(ours / best), rel=0.03)


def test_the_command_writes_a_table_and_a_plot(checkpoint, tmp_path, capsys):
    options = ["--steps", "3", "--count", "4", "--no-distances", "--out", str(tmp_path)]
    assert main(["bench", "suite", "ring", "--add", str(checkpoint), *options]) == 0
    cells = json.loads((tmp_path / "suite.json").read_text())["cells"]
    assert [(cell["model"], cell["group"]) for cell in cells] == [
        ("ring", "Exact"),
        (str(checkpoint), "Yours"),
    ]
    assert (
        f"| ring | {'**' * (cells[0]['ratio'][1] > 1)}{cells[0]['ratio'][0]:.2g} (" in capsys.readouterr().out
    )
    assert (tmp_path / "suite.png").stat().st_size


def test_missing_weights_are_named(tmp_path, capsys):
    assert main(["bench", "suite", "csdi", "--weights", str(tmp_path), "--out", str(tmp_path)]) == 1
    assert "csdi.safetensors" in capsys.readouterr().err
