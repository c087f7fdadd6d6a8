"""DiffsampScheduler in unmodified pipelines."""

import copy
from pathlib import Path

import diffusers as d
import pytest
import torch

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler, pipeline_model
from diffsamp.diffusers.calls import PIPELINES
from helpers import relative_error, tiny_unet
from integrations.tiny import (
    SD,
    Exact,
    call,
    inputs,
    pipeline,
    randn,
    replace_network,
    stock_pipeline,
)

EVERY = [*sorted(name.removesuffix("Pipeline") for name in PIPELINES), "FluxInpaint"]
PLANS = Path(__file__).parents[2] / "configs" / "plans" / "ddpm-cifar10-32"


def exact_pipeline(name, std=0.5, **options):
    exact, pipe = Exact(stock_pipeline(name).scheduler, std=std), pipeline(name, **options)
    exact.prediction = options.get("prediction_type", exact.prediction)
    return pipe, exact, replace_network(pipe, exact)


def last_latents(pipe):
    """A list that will hold what each `step` returned."""
    states, step = [], pipe.scheduler.step

    def recording(*args, **kwargs):
        output = step(*args, **kwargs)
        states.append(output[0])
        return output

    pipe.scheduler.step = recording
    return states


@pytest.mark.parametrize("method", ["auto", "midpoint"])
@pytest.mark.parametrize("name", [name for name in EVERY if "Inpaint" not in name])
def test_exact_denoiser_reaches_the_closed_form(name, method):
    pipe, exact, calls = exact_pipeline(name, method=method, clip_sample=False)
    states = last_latents(pipe)
    call(pipe, name, steps=40)
    x, t = calls[0]
    assert relative_error(states[-1][:2], exact.solution(x[:2], t)) < 0.02


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction"])
def test_each_prediction_type_reaches_the_closed_form(prediction):
    pipe, exact, calls = exact_pipeline("StableDiffusion", prediction_type=prediction)
    samples = call(pipe, "StableDiffusion", steps=30)
    assert relative_error(samples, exact.solution(calls[0][0][:2], calls[0][1])) < 0.005


@pytest.mark.parametrize("name", EVERY)
def test_real_networks_converge_to_the_stock_result(name):
    """On the stock grid, `ddim` is the stock first-order sampler."""
    stock = stock_pipeline(name)
    flow = name.startswith(("Flux", "Wan", "StableDiffusion3"))
    if name.startswith("Wan"):
        stock.scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    elif not flow:
        options = {"clip_sample": False, "timestep_spacing": "leading", "steps_offset": 0}
        stock.scheduler = d.DDIMScheduler.from_config(stock.scheduler.config, **options)
    ours = copy.copy(stock)
    ours.scheduler = DiffsampScheduler.from_config(stock.scheduler.config, method="ddim", keep_grid=True)
    if name == "DDPM":  # DDIMScheduler cannot drop variance channels
        stock.unet = ours.unet = tiny_unet()
    assert relative_error(call(ours, name, steps=5), call(stock, name, steps=5)) < 1e-4


@pytest.mark.parametrize("name", ["StableDiffusionInpaint", "StableDiffusionXLInpaint", "FluxInpaint"])
def test_inpainting_fills_the_hole_and_keeps_the_rest(name):
    pipe, exact, calls = exact_pipeline(name)
    samples, stock = call(pipe, name, steps=30), call(stock_pipeline(name), name, steps=2)
    solution = exact.solution(calls[0][0][:2], calls[0][1])
    kept = samples == stock
    assert kept.float().mean() == 0.5
    assert relative_error(samples[~kept], solution[~kept]) < 0.02


@pytest.mark.parametrize("steps", [30, 31])
@pytest.mark.parametrize("strength", [0.1, 0.35, 0.8, 1.0])
@pytest.mark.parametrize("name", ["StableDiffusionImg2Img", "StableDiffusion3Img2Img", "WanVideoToVideo"])
def test_starting_midway_is_at_the_stock_level_with_the_stock_calls(name, strength, steps):
    stock = stock_pipeline(name)
    known = replace_network(stock, Exact(stock.scheduler))
    call(stock, name, steps, count=1, strength=strength)
    pipe, exact, calls = exact_pipeline(name, std=0)
    samples = call(pipe, name, steps, count=1, strength=strength)
    assert len(calls) == len(known)
    assert calls[0][1] == pytest.approx(known[0][1], abs=1 if name.startswith("Wan") else 1e-3)
    assert relative_error(calls[0][0], known[0][0]) < 1e-4
    assert (samples - exact.mean).abs().max() < 1e-3


@pytest.mark.parametrize("kind", [d.PNDMScheduler, d.DPMSolverMultistepScheduler, d.HeunDiscreteScheduler])
def test_strength_follows_the_scheduler_that_was_replaced(kind):
    name, starts = "StableDiffusionImg2Img", []
    stock = kind(**SD, **({"skip_prk_steps": True} if kind is d.PNDMScheduler else {}))
    for scheduler in (stock, DiffsampScheduler.from_config(stock.config)):
        pipe = stock_pipeline(name)
        pipe.scheduler = scheduler
        calls = replace_network(pipe, Exact(stock))
        call(pipe, name, steps=10)
        starts.append(calls[0][1])
    assert starts[1] == pytest.approx(starts[0], abs=1e-3)


