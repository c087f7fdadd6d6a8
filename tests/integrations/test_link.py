"""A scheduler compares a plan's guidance with that of the pipeline that it is linked to."""

import copy
import dataclasses
import pickle

import diffusers as d
import pytest

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler, parallel
from diffsamp.plans import FittedFor
from diffsamp.plans.signature import Signature
from integrations.recent import denoised, modular_pipeline
from integrations.tiny import XL, call, pipeline, stock_pipeline, unet

pytestmark = pytest.mark.filterwarnings("error::diffsamp.UnsuitedPlanWarning")
NAME = "StableDiffusion"


def plan_for(guidance, rescale=0.0):
    """With a signature so wide that only the link can object."""
    schedule = pipeline(NAME).scheduler.schedule
    plan = ds.make_plan(schedule, "ddim", 1)
    signature = Signature(None, (0.0,), (100.0,), rescale)
    return dataclasses.replace(plan, fitted_for=FittedFor.of(schedule, (4, 8, 8), guidance, signature))


def linked(pipe, plan):
    pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, plan=plan)
    pipe.scheduler.link(pipe)
    return pipe


@pytest.mark.parametrize("wrapped", [False, True])
def test_each_calls_scale_and_rescale_are_compared(wrapped):
    plan = plan_for(3, 0.5)
    run = parallel(stock_pipeline(NAME), plan=plan) if wrapped else linked(stock_pipeline(NAME), plan)
    call(run, NAME, steps=1, guidance_scale=3, guidance_rescale=0.5)
    with pytest.raises(ds.UnsuitedPlanError, match="guidance 3, not 1"):
        call(run, NAME, steps=1, guidance_scale=0)
    with pytest.raises(ds.UnsuitedPlanError, match=r"guidance_rescale 0\.5, not 0"):
        call(run, NAME, steps=1, guidance_scale=3)


def test_a_guided_plan_warns_until_it_is_told_the_scale():
    pipe = pipeline(NAME, plan=plan_for(3))
    with pytest.warns(ds.UnsuitedPlanWarning, match="link"):
        call(pipe, NAME, steps=1, guidance_scale=3)
    pipe.scheduler.link(3)
    call(pipe, NAME, steps=1, guidance_scale=3)
    pipe.scheduler.link(4)
    with pytest.raises(ds.UnsuitedPlanError, match="guidance 3, not 4"):
        call(pipe, NAME, steps=1, guidance_scale=4)
    with pytest.raises(TypeError, match="pipeline or a guidance scale"):
        pipe.scheduler.link("3")


def test_a_modular_pipelines_guider_is_read():
    pipe = modular_pipeline(unet(in_channels=4, **XL))
    pipe.update_components(scheduler=DiffsampScheduler.from_config(pipe.scheduler.config, plan=plan_for(3)))
    pipe.scheduler.link(pipe)
    pipe.update_components(guider=d.ClassifierFreeGuidance(2.0, use_original_formulation=True))
    denoised(pipe, 1)
    for guider, cause in (
        (d.ClassifierFreeGuidance(2.0), "not 2"),
        (d.AdaptiveProjectedGuidance(3.0), "Adaptive"),
    ):
        pipe.update_components(guider=guider)
        with pytest.raises(ds.UnsuitedPlanError, match=cause):
            denoised(pipe, 1)


def test_perturbed_attention_is_refused_while_it_is_on():
    parts = stock_pipeline(NAME).components | {"unet": unet()}
    pipe = linked(d.StableDiffusionPAGPipeline(**parts, requires_safety_checker=False), plan_for(3))
    call(pipe, NAME, steps=1, guidance_scale=3, pag_scale=0)
    with pytest.raises(ds.UnsuitedPlanError, match="pag_scale"):
        call(pipe, NAME, steps=1, guidance_scale=3, pag_scale=2)


def test_copies_follow_the_right_pipeline_and_take_none_along():
    pipe = linked(stock_pipeline(NAME), plan_for(3))
    call(pipe, NAME, steps=1, guidance_scale=3)
    with pytest.raises(ds.UnsuitedPlanError, match="not 4"):
        call(copy.deepcopy(pipe), NAME, steps=1, guidance_scale=4)
    pipe.scheduler = copy.deepcopy(pipe.scheduler)
    with pytest.raises(ds.UnsuitedPlanError, match="not 5"):
        call(pipe, NAME, steps=1, guidance_scale=5)
    assert b"UNet" not in pickle.dumps(pipe.scheduler)
