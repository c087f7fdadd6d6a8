"""`parallel` and `pipeline_model`, which both borrow a pipeline's guided prediction."""

import copy
import dataclasses

import diffusers as d
import numpy as np
import pytest
import torch

import diffsamp as ds
from diffsamp.diffusers import parallel, pipeline_model
from diffsamp.diffusers.calls import PIPELINES
from diffsamp.plans import FittedFor, TablePlan
from helpers import relative_error
from integrations.tiny import (
    WIDTH,
    Exact,
    call,
    inputs,
    network_of,
    pipeline,
    randn,
    replace_network,
    stock_pipeline,
)

NAMES = [name.removesuffix("Pipeline").replace("Inpaint", "Inpaint9") for name in sorted(PIPELINES)]
VARIANTS = [
    ("StableDiffusion", {"guidance_rescale": 0.7}),
    ("StableDiffusion", {"guidance_scale": 1.0}),
    ("StableDiffusion", {"num_images_per_prompt": 2}),
    ("StableDiffusion", {"count": 1, "timesteps": [900, 700, 400, 200, 50]}),
    ("StableDiffusionControlNet", {"guess_mode": True}),
    ("StableDiffusionXL", {"denoising_end": 0.6}),
    ("StableDiffusionXLImg2Img", {"denoising_start": 0.4, "image": randn(2, 4, 8, 8)}),
    ("DiT", {"guidance_scale": 1.0}),
    ("Flux", {"true_cfg_scale": 2.0, "count": 3}),
]


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in NAMES), *VARIANTS])
def test_tolerance_zero_equals_the_sequential_pipeline(name, options):
    pipe = pipeline(name)
    wide = call(parallel(pipe, processors=3, tolerance=0), name, **options)
    assert relative_error(wide, call(pipe, name, **options)) < 1e-4


@pytest.mark.parametrize("processors", [1, 8])
@pytest.mark.parametrize("scheduling", [{}, {"method": "midpoint", "segments": 2}])
@pytest.mark.parametrize("name", ["StableDiffusion", "Flux"])
def test_any_width_equals_sequential_to_the_last_step(name, scheduling, processors):
    pipe = pipeline(name, **scheduling)
    wide = call(parallel(pipe, processors=processors, tolerance=0), name, steps=10)
    assert relative_error(wide, call(pipe, name, steps=10)) < 1e-5


def test_thresholding_and_times_for_each_token_carry_over():
    pipe = pipeline("DDPM", thresholding=True, sample_max_value=2.0)
    assert relative_error(call(parallel(pipe, 3, tolerance=0), "DDPM"), call(pipe, "DDPM")) < 1e-4
    pipe = pipeline("Wan")
    pipe.register_to_config(expand_timesteps=True)
    assert relative_error(call(parallel(pipe, 3, tolerance=0), "Wan"), call(pipe, "Wan")) < 1e-4


@pytest.mark.parametrize("name", ["DDIM", "PixArtAlpha", "StableDiffusion3"])
def test_a_tolerance_saves_network_calls(name):
    pipe = pipeline(name)
    calls = replace_network(pipe, Exact(stock_pipeline(name).scheduler))
    run = parallel(pipe, processors=8, tolerance=0.01)
    wide = call(run, name, steps=40)
    assert len(calls) == run.rounds < 25
    assert relative_error(wide, call(pipe, name, steps=40)) < 0.03


def two_node_plan(model):
    """Three rounds of two nodes, with arbitrary weights."""
    sigmas = np.array([[14.0, 8], [5, 3], [1.5, 0.7], [0, 0]])
    carry = sigmas[1:] / sigmas[:-1, :1]
    weights = (1 - carry)[:, :, None, None] * np.array([0.3, 0.7])
    fitted = FittedFor.of(model.schedule, model.shape, model.guidance)
    return TablePlan(sigmas, carry, weights, fitted_for=fitted)


