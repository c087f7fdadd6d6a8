"""Pipelines that are on no list, calibrated through their scheduler."""

import copy

import pytest
import torch

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler, pipeline_model
from helpers import relative_error
from integrations.recent import trial
from integrations.tiny import inputs, randn, stock_pipeline

NAMES = "QwenImage", "Flux2", "ZImage", "Wan-two-experts", "Wan-per-token", "LTX", "CogView4", "ModularSDXL"


def first_latents(found, steps):
    """Run the pipeline, and give its first latents as unit noise, with those that its last step gives."""
    scheduler, seen = found.pipe.scheduler, []
    step = scheduler.step

    def recording(output, time, sample, **options):
        result = step(output, time, sample, **options)
        seen.append((sample / scheduler.init_noise_sigma, result[0]))
        return result

    scheduler.step = recording
    found.call(found.pipe, steps)
    return seen[0][0], seen[-1][1]


@pytest.mark.parametrize("name", NAMES)
def test_the_pipeline_gives_what_its_plan_was_fitted_to_give(name):
    found = trial(name)
    model = pipeline_model(found.pipe, **found.options)
    plan = ds.calibrate(model, 3, budget=700, trials=1, progress=False).unchecked()
    assert "scheduler_error" in plan.report
    assert model.rows_per_sample == 2
    found.pipe.scheduler = DiffsampScheduler.from_config(found.pipe.scheduler.config, plan=plan)
    found.pipe.scheduler.link(model.guidance)
    noise, latents = first_latents(found, 3)
    assert relative_error(ds.sample(model, noise=noise, plan=plan).samples, latents) < 1e-3


@pytest.mark.parametrize(
    ("name", "cause"), [("ZImageInpaint", "edits its latents"), ("LTXCondition", "levels of")]
)
def test_a_loop_that_no_plan_can_follow_is_refused(name, cause):
    found = trial(name)
    with pytest.raises(ValueError, match=cause):
        pipeline_model(found.pipe, **found.options)


def test_a_prediction_with_fresh_noise_in_it_is_refused():
    pipe = copy.deepcopy(stock_pipeline("StableDiffusion"))
    pipe.unet.conv_out.register_forward_hook(lambda module, given, output: output + torch.randn_like(output))
    with pytest.raises(ValueError, match="depends on more than its latents"):
        pipeline_model(pipe, **inputs("StableDiffusion"))


def test_one_plan_serves_sizes_scales_and_img2img():
    pipe, options = copy.deepcopy(stock_pipeline("StableDiffusion")), inputs("StableDiffusion")
    ranges = {"sizes": [(8, 8), (16, 16)], "guidance": [2, 4]}
    plan = ds.calibrate(pipe, 4, budget=4500, trials=1, progress=False, **ranges, **options)
    assert 2 in [restart.rounds for restart in plan.restarts]
    pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, plan=plan.unchecked())
    pipe.scheduler.link(pipe)
    options |= {"num_inference_steps": 4, "guidance_scale": 3.0}
    assert pipe(**options | {"height": 8, "width": 16})[0].shape[-2:] == (4, 8)
    with pytest.raises(ds.UnsuitedPlanError, match="guidance 2 to 4"):
        pipe(**options | {"guidance_scale": 5.0})

    model = pipeline_model(pipe, **options)
    scheduler, data, noise = pipe.scheduler, randn(2, *model.shape), randn(2, *model.shape, seed=1)
    scheduler.link(3.0)
    scheduler.set_timesteps(4)
    timesteps = scheduler.timesteps[2:]
    scheduler.set_begin_index(2)
    x = scheduler.add_noise(data, noise, timesteps[:1])
    for time in timesteps:
        output = model(scheduler.scale_model_input(x, time), time.float().expand(2), model.conditioning)
        x = scheduler.step(output, time, x).prev_sample
    strength = float(timesteps[0]) / 999
    assert (
        relative_error(x, ds.sample(model, start=data, noise=noise, strength=strength, plan=plan).samples)
        < 1e-3
    )