@pytest.mark.parametrize("method", ["auto", "midpoint"])
@pytest.mark.parametrize("split", [0.5, 0.6, 0.65])
def test_hand_over_visits_each_timestep_once(split, method):
    base, _, calls = exact_pipeline("StableDiffusionXL", method=method)
    whole = call(base, "StableDiffusionXL", steps=10)
    times = [t for _, t in calls]
    calls.clear()
    refiner, _, later = exact_pipeline("StableDiffusionXLImg2Img", method=method)
    part = call(base, "StableDiffusionXL", steps=10, denoising_end=split)
    samples = call(refiner, "StableDiffusionXLImg2Img", steps=10, image=part, denoising_start=split)
    assert 0 < len(calls) < 10
    assert [t for _, t in calls + later] == times
    assert relative_error(samples, whole) < 0.1


@pytest.mark.parametrize("method", ["auto", "midpoint"])
@pytest.mark.parametrize("strength", [0.6, 0.9999])
def test_img2img_hands_over_at_the_level_that_the_refiner_expects(strength, method):
    name = "StableDiffusionXLImg2Img"
    (base, exact, calls), (refiner, _, later) = (exact_pipeline(name, method=method) for _ in range(2))
    part = call(base, name, steps=30, strength=strength, denoising_end=0.8)
    samples = call(refiner, name, steps=30, image=part, denoising_start=0.8)
    assert base.scheduler.timesteps[base.scheduler.step_index] == later[0][1]
    assert relative_error(samples, exact.solution(calls[0][0][:2], calls[0][1])) < 0.02


@pytest.mark.parametrize("name", ["Flux", "FluxImg2Img"])
@pytest.mark.parametrize("method", ["auto", "midpoint"])
def test_weights_use_the_time_that_bf16_flux_sees(method, name):
    pipe, exact, calls = exact_pipeline(name, method=method)
    pipe.vae = copy.deepcopy(pipe.vae).bfloat16()
    halved = {key: value.bfloat16() for key, value in inputs(name).items() if "embeds" in key}
    samples = call(pipe, name, steps=50, **halved)
    seen = [t for _, t in calls]
    assert samples.dtype == torch.bfloat16
    assert seen == pytest.approx((1000 * pipe.scheduler.sigmas[-len(seen) - 1 : -1]).tolist(), abs=1e-3)
    assert relative_error(samples, exact.solution(*calls[0])) < 0.02


@pytest.mark.parametrize("name", ["StableDiffusion", "Flux"])
def test_a_row_does_not_depend_on_its_batch_or_the_global_generator(name):
    pipe = pipeline(name, method="midpoint", segments=2)
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2, 3, 2)]
    torch.manual_seed(0)
    together = call(pipe, name, count=3, generator=generators[:3])
    state = torch.manual_seed(1).get_state()
    row = {key: value[1:2] for key, value in inputs(name, 3).items() if "embeds" in key}
    alone = call(pipe, name, generator=generators[3:], **row)
    assert relative_error(alone, together[1:2]) < 1e-5
    assert torch.equal(state, torch.get_rng_state())


def test_one_step_pixart_takes_the_denoised_value():
    pipe, exact, _ = exact_pipeline("PixArtAlpha", std=0)
    assert (call(pipe, "PixArtAlpha", steps=1) - exact.mean).abs().max() < 1e-3


def test_a_table_of_time_embeddings_gets_whole_timesteps():
    pipe = pipeline("DDPM", integer_timesteps=True, clip_sample=False)
    pipe.unet = tiny_unet(time_embedding_type="learned", num_train_timesteps=1000)
    states = last_latents(pipe)
    call(pipe, "DDPM")
    model = ds.models.checkpoints.from_unet(copy.deepcopy(pipe.unet), d.DDPMScheduler().config)
    assert relative_error(states[-1], ds.sample(model, noise=randn(2, 3, 8, 8), steps=6).samples) < 1e-4


def test_a_saved_pipeline_keeps_its_plan(tmp_path):
    name = "StableDiffusion"
    plan = ds.make_plan(pipeline_model(stock_pipeline(name), **inputs(name)).schedule, "unipc", 6)
    pipe = pipeline(name, plan=plan)
    pipe.save_pretrained(tmp_path)
    absent = {key: None for key, part in pipe.components.items() if part is None}
    loaded = d.StableDiffusionPipeline.from_pretrained(tmp_path, **absent)
    assert '"diffsamp.diffusers"' in (tmp_path / "model_index.json").read_text()
    assert torch.equal(call(loaded, name), call(pipeline(name, method="unipc", keep_grid=False), name))


@pytest.mark.hub
@pytest.mark.parametrize("plan", [None, "10x1.json"])
def test_cifar_pipeline_gives_the_samples_of_the_engine(plan):
    model = ds.load("google/ddpm-cifar10-32", device="cpu")
    config = d.DDPMScheduler.load_config("google/ddpm-cifar10-32")
    plan = plan and ds.Plan.load(PLANS / plan)
    pipe = d.DDPMPipeline(model.fn.unet, d.DDPMScheduler.from_config(config))
    pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, plan=plan)
    images = call(pipe, "DDPM", steps=10)
    samples = ds.sample(model, noise=randn(2, 3, 32, 32), steps=10, plan=plan).samples
    assert pipe.scheduler.config.clip_sample
    assert (2 * images - 1 - samples.clamp(-1, 1)).abs().max() < 1e-4