@pytest.mark.parametrize("name", ["StableDiffusionXL", "Flux"])
def test_a_parallel_plan_runs_as_in_the_engine(name):
    model = pipeline_model(stock_pipeline(name), **inputs(name))
    plan, noise = two_node_plan(model), randn(2, *model.shape)
    run = parallel(stock_pipeline(name), plan=plan)
    samples = run(latents=noise, **inputs(name))[0]
    assert (run.rounds, run.evaluations) == (3, 6)
    assert relative_error(samples, ds.sample(model, noise=noise, plan=plan).samples) < 1e-5
    with pytest.raises(ValueError, match="guidance"):
        call(run, name, steps=3, guidance_scale=2.0)
    pipe = pipeline(name, plan=plan)
    pipe.scheduler.link(pipe)
    with pytest.raises(ValueError, match="parallel"):
        call(pipe, name, steps=3)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("StableDiffusionControlNet", {"control_guidance_end": 0.5}, "control_guidance_end"),
        ("StableDiffusionControlNet", {"control_guidance_start": [0.2]}, "control_guidance_start"),
        ("StableDiffusion3", {"skip_guidance_layers": [0]}, "skip_guidance_layers"),
        ("StableDiffusion", {"callback_on_step_end": print}, "callback_on_step_end"),
        ("StableDiffusion", {"callback": print}, "callback"),
        ("StableDiffusionInpaint", {}, "inpainting"),
        ("FluxInpaint", {}, "FluxInpaintPipeline"),
    ],
)
def test_what_depends_on_the_step_is_refused_by_name(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        call(parallel(pipeline(name), processors=2), name, **options)


def test_experts_caches_custom_loops_and_stock_schedulers_are_refused():
    experts, cached = pipeline("Wan"), pipeline("Flux")
    experts.register_to_config(boundary_ratio=0.9)
    cached.transformer = copy.deepcopy(cached.transformer)
    cached.transformer.enable_cache(d.FirstBlockCacheConfig(threshold=0.2))
    custom = pipeline("DDPM")
    custom.__class__ = type("DDPMPipeline", (d.DDPMPipeline,), {"__call__": print})
    for pipe, cause in [
        (experts, "two experts"),
        (cached, "cache"),
        (custom, "not supported"),
        (stock_pipeline("DDPM"), "DiffsampScheduler"),
    ]:
        with pytest.raises(ValueError, match=cause):
            parallel(pipe, processors=2)()


def test_a_failed_call_leaves_the_pipeline_as_it_was():
    name = "StableDiffusion"
    pipe = pipeline(name)
    before = call(pipe, name)
    with pytest.raises(RuntimeError):
        call(parallel(pipe, 2), name, latents=randn(2, 5, 8, 8))
    assert not network_of(pipe)._forward_pre_hooks
    assert torch.equal(call(pipe, name), before)


@pytest.mark.parametrize(
    "name",
    ["StableDiffusion", "StableDiffusionXLControlNet", "PixArtAlpha", "StableDiffusion3", "Flux", "Wan"],
)
def test_sampling_the_model_gives_the_latents_of_the_pipeline(name):
    pipe, state = pipeline(name, keep_grid=False), torch.get_rng_state()
    model = pipeline_model(stock_pipeline(name), guidance_scale=2.0, **inputs(name))
    noise = randn(2, *model.shape)
    latents = call(pipe, name, latents=noise, guidance_scale=2.0)
    flow = pipe.scheduler.sigmas.double()
    grid = {"sigmas": flow / (1 - flow)} if name == "Flux" else {"steps": 6}  # Flux dictates its grid
    for rows in (None, 2):
        assert relative_error(ds.sample(model, noise=noise, max_rows=rows, **grid).samples, latents) < 1e-4
    assert model.guidance == 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("name", "prompts"), [("StableDiffusion", randn(2, 3, WIDTH)), ("DiT", [5, 7])])
def test_each_row_has_its_own_prompt_and_time(name, prompts):
    model = pipeline_model(stock_pipeline(name), prompts, guidance_scale=1.0)
    x, time, rows = randn(3, 4, 8, 8), torch.tensor([900.0, 20.5, 400]), torch.tensor([1, 0, 1])
    expected = network_of(model.pipe)(x, time, torch.as_tensor(prompts)[rows]).sample[:, :4]
    assert relative_error(model(x, time, {"prompt": rows}), expected.detach()) < 1e-5


@pytest.mark.parametrize("name", ["StableDiffusion", "Flux"])
def test_a_plan_for_the_model_fits_its_pipeline_and_no_other(name):
    model = pipeline_model(stock_pipeline(name), **inputs(name))
    fitted = FittedFor.of(model.schedule, model.shape, model.guidance)
    plan = dataclasses.replace(ds.make_plan(model.schedule, "ipndm", 6), fitted_for=fitted)
    pipe, noise = pipeline(name, plan=plan), randn(2, *model.shape)
    expected = ds.sample(model, noise=noise, plan=plan).samples
    pipe.scheduler.link(pipe)
    assert relative_error(call(pipe, name, latents=noise), expected) < 1e-4
    assert relative_error(call(parallel(pipe, 3, tolerance=0), name, latents=noise), expected) < 1e-4
    with pytest.raises(ValueError, match="fitted for"):
        call(pipe, name, height=32, width=32)
    with pytest.raises(ValueError, match="num_inference_steps=6"):
        call(pipe, name, steps=7)
    with pytest.raises(ValueError, match="fitted for another noise schedule"):
        pipeline("DDPM", plan=plan)


@pytest.mark.parametrize(
    ("name", "processors"), [("StableDiffusion", 1), ("StableDiffusion3", 2), ("Flux", 1)]
)
def test_a_pipeline_is_calibrated_in_one_call(name, processors):
    pipe, options = stock_pipeline(name), inputs(name) | {"guidance_scale": 2.0}
    prompts = options.pop("prompt_embeds")
    plan = ds.calibrate(
        pipe, 4, processors, prompts=prompts, budget=5000, trials=2, progress=False, **options
    )
    model = pipeline_model(pipe, prompts, **options)
    noise = randn(2, *model.shape, seed=9)
    expected = ds.sample(model, noise=noise, plan=plan).samples
    runs = [parallel(pipe, plan=plan), parallel(pipe, 3, plan=plan, tolerance=0)]
    if plan.processors == 1:
        runs.append(pipeline(name, plan=plan))
        runs[-1].scheduler.link(2.0)
    for run in runs:
        assert relative_error(call(run, name, steps=4, latents=noise, guidance_scale=2.0), expected) < 1e-4
    assert plan.report["error"] < plan.report["auto_error"]


def test_a_calls_eta_gives_the_sequential_pipelines_noise():
    pipe = pipeline("StableDiffusion", method="auto")
    runs = pipe, parallel(pipe, processors=3, tolerance=0)
    expected, swept = (call(run, "StableDiffusion", steps=6, eta=0.7) for run in runs)
    assert relative_error(swept, expected) < 1e-4
    assert relative_error(call(pipe, "StableDiffusion", steps=6), expected) > 0.1
