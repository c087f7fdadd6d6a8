"""Every public entry point, on the device. Where the CPU can do the same, the results agree."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import diffsamp as ds
from devices.subjects import Small, no_waits, small_model
from diffsamp import distributed, optim
from diffsamp.cli import main
from diffsamp.comfyui import NODE_CLASS_MAPPINGS
from diffsamp.engine.run import Run
from diffsamp.exact import exact_kl
from diffsamp.k_diffusion import sample_diffsamp
from diffsamp.models import targets
from diffsamp.support.devices import HOST, default_device
from diffsamp.theory import estimate_lipschitz
from diffsamp_kernels import OFF_SWITCH
from helpers import SIMULATED, relative_error
from integrations.test_k_diffusion import Discrete, comfy  # noqa: F401
from optim import toy

pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """The kinds of device that runs started on."""
    monkeypatch.chdir(tmp_path)
    if SIMULATED:  # Triton's interpreter is too slow for these; the other tests use it
        monkeypatch.setenv(OFF_SWITCH, "0")
        monkeypatch.setattr("diffsamp.evaluation.reference.NETWORK_STEPS", 10)
        monkeypatch.setattr("diffsamp.evaluation.reference.EXACT_STEPS", 20)
    kinds, start = set(), Run.__init__

    def started(run, *arguments):
        start(run, *arguments)
        kinds.add(run.device.type)

    monkeypatch.setattr(Run, "__init__", started)
    return kinds


@pytest.fixture
def tiny():
    pytest.importorskip("diffusers")
    from integrations import tiny

    return tiny


def assert_agree(work, within=1e-4):
    there = work(default_device())
    assert there.device.type == default_device().type
    assert relative_error(there.cpu(), work(HOST)) < within


def guided():
    return targets.latent(targets.latent_schedule(), guidance=2)


@pytest.mark.parametrize(
    "make", [guided, targets.ring, lambda: ds.Gaussian([0.0, 1.0], [[1.0, 0.5], [0.5, 2.0]])]
)
def test_a_models_score_and_denoiser(make):
    model = make()
    for estimate in (model.score, model.denoise):
        assert_agree(
            lambda device, estimate=estimate: estimate(ds.randn((3, *model.shape), 0, device=device), 0.7)
        )


def test_sampling_in_chunks_with_previews_and_on_one_rank():
    previews, settings = [], {"count": 5, "seed": 0, "steps": 4, "max_rows": 4, "progress": True}
    assert_agree(
        lambda device: ds.sample(guided(), device=device, callback=previews.append, **settings).samples
    )
    assert relative_error(previews[11].denoised.cpu(), previews[-1].denoised) < 1e-4
    assert_agree(lambda device: distributed.sample(guided(), device=device, **settings).samples)


def test_calibration_and_the_exact_analysis(runs):
    model = small_model(Small().to(default_device()), conditioning={"obs": ds.randn((2, 16), 0)})
    plan = ds.calibrate(model, 3, 2, budget=4000, trials=2, progress=False)
    assert plan.report["error"] < plan.report["auto_error"]
    assert runs == {default_device().type}
    model.fn.layer.weight.data *= 1.01
    run, start = ds.as_module(model, plan=plan), ds.randn((2, *model.shape), 3, device=default_device())
    with torch.no_grad():
        found = [run(start) for _ in range(3)]  # a trial of the new weights, and then a capture
        with no_waits():
            found.append(run(start))
    assert relative_error(found[-1], ds.sample(model, noise=start, plan=plan, graph=True).samples) < 1e-4
    target = targets.paper_gaussian(4, 3)
    assert 0 < exact_kl(ds.make_plan(target.schedule, "paper", 100), target, 4).mean() < 0.1


@pytest.mark.parametrize(
    "work",
    [
        lambda model, data: ds.sample(model, start=data, strength=0.5, steps=3, seed=0, method="sde").samples,
        lambda model, data: ds.sample(model, known=data, mask=data > 0, steps=3, seed=0).samples,
        lambda model, data: ds.invert(model, data, steps=4).samples,
        lambda model, data: ds.log_likelihood(model, data, steps=4, probes=2),
        lambda model, data: ds.sample(model, noise=data, steps=3, differentiable=True).samples.detach(),
    ],
    ids=["start", "mask", "invert", "likelihood", "differentiable"],
)
def test_editing_likelihood_and_gradients(work):
    assert_agree(lambda device: work(small_model(Small().to(device)), ds.randn((3, 2, 2, 4), 0)), 1e-3)


def test_heads_are_fitted_and_polished_on_the_device():
    plan = ds.calibrate(
        small_model(Small().to(default_device())), 3, gradients=True, budget=4000, trials=1, progress=False
    )
    assert plan.report["error"] < plan.report["auto_error"]


def test_the_lipschitz_estimate():
    here, there = (
        estimate_lipschitz(guided().on(device), count=4, levels=[1.0]) for device in (HOST, default_device())
    )
    assert there.value == pytest.approx(here.value, rel=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"method": "midpoint", "segments": 2, "noise_sampler": lambda a, b: a - b}]
)
def test_k_diffusion(options):
    def run(device):
        sigmas = torch.tensor([9.0, 4, 2, 1, 0.3, 0.1, 0]).to(device)
        return sample_diffsamp(
            targets.ring().denoise, 9 * ds.randn((4, 2), 0, device=device), sigmas, **options
        )

    assert_agree(run)


def test_comfyui(comfy, monkeypatch):  # noqa: F811
    (sampler,) = NODE_CLASS_MAPPINGS["DiffsampSampler"]().build("midpoint", 2)

    def run(device):
        monkeypatch.setattr("integrations.test_k_diffusion.NOISE", ds.randn((2, 4, 4, 4), 0, device=device))
        return comfy(Discrete(), sampler, torch.tensor([9.0, 4, 2, 1, 0.3, 0.1, 0]).to(device))[0]

    assert_agree(run)


def moved(tiny, name, device):
    pipe = copy.deepcopy(tiny.pipeline(name)).to(device)
    return pipe, {
        key: value.to(device) if torch.is_tensor(value) else value for key, value in tiny.inputs(name).items()
    }


@pytest.mark.parametrize("name", ["StableDiffusion", "StableDiffusionImg2Img", "Flux"])
def test_pipelines_in_sequence_in_parallel_and_as_models(tiny, name):
    from diffsamp.diffusers import parallel, pipeline_model

    def run(device, wrap=lambda pipe: pipe):
        pipe, inputs = moved(tiny, name, device)
        return tiny.call(wrap(pipe), name, steps=4, **inputs)

    def as_model(device):
        pipe, inputs = moved(tiny, name, device)
        return ds.sample(pipeline_model(pipe, **inputs), count=2, seed=0, steps=2).samples

    assert_agree(run, 1e-2)
    assert_agree(lambda device: run(device, lambda pipe: parallel(pipe, 3, tolerance=0)), 1e-2)
    assert_agree(as_model, 1e-2)


@pytest.mark.parametrize("options", [{}, {"method": "midpoint", "segments": 2}])
def test_no_scheduler_step_after_the_first_waits(tiny, options):
    scheduler = tiny.pipeline("StableDiffusion", **options).scheduler
    scheduler.set_timesteps(8, device=default_device())
    x = ds.randn((2, 4), 0, device=default_device()).half()
    x = scheduler.step(x, scheduler.timesteps[0], x).prev_sample
    with no_waits():
        for t in scheduler.timesteps[1:]:
            x = scheduler.step(x, t, x).prev_sample
    assert scheduler.step_index == 8


@pytest.mark.parametrize("law", optim.LAWS)
def test_the_optimizer(law):
    def run(device):
        model = toy.network().to(device)
        return toy.train(
            model, optim.MSGD(model.parameters(), **toy.SETTINGS, law=law), toy.batches().to(device)
        )

    assert_agree(run, 1e-9)


def test_the_comparison_processes():
    for process in optim.sde, optim.gaussian_sgd:
        settings = {"lr": 0.1, "m": 4, "steps": 3, "seed": 0}
        assert_agree(
            lambda device, run=process, settings=settings: run(
                lambda x: x, 1.0, torch.ones(5, 2).to(device), **settings
            )
        )


def command(words, *more):
    assert main([*words.split(), *map(str, more)]) == 0


def test_sample_with_a_checkpoint_and_a_prompt(tiny, checkpoint, runs):
    for model in (f"{checkpoint} --processors 2", f"{tiny.save_text_pipeline(Path('text'))} --prompt cat"):
        for name, device in (("there", default_device().type), ("here", "cpu")):
            runs.clear()
            command(f"sample {model} --count 2 --steps 9 --device {device} --out {name}.npy")
            assert runs == {device}
        np.testing.assert_allclose(np.load("there.npy"), np.load("here.npy"), atol=0.02)


@pytest.mark.parametrize("on_the_host", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        "sample ring --count 9 --steps 4 --out folder",
        "calibrate latent --rounds 2 --trials 1 --budget 1200",
        "diagnose latent-guided --error 9 --count 1 --test-count 8 --processors 4",
        "bench accuracy latent --steps 2 --count 2 --processors 2",
    ],
)
def test_commands_run_where_they_are_told_to(tiny, words, on_the_host, runs, monkeypatch):
    monkeypatch.setattr("diffsamp.theory.jacobian.ELEMENTS_A_CALL", 2**20)
    command(words + " --device cpu" * on_the_host)
    assert runs == {"cpu" if on_the_host else default_device().type}


def test_train_resume_and_sample(runs):
    np.save("data.npy", ds.randn((20, 3), 0).numpy())
    np.save("labels.npy", np.arange(20) % 2)
    for steps in (2, 4):
        command(f"train data.npy --labels labels.npy --width 8 --batch 4 --m 2 --resume --steps {steps}")
    command("sample model --count 3 --steps 2 --guidance 2 --out there.npy")
    assert runs == {default_device().type}
    command("sample model --count 3 --steps 2 --guidance 2 --out here.npy --device cpu")
    np.testing.assert_allclose(np.load("there.npy"), np.load("here.npy"), atol=1e-4)


def test_bench_speed_and_reproduce(tiny, runs, monkeypatch):
    from diffsamp.evaluation.timing import bandwidths

    monkeypatch.setattr("diffsamp.cli.bench_speed.bandwidths", lambda device: bandwidths(device, 100))
    Path("race.toml").write_text(
        """[[race]]
        name = "a"
        workload = "policy-random"
        execution = ["graphed"]
        repeats = 1
        error = true
        contenders = [
            { name = "UniPC-2 log", peer = true, options = { steps = 2 } },
            { name = "ParaDiGMS", peer = true, options = { steps = 2, processors = 2 } },
            { name = "module", interface = "module", options = { steps = 2 } },
            { name = "sample", options = { steps = 2 } },
        ]"""
    )
    command("bench speed race.toml --out .")
    command("bench compare race.json race.json")
    module, sample = json.loads(Path("race.json").read_text())["results"][2:]
    assert module["error"] == pytest.approx(sample["error"], rel=1e-4)
    Path("claims.toml").write_text(
        "[score_error]\ntarget = [4, 2]\nT = [20, 30]\nscore_errors = [0.1, 1]\nschedules = 1"
    )
    command("reproduce --config claims.toml")
    assert default_device().type in runs


@pytest.mark.parametrize("how", ["accelerate", "groups"])
def test_an_offloaded_network_runs_where_it_computes(tiny, how):
    from accelerate import cpu_offload
    from diffusers.hooks import apply_group_offloading

    network, expected = Small(), ds.sample(small_model(Small()), count=2, seed=0, steps=3).samples
    if how == "accelerate":
        cpu_offload(network, default_device())
    else:
        apply_group_offloading(network, default_device(), offload_type="leaf_level")
    model = small_model(network)
    assert model.device.type == default_device().type
    if not SIMULATED:  # these hooks assign to `.data`, which the simulated device does not support
        assert relative_error(ds.sample(model, count=2, seed=0, steps=3).samples.cpu(), expected) < 1e-5
