"""`sample_diffsamp`, and the ComfyUI nodes against a stand-in for ComfyUI."""

import dataclasses
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import diffsamp as ds
from diffsamp.comfyui import NODE_CLASS_MAPPINGS as NODES
from diffsamp.comfyui import join_lists
from diffsamp.k_diffusion import sample_diffsamp
from diffsamp.plans import FittedFor
from helpers import MEAN, SCHEDULES, VARIANCE, recording, relative_error

METHODS = [method for method in ds.METHODS if method != "paper"]
NOISE = ds.randn((64, 4, 4, 4), seed=0)


def denoiser(x, sigma, mean=MEAN):
    return mean + (x - mean) * (VARIANCE / (VARIANCE + sigma**2)).reshape(-1, 1, 1, 1).to(x.dtype)


def solution(x, top, bottom=0.0, mean=MEAN):
    return mean + (x - mean) * ((VARIANCE + bottom**2) / (VARIANCE + top**2)) ** 0.5


def karras(steps):
    return torch.cat([torch.linspace(14.6 ** (1 / 7), 0.03 ** (1 / 7), steps) ** 7, torch.zeros(1)])


@pytest.mark.parametrize("method", [method for method in METHODS if method != "sde"])
@pytest.mark.parametrize("stop", [None, 25])
def test_reaches_the_closed_form_at_the_last_sigma(method, stop):
    sigmas, x = karras(40)[:stop], 14.6 * NOISE
    result = sample_diffsamp(denoiser, x, sigmas, {"mean": -1.0}, disable=True, method=method)
    assert relative_error(result, solution(x, 14.6, sigmas[-1], -1.0)) < (0.04 if method == "ddim" else 0.01)
    assert torch.equal(x, 14.6 * NOISE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_calls_and_callbacks_follow_the_convention(dtype):
    (model, calls), seen, sigmas = recording(denoiser), [], karras(5)
    assert sample_diffsamp(model, NOISE.to(dtype), sigmas, callback=seen.append).dtype == dtype
    for index, ((x, sigma), info) in enumerate(zip(calls, seen, strict=True)):
        assert (x.dtype, sigma.shape, info["i"]) == (dtype, (64,), index)
        assert info["sigma"] == info["sigma_hat"] == sigma[0] == sigmas[index]
        assert torch.equal(info["denoised"], denoiser(info["x"], sigma))
    assert len(calls) == 5


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_and_short_grids(method):
    one = sample_diffsamp(denoiser, NOISE, torch.tensor([14.6, 0]), method=method)
    assert torch.allclose(one, denoiser(NOISE, torch.tensor([14.6])), atol=1e-5)
    for sigmas in ([0.0], []):
        assert sample_diffsamp(None, NOISE, torch.tensor(sigmas), method=method) is NOISE
    for steps in range(1, 17):
        model, calls = recording(denoiser)
        assert sample_diffsamp(model, NOISE, karras(steps), method=method).isfinite().all()
        assert [bool(sigma.min() > 0) for _, sigma in calls] == [True] * steps


@pytest.mark.parametrize("sigmas", [[1.0, 2, 0], [2.0, 0, 0], [2.0, float("nan"), 0], [2.0, -1]])
def test_bad_sigmas_are_refused(sigmas):
    with pytest.raises(ValueError, match="descend"):
        sample_diffsamp(denoiser, NOISE, torch.tensor(sigmas))


def test_segments_take_their_noise_from_the_seed_or_the_caller():
    def run(**options):
        return sample_diffsamp(denoiser, 14.6 * NOISE, karras(45), method="midpoint", segments=3, **options)

    state, draws = torch.get_rng_state(), iter(ds.randn((2, *NOISE.shape), seed=1))
    assert torch.equal(run(seed=1), run(seed=1))
    assert relative_error(run(seed=1), run(seed=2)) > 0.1
    for result in (run(), run(noise_sampler=lambda sigma, next_sigma: next(draws))):
        assert result.var() == pytest.approx(VARIANCE, rel=0.08)
    assert run(noise_sampler=lambda sigma, next_sigma: 0 * NOISE).var() < 0.5 * VARIANCE
    assert torch.equal(state, torch.get_rng_state())


class Discrete:
    sigmas = torch.from_numpy(SCHEDULES["betas"].sigmas).float()

    def timestep(self, sigma):
        return (sigma.log()[:, None] - self.sigmas.log()).abs().argmin(1)

    def noise_scaling(self, sigma, noise, latent_image, max_denoise=False):
        return noise * ((1 + sigma**2).sqrt() if max_denoise else sigma) + latent_image

    def denoise(self, x, sigma):
        return denoiser(x, sigma)


class Flow:
    sigmas = 3 / (2 + 1000 / torch.arange(1, 1001))

    def noise_scaling(self, sigma, noise, latent_image, max_denoise=False):
        return sigma * noise + (1 - sigma) * latent_image

    def denoise(self, x, sigma):
        t = sigma[0]
        return MEAN + (1 - t) * VARIANCE * (x - (1 - t) * MEAN) / ((1 - t) ** 2 * VARIANCE + t**2)


@pytest.fixture
def comfy(monkeypatch, tmp_path):
    """Runs a SAMPLER as ComfyUI's KSAMPLER does, and returns the samples and the sigmas of the calls."""
    folders = SimpleNamespace(
        models_dir=str(tmp_path),
        add_model_folder_path=lambda name, path: None,
        get_filename_list=lambda name: [path.name for path in tmp_path.iterdir()],
        get_folder_paths=lambda name: [tmp_path],
        get_full_path_or_raise=lambda name, file: tmp_path / file,
    )
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    monkeypatch.setitem(sys.modules, "comfy.model_sampling", SimpleNamespace(CONST=Flow))
    monkeypatch.setitem(sys.modules, "comfy.samplers", SimpleNamespace(KSAMPLER=lambda *parts: parts))

    def run(sampling, sampler, sigmas, callback=None, cfg=1):
        model, calls = recording(lambda x, sigma, seed: sampling.denoise(x, sigma))
        model.inner_model = SimpleNamespace(inner_model=SimpleNamespace(model_sampling=sampling), cfg=cfg)
        model.noise, model.latent_image = NOISE, 0 * NOISE
        x, (function, options) = sampling.noise_scaling(sigmas[0], NOISE, 0), sampler
        result = function(
            model, x, sigmas, extra_args={"seed": 2**64 - 1}, callback=callback, disable=True, **options
        )
        return result, torch.stack([sigma[0] for _, sigma in calls])

    return run


def node(name, sampling=None, **inputs):
    kind = NODES[name]
    if sampling is not None:
        inputs["model"] = SimpleNamespace(get_model_object=lambda name: sampling)
    declared = kind.INPUT_TYPES()
    assert inputs.keys() - declared.get("optional", {}).keys() == declared["required"].keys()
    return getattr(kind(), kind.FUNCTION)(**inputs)


@pytest.mark.parametrize("method", ["auto", "midpoint"])
@pytest.mark.parametrize("sampling", [Discrete(), Flow()], ids=["discrete", "flow"])
def test_nodes_reach_the_closed_form(comfy, sampling, method):
    (sigmas,) = node("DiffsampSigmas", sampling, steps=40, denoise=1.0)
    result, called = comfy(sampling, *node("DiffsampSampler", method=method, segments=1), sigmas)
    assert relative_error(result, MEAN + VARIANCE**0.5 * NOISE) < 0.02
    assert len(called) == 40
    if isinstance(sampling, Discrete):  # the network would round any other level
        assert torch.allclose(called, sampling.sigmas[sampling.timestep(called)], rtol=1e-6)
    (partial,) = node("DiffsampSigmas", sampling, steps=5, denoise=0.5)
    assert (len(partial), partial[0]) == (6, pytest.approx(sampling.sigmas[499].item()))


def test_injected_noise_honours_noise_scale(comfy):
    sampling, (sampler,) = Flow(), node("DiffsampSampler", method="midpoint", segments=3)
    (sigmas,) = node("DiffsampSigmas", sampling, steps=45, denoise=1.0)
    results = []
    for sampling.noise_scale in (0, 1, 2):
        results.append(comfy(sampling, sampler, sigmas)[0])
    assert results[1].var() == pytest.approx(VARIANCE, rel=0.08)
    assert relative_error(results[2] - results[0], 2 * (results[1] - results[0])) < 1e-4


def test_a_callback_cancels_the_run(comfy):
    def cancel(info):
        raise InterruptedError(info["i"])

    with pytest.raises(InterruptedError, match="0"):
        comfy(Discrete(), *node("DiffsampSampler", method="auto", segments=1), karras(5), cancel)


def test_a_plan_runs_as_in_the_engine_and_only_where_it_fits(comfy, tmp_path):
    model = ds.Gaussian(torch.full((4, 4, 4), MEAN), VARIANCE, schedule=SCHEDULES["betas"])
    plan = ds.make_plan(model.schedule, "unipc", sigmas=[5, 2, 0.7, 0.2, 0])
    dataclasses.replace(plan, fitted_for=FittedFor.of(model.schedule, model.shape, 4.0)).save(
        tmp_path / "a.json"
    )
    sampler, sigmas = node("DiffsampPlan", Discrete(), plan="a.json")
    result, _ = comfy(Discrete(), sampler, sigmas, cfg=4)
    assert relative_error(result, ds.sample(model, noise=NOISE, plan=plan).samples) < 1e-5
    with pytest.raises(ValueError, match="its own sigmas"):
        comfy(Discrete(), sampler, karras(4))
    with pytest.raises(ValueError, match="guidance"):
        comfy(Discrete(), sampler, sigmas, cfg=7)
    with pytest.raises(ValueError, match="another noise schedule"):
        node("DiffsampPlan", Flow(), plan="a.json")


def test_the_plan_node_refuses_a_far_run_unless_told_not_to(comfy, tmp_path):
    other = ds.Gaussian(torch.full((4, 4, 4), 3.0), VARIANCE, schedule=SCHEDULES["betas"])
    plan = ds.calibrate(other, 3, budget=3000, trials=1, progress=False)
    plan.save(tmp_path / "a.json")
    with pytest.raises(ds.UnsuitedPlanError, match="far from"):
        comfy(Discrete(), *node("DiffsampPlan", Discrete(), plan="a.json"))
    assert len(comfy(Discrete(), *node("DiffsampPlan", Discrete(), plan="a.json", check=False))[1]) == 3


def test_the_nodes_do_not_import_diffusers():
    code = (
        "import sys; from diffsamp.comfyui import NODE_CLASS_MAPPINGS; sys.exit('diffusers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_short_run_takes_eulers_steps_unless_auto_is_asked_for(comfy):
    def distilled(x, sigma, **others):
        return (x / 3).sin()

    x, sigmas = 14.6 * NOISE, karras(8)
    expected = x
    for sigma, following in itertools.pairwise(sigmas):
        expected = expected + (expected - distilled(expected, sigma)) / sigma * (following - sigma)
    sampling = Discrete()
    sampling.denoise = distilled
    assert relative_error(sample_diffsamp(distilled, x, sigmas), expected) < 1e-5
    assert relative_error(comfy(sampling, *NODES["DiffsampSampler"]().build(), sigmas)[0], expected) < 1e-5
    assert relative_error(sample_diffsamp(distilled, x, sigmas, method="auto"), expected) > 0.01


def test_context_windows_find_each_calls_sigma_in_their_list():
    found = []

    def model(x, sigma, model_options):
        listed = model_options["transformer_options"]["sample_sigmas"]
        found.extend(torch.isclose(listed, sigma[0], rtol=1e-4).nonzero().flatten().tolist())
        return denoiser(x, sigma)

    options = {"model_options": {"transformer_options": {"sample_sigmas": karras(10)}}}
    sample_diffsamp(model, NOISE, karras(10), options, method="midpoint")
    assert found == list(range(10))


def test_a_flow_between_images_is_refused(comfy):
    with pytest.raises(ValueError, match="IMG_TO_IMG_FLOW"):
        comfy(type("IMG_TO_IMG_FLOW", (Flow,), {})(), *NODES["DiffsampSampler"]().build(), karras(4) / 15)


def test_our_samplers_and_grid_join_ksamplers_lists(comfy):
    names, grids = ["euler"], ["simple"]
    samplers = SimpleNamespace(
        k_diffusion_sampling=SimpleNamespace(),
        KSAMPLER_NAMES=["euler"],
        SAMPLER_NAMES=names,
        SCHEDULER_NAMES=grids,
        SCHEDULER_HANDLERS={},
        SchedulerHandler=lambda handler: handler,
        KSampler=SimpleNamespace(SAMPLERS=names, SCHEDULERS=grids),
    )
    for _ in range(2):
        join_lists(samplers)
    assert (names, grids) == (["euler", "diffsamp", "diffsamp_auto", "diffsamp_sde"], ["simple", "diffsamp"])
    sigmas, functions = samplers.SCHEDULER_HANDLERS["diffsamp"](Flow(), 20), samplers.k_diffusion_sampling
    plain, noisy = (
        comfy(Flow(), (each, {}), sigmas)[0]
        for each in (functions.sample_diffsamp, functions.sample_diffsamp_sde)
    )
    assert relative_error(plain, MEAN + VARIANCE**0.5 * NOISE) < 0.01
    assert relative_error(noisy, plain) > 0.5
    assert noisy.var() == pytest.approx(VARIANCE, rel=0.08)


@pytest.mark.parametrize("sampling", [Discrete(), Flow()], ids=["discrete", "flow"])
def test_the_calibrate_node_saves_a_plan_that_wins_and_replaces_none(comfy, monkeypatch, tmp_path, sampling):
    def sample(model, noise, positive, negative, cfg, device, sampler, sigmas, **options):
        sampler[0](sampling.denoise, noise, sigmas, extra_args={})

    modules = {
        "samplers": SimpleNamespace(
            KSAMPLER=lambda function, options=None: (function, options), sample=sample
        ),
        "model_management": SimpleNamespace(throw_exception_if_processing_interrupted=lambda: None),
        "sample": SimpleNamespace(fix_empty_latent_channels=lambda model, latent: latent),
        "utils": SimpleNamespace(ProgressBar=lambda total: SimpleNamespace(update=lambda count: None)),
    }
    for name, module in {
        "comfy": SimpleNamespace(**modules),
        **{f"comfy.{k}": v for k, v in modules.items()},
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    model, text = (
        SimpleNamespace(get_model_object=lambda name: sampling, load_device="cpu"),
        [[torch.zeros(3, 1, 1), {}]],
    )
    inputs = {"positive": text, "negative": text, "latent_image": {"samples": NOISE}, "cfg": 1, "steps": 3}
    for _ in range(2):
        sampler, sigmas, report = NODES["DiffsampCalibrate"]().build(model, "mine", budget=900, **inputs)
    assert report.endswith("Saved as mine-2.json.")
    assert relative_error(comfy(sampling, sampler, sigmas)[0], MEAN + VARIANCE**0.5 * NOISE) < 0.02
    with pytest.raises(ValueError, match="plain file name"):
        NODES["DiffsampCalibrate"]().build(model, "../mine", budget=900, **inputs)
