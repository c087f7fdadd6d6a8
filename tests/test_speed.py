"""The speed benchmark at toy size. Nothing here asserts a time."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import diffsamp as ds
from diffsamp.bench.speed_peers import speed_peers
from diffsamp.bench.speed_workloads import mixture, open_workload
from diffsamp.cli import main
from diffsamp.cli.bench_speed import SHIPPED, Config
from diffsamp.evaluation import timing
from diffsamp.evaluation.peers import peers
from diffsamp.shipped import config_path
from diffsamp.support.records import read_toml
from helpers import gaussian_model, relative_error

ROOT, CPU = Path(__file__).parent.parent, torch.device("cpu")
EAGER = {"precision": "fp32", "compile": False, "graph": False}
TOY = """
[[race]]
name = "Toy $x^$"
workload = "dit-random"
size = { side = 4, width = 8, depth = 1, heads = 2 }
batch = [1, 3]
precision = ["fp32", "bf16"]
execution = ["eager", "graphed"]
repeats = 2
error = true
contenders = [
    { name = "UniPC-2 log", peer = true, options = { steps = 4 } },
    { name = "ParaDiGMS", peer = true, options = { steps = 4, processors = 2 } },
    { name = "plain loop", peer = true, options = { steps = 4 } },
    { name = "ours", options = { steps = 4, method = "unipc" }, targets = { "best peer" = 1e9 } },
]
"""


@pytest.mark.parametrize("prediction", ["epsilon", "v"])
def test_paradigms_at_tolerance_zero_is_ddim(prediction):
    model, noise = gaussian_model("betas", prediction), ds.randn((3, 5), 0)
    loop = speed_peers()["ParaDiGMS"](model, noise, steps=10, processors=4, tolerance=0, **EAGER)
    for _ in range(2):
        assert relative_error(loop().samples, peers()["DDIM leading"](model, noise, 10)) < 1e-4


def test_paradigms_saves_rounds():
    model, noise = gaussian_model(), ds.randn((3, 5), 0)
    result = speed_peers()["ParaDiGMS"](model, noise, steps=100, processors=20, **EAGER)()
    assert result.rounds < 40
    assert relative_error(result.samples, peers()["DDIM leading"](model, noise, 100)) < 0.05


@pytest.mark.parametrize("name", ["plain loop", "attention loop"])
def test_plain_loops_do_the_work_of_ddim(name):
    model, noise = mixture(5, 3), ds.randn((6, 3), 0)
    expected = ds.sample(model, noise=noise, method="ddim").samples
    assert relative_error(speed_peers()[name](model, noise, steps=20, **EAGER)().samples, expected) < 1e-4


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        for _ in range(3):
            torch.ones(1000) + torch.ones(1000)

    assert timing.warm_up(work, CPU)[1] == pytest.approx(12_000, rel=0.01)


def test_a_mixtures_memory_does_not_grow_with_batch_times_components():
    model, x = mixture(20_000, 2), ds.randn((1000, 2), 0)
    assert timing.warm_up(lambda: model.score(x, 0.5), CPU)[1] < 4 * 20_000 * 1000 / 10


def test_the_command_writes_results_that_compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("toy.toml").write_text(TOY)
    assert main(["bench", "speed", "toy.toml", "--out", ".", "--device", "cpu"]) == 0
    assert "missed" in Path("toy.md").read_text()
    assert len(Image.open("toy.png").getcolors(2**16)) > 5
    results = json.loads(Path("toy.json").read_text())
    records = results["results"]
    assert len(records) == 2 * 2 * 4
    assert records[3]["error"] == pytest.approx(records[0]["error"], rel=0.02)
    assert records[3]["speed_up"] == pytest.approx(records[0]["seconds"][1] / records[3]["seconds"][1])
    records[0]["seconds"] = [1e3 * value for value in records[0]["seconds"]]
    del records[-1]
    Path("new.json").write_text(json.dumps(results))
    capsys.readouterr()
    assert main(["bench", "compare", "toy.json", "new.json"]) == 0
    shown = capsys.readouterr().out
    assert (shown.count("slower"), shown.count("within the spread"), shown.count("| – | – |")) == (1, 14, 1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("repeats", "repeat", "race.0.repeat"),
        ("UniPC-2 log", "UniPC", "unknown peer"),
        ("best peer", "nobody", "unknown rival"),
        ('"bf16"', '"fp8"', "precision"),
        ("[1, 3]", "[0]", "batch must be at least 1"),
    ],
)
def test_a_bad_config_is_named_before_any_work(tmp_path, capsys, old, new, cause):
    (tmp_path / "bad.toml").write_text(TOY.replace(old, new))
    assert main(["bench", "speed", str(tmp_path / "bad.toml"), "--out", str(tmp_path / "out")]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_configs_are_valid(name):
    assert read_toml(config_path("speed", f"{name}.toml"), Config).race


def test_the_random_unet_has_the_real_ones_size():
    with torch.device("meta"):
        model = open_workload("cifar10-random", {}, torch.device("meta"))
    assert sum(part.numel() for part in model.fn.parameters()) == 35_746_307


def test_gpu_check_prints_every_row_at_toy_size(tmp_path, capsys):
    script = runpy.run_path(str(ROOT / "benchmarks" / "gpu_check.py"))
    ds.make_plan(ds.NoiseSchedule.from_config({}), steps=2).save(tmp_path / "plan.json")
    sizes = {"mixture": {"components": 9}, "cifar10-random": {"width": 32, "layers": 1}}

    def shrunk(contender):
        options = contender.options
        steps = {"steps": 100 if options.get("method") == "paper" else 2} if options else {}
        return replace(
            contender, options=options | steps, plan=contender.plan and str(tmp_path / "plan.json")
        )

    small = {"batch": [1], "precision": ["fp32"], "execution": ["graphed"], "repeats": 1}
    races = [
        replace(
            race,
            contenders=list(map(shrunk, race.contenders)),
            size=sizes.get(race.workload, race.size),
            **small,
        )
        for race in script["read_races"]()
    ]
    assert script["check"](races, CPU, 1000)
    shown = capsys.readouterr().out
    assert shown.count("| met |") + shown.count("| missed |") == 9
    assert "KL in parallel" in shown


def test_gpu_check_names_a_missing_package():
    code = """
import runpy, sys, torch
sys.modules.update(dict.fromkeys(["diffusers", "pydantic", "diffsamp_configs"]))
script = runpy.run_path("benchmarks/gpu_check.py")
assert script["check"](script["read_races"]()[-1:], torch.device("cpu"), 1000)
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "| not measured | needs diffusers |" in run.stdout, run.stderr


def test_a_race_times_a_shipped_plan_on_other_weights(tmp_path):
    plan = config_path("plans", "ddpm-cifar10-32", "10x1.json").as_posix()
    race = 'name = "a"\nworkload = "free"\nsize = { shape = [3, 32, 32] }\nbatch = [1]\nrepeats = 2\n'
    (tmp_path / "a.toml").write_text(f'[[race]]\n{race}contenders = [{{ name = "p", plan = "{plan}" }}]')
    assert main(["bench", "speed", str(tmp_path / "a.toml"), "--out", str(tmp_path)]) == 0
    assert "| 10 | 10 |" in (tmp_path / "a.md").read_text()
