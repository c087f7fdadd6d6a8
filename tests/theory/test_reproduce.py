import json

import pytest
import torch
from PIL import Image
from scipy import stats

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.exact import exact_variances, gaussian_kl
from diffsamp.models.targets import paper_gaussian
from diffsamp.reproduce import Reproduction
from diffsamp.reproduce.msgd import distance_from_normal
from diffsamp.reproduce.sampler import shifted_kl
from diffsamp.shipped import config_path
from diffsamp.support.records import read_toml

SHIPPED = read_toml(config_path("reproduce.toml"), Reproduction)
SMALLER = {
    "figure_2": {"targets": [(10, 10)], "T": [50, 200], "schedules": 64},
    "theorem_2": {"target": (20, 10), "T": 100, "processors": [5, 20], "other_T": [50, 100], "schedules": 1},
    "score_error": {"T": [50, 200], "score_errors": [0.01, 1], "schedules": 1},
    "example_2": {"other_d": [25], "samples": 32},
    "central_limit": {"n": 128, "m": [2, 64], "draws": 2000},
    "wasserstein": {"steps": [5, 10], "paths": 2000},
    "convex_rate": {"steps": 10, "paths": 3000},
    "lemma_11": {"draws": 10_000},
}
# Closed forms: the experiment, then a curve of its first panel, a point on it and the value there.
KNOWN = {
    "wasserstein": (0, 1, 3.81e-4),
    "convex_rate": (0, 9, 0.0705),
    "lemma_11": (0, 5, 2.3125),
    "example_2": (1, 0, 399),
}


@pytest.mark.parametrize("name", Reproduction.model_fields)
def test_each_shipped_experiment_at_a_small_size(name):
    finding = getattr(SHIPPED, name).model_copy(update=SMALLER.get(name)).run()
    assert {verdict.agrees for verdict in finding.verdicts} == {name != "lemma_11"}, finding.verdicts
    if name in KNOWN:
        curve, point, value = KNOWN[name]
        assert finding.panels[0].curves[curve]["y"][point] == pytest.approx(value, rel=0.08)


def test_a_run_that_is_too_small_for_the_limit_disagrees():
    finding = SHIPPED.central_limit.model_copy(update={"n": 3, "m": [2, 3], "draws": 2000}).run()
    assert not any(verdict.agrees for verdict in finding.verdicts)


def test_the_distance_from_normal_is_scipys():
    values = ds.randn((50,), 0).double() + 0.3
    assert distance_from_normal(values) == pytest.approx(stats.kstest(values, "norm").statistic)


def test_the_kl_under_score_error_matches_monte_carlo():
    target = paper_gaussian(2, 1)
    plan = ds.make_plan(target.schedule, "paper", 60, schedule_seed=0)

    def score(x, sigma):
        # On the paper's scale, a vector of length 1: ε_score² = 2.
        return target.score(x, sigma) + (2 * (1 + sigma[:, None] ** 2)) ** -0.5

    samples = ds.sample(ds.wrap(score, target.schedule, "score"), (20_000, 2), seed=0, plan=plan).samples
    variance, mean = torch.var_mean(samples.cpu().double(), 0)
    measured = gaussian_kl(exact_variances(plan, target)[1], variance) + 0.5 * (mean**2 / variance).sum()
    plain, shifted = shifted_kl(target, plan, [0, 2**0.5])
    assert shifted == pytest.approx(measured.item(), rel=0.06)
    assert shifted > 5 * plain


def test_the_command_reads_a_file_from_windows_and_reports_a_disagreement(tmp_path, capsys):
    config = tmp_path / "mine.toml"
    config.write_text(
        "[figure_1]\nd = 100\n[lemma_11]\nn = 10\nm = 4\ndraws = 2000\n", "utf-8-sig", newline="\r\n"
    )
    assert main(["reproduce", "lemma_11", "--config", str(config), "--out", str(tmp_path / "out")]) == 0
    assert "0 of 1 claims" in capsys.readouterr().out
    assert "DISAGREES" in (tmp_path / "out/report.md").read_text("utf-8")
    assert json.loads((tmp_path / "out/lemma_11.json").read_text())["settings"]["draws"] == 2000
    assert len(Image.open(tmp_path / "out/lemma_11.png").getcolors(2**16)) > 10
    assert not (tmp_path / "out/figure_1.png").exists()


@pytest.mark.parametrize(
    ("text", "names", "cause"),
    [
        ("", [], "no experiment"),
        ("[figure_1\n", [], "not valid TOML"),
        ("[figure_9]\n", [], "figure_9"),
        ("[figure_1]\nd = 1\n", [], "figure_1.d"),
        ("[figure_1]\nd = 9\n", ["figure_3"], "unknown experiment"),
        ("[central_limit]\nn = 8\nm = [2]\ndraws = 100\n", [], "two or more"),
        ("[lemma_11]\nn = 2\nm = 4\ndraws = 9\n", [], "lemma_11: m must be at most n"),
    ],
)
def test_bad_configs_are_named(tmp_path, capsys, text, names, cause):
    (tmp_path / "bad.toml").write_text(text)
    assert main(["reproduce", *names, "--config", str(tmp_path / "bad.toml"), "--out", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err
