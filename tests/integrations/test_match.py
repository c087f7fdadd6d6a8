"""Plans that follow the run that a user has today."""

import diffusers as d
import pytest
import torch

import diffsamp as ds
from diffsamp.calibrating import run_to_match
from diffsamp.calibration import Teacher
from diffsamp.diffusers import pipeline_model
from diffsamp.evaluation.metrics import errors
from diffsamp.models import targets
from helpers import recording, relative_error
from integrations.tiny import call, inputs, pipeline, randn, stock_pipeline

POLICY = {"num_train_timesteps": 100, "beta_schedule": "squaredcos_cap_v2"}


def loop(scheduler, network, noise, steps):
    scheduler.set_timesteps(steps)
    x = noise * getattr(scheduler, "init_noise_sigma", 1)
    for time in scheduler.timesteps:
        seen = scheduler.scale_model_input(x, time) if hasattr(scheduler, "scale_model_input") else x
        x = scheduler.step(network(seen, time.expand(len(x)).float()), time, x).prev_sample
    return x


def wavy(x, t):
    return 0.8 * x + 0.3 * torch.sin(2 * x + t[:, None] / 100)


def teacher_for(model, scheduler, steps):
    return Teacher(model, 8, match=run_to_match(model, scheduler, steps, 2, 1), max_rows=6)


@pytest.mark.parametrize(
    "scheduler",
    [
        d.DDIMScheduler(**POLICY),
        d.EulerDiscreteScheduler(use_karras_sigmas=True, prediction_type="v_prediction"),
        d.HeunDiscreteScheduler(),
        d.DPMSolverMultistepScheduler(),
        d.FlowMatchEulerDiscreteScheduler(shift=3),
    ],
    ids=lambda scheduler: type(scheduler).__name__,
)
def test_the_teacher_is_the_schedulers_own_loop(scheduler):
    config = scheduler.config
    prediction = {"v_prediction": "v", None: "flow"}.get(config.get("prediction_type"), "epsilon")
    clip = 1.0 if config.get("clip_sample") else None
    model = ds.wrap(wavy, ds.NoiseSchedule.from_config(config), prediction, shape=(5,), clip=clip)
    teacher = teacher_for(model, scheduler, 7)
    assert relative_error(teacher.samples, loop(scheduler, wavy, teacher.noise, 7)) < 1e-5


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_a_scheduler_gets_the_prediction_that_it_expects(prediction):
    scheduler = d.DDIMScheduler(prediction_type=prediction, clip_sample=False, timestep_spacing="trailing")
    model = targets.ring(ds.NoiseSchedule.from_config(scheduler.config))
    teacher = teacher_for(model, scheduler, 5)
    expected = ds.sample(model, noise=teacher.noise, method="ddim", sigmas=[*teacher.levels, 0]).samples
    assert relative_error(teacher.samples, expected) < 1e-3


def test_a_plan_follows_a_short_run_on_its_levels_and_not_the_ode():
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3)
    exact = targets.latent(ds.NoiseSchedule.flow(time_scale=1000))
    network, calls = recording(lambda x, t: (x - exact.fn(x, t, torch.ones(len(x)))) / (t[:, None] / 1000))
    model = ds.wrap(network, exact.schedule, "flow", shape=(256,))
    plan = ds.calibrate(model, 5, match=scheduler, match_steps=8, budget=6000, progress=False)
    assert sum(len(x) for x, _ in calls) == plan.report["evaluations"] <= 6000

    noise = ds.randn((256, 256), 9)
    short, wanted = (loop(scheduler, network, noise, steps) for steps in (5, 8))
    calls.clear()
    ours = errors(ds.sample(model, noise=noise, plan=plan).samples, wanted).mean()
    assert all((scheduler.timesteps - time[0]).abs().min() < 1e-3 for _, time in calls)
    assert ours < 0.25 * errors(short, wanted).mean()
    assert ours < 0.25 * errors(ds.sample(model, noise=noise, steps=50).samples, wanted).mean()
    assert plan.report["error_low"] < ours < plan.report["error_high"]
    assert plan.report["scheduler_error"] == pytest.approx(float(errors(short, wanted).mean()), rel=0.2)

    # Other weights would fail a trial against the converged solution.
    another = ds.wrap(lambda x, t: 1.001 * network(x, t), exact.schedule, "flow")
    assert errors(ds.sample(another, noise=noise, plan=plan).samples, wanted).mean() < 1.2 * ours
    with pytest.raises(ds.UnsuitedPlanError):
        ds.sample(ds.wrap(lambda x, t: 5 * network(x, t), exact.schedule, "flow"), noise=noise, plan=plan)


@pytest.mark.parametrize("name", ["StableDiffusion", "Flux"])
def test_a_pipeline_follows_its_own_scheduler(name):
    pipe, options = stock_pipeline(name), inputs(name) | {"guidance_scale": 2.0}
    prompts = options.pop("prompt_embeds")
    model = pipeline_model(pipe, prompts, **options)
    teacher = teacher_for(model, None, 6)
    expected = call(pipe, name, steps=6, latents=teacher.noise[:2], guidance_scale=2.0)
    assert relative_error(teacher.samples[:2], expected) < 1e-4

    plan = ds.calibrate(
        pipe, 3, prompts=prompts, match_steps=6, budget=1200, trials=3, progress=False, **options
    )
    ours, noise = pipeline(name, plan=plan), randn(2, *model.shape, seed=9)
    ours.scheduler.link(2.0)
    matched, short, wanted = (
        call(each, name, steps=steps, latents=noise, guidance_scale=2.0)
        for each, steps in ((ours, 3), (pipe, 3), (pipe, 6))
    )
    assert relative_error(matched, wanted) < 0.7 * relative_error(short, wanted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"match": d.DDPMScheduler(**POLICY)}, "DDPMScheduler adds fresh noise"),
        ({"match": d.DDIMScheduler()}, "but the model has"),
        ({"match": "ddim"}, "must be a diffusers scheduler"),
        ({"match": None}, "as match and its steps"),
        ({"match_steps": None}, "as match and its steps"),
        ({"match_steps": 3}, "would save nothing"),
        ({"processors": 2}, "is sequential"),
    ],
)
def test_a_run_that_cannot_be_followed_is_refused(options, cause):
    model = ds.wrap(wavy, ds.NoiseSchedule.from_config(POLICY), shape=(2,))
    with pytest.raises((ValueError, TypeError), match=cause):
        ds.calibrate(model, 3, **({"match": d.DDIMScheduler(**POLICY), "match_steps": 10} | options))
