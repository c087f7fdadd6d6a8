"""DiffsampScheduler keeps the conventions of the scheduler that it replaces."""

import diffusers as d
import pytest
import torch

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from helpers import relative_error
from integrations.tiny import SD, WAN, Exact, call, randn, replace_network, stock_pipeline

NOISE = randn(2, 3, 4, 4)
STOCK = {
    "ddim": lambda: d.DDIMScheduler(**SD, clip_sample=False),
    "ddpm": d.DDPMScheduler,
    "euler": lambda: d.EulerDiscreteScheduler(**SD | {"timestep_spacing": "trailing"}),
    "ancestral": lambda: d.EulerAncestralDiscreteScheduler(**SD | {"timestep_spacing": "trailing"}),
    "heun": lambda: d.HeunDiscreteScheduler(**SD),
    "dpm": lambda: d.DPMSolverMultistepScheduler(**SD),
    "flow": lambda: d.FlowMatchEulerDiscreteScheduler(shift=3.0),
    "wan": lambda: d.UniPCMultistepScheduler(**WAN),
}


def ours(name, **options):
    return DiffsampScheduler.from_config(STOCK[name]().config, **options)


def finish(scheduler, predict, x, between=lambda time: None):
    x, scale = x * getattr(scheduler, "init_noise_sigma", 1), getattr(scheduler, "scale_model_input", None)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for time in scheduler.timesteps:
            between(time)
            output = predict(scale(x, time) if scale else x, time).to(x.dtype)
            x = scheduler.step(output, time, x).prev_sample
    return x


def run(scheduler, predict, steps, x=NOISE, **options):
    scheduler.set_timesteps(steps)
    return finish(scheduler, predict, x, **options)


def no_velocity(x, time):
    """As a distilled model's, these outputs suit one sampler only."""
    return (x + time / 100).sin()


@pytest.mark.parametrize("steps", [1, 4, 8])
@pytest.mark.parametrize("name", STOCK)
def test_a_short_run_is_the_replaced_schedulers_noise_included(name, steps):
    stock = run(STOCK[name](), no_velocity, steps)
    assert torch.equal(run(ours(name), no_velocity, steps), stock)
    if steps > 1:
        assert not torch.allclose(run(ours(name, method="auto"), no_velocity, steps), stock, atol=1e-3)


@pytest.mark.parametrize("name", ["ddim", "euler", "ancestral", "dpm", "flow"])
def test_a_long_run_has_the_stock_timesteps_and_scale_of_latents(name):
    stock, scheduler = STOCK[name](), ours(name)
    for each in (stock, scheduler):
        each.set_timesteps(12)
    assert isinstance(scheduler, type(stock))
    assert torch.equal(scheduler.timesteps, stock.timesteps)
    assert scheduler.timesteps.dtype == stock.timesteps.dtype
    assert scheduler.init_noise_sigma == getattr(stock, "init_noise_sigma", 1)
    if name != "flow":
        first = stock.timesteps[0]
        assert torch.allclose(*(each.scale_model_input(NOISE, first) for each in (scheduler, stock)))


@pytest.mark.parametrize("swapped", ["StableDiffusionXL", "StableDiffusionXLImg2Img"])
def test_one_of_base_and_refiner_can_be_swapped_alone(swapped):
    pipes = {name: stock_pipeline(name) for name in ("StableDiffusionXL", "StableDiffusionXLImg2Img")}
    exact = Exact(pipes[swapped].scheduler)
    calls = [replace_network(pipe, exact) for pipe in pipes.values()]
    pipes[swapped].scheduler = DiffsampScheduler.from_config(pipes[swapped].scheduler.config)
    (base, first), (refiner, second) = pipes.items()
    middle = call(first, base, 100, denoising_end=0.6)
    samples = call(second, refiner, 100, image=middle, denoising_start=0.6)
    assert sum(map(len, calls)) == 100
    assert relative_error(samples, exact.solution(*calls[0][0])[:2]) < 0.04


@pytest.mark.parametrize("name", ["ddim", "dpm"])
def test_add_noise_and_get_velocity_are_the_closed_forms_at_any_time(name):
    scheduler, times, data = ours(name), torch.tensor([3, 617]), randn(2, 3, 4, 4, seed=1)
    signal, noise = (part.reshape(2, 1, 1, 1) for part in Exact(STOCK[name]()).scales(times))
    scheduler.set_timesteps(12)
    assert relative_error(scheduler.add_noise(data, NOISE, times), signal * data + noise * NOISE) < 1e-4
    assert relative_error(scheduler.get_velocity(data, NOISE, times), signal * NOISE - noise * data) < 1e-4


@pytest.mark.parametrize("name", ["ddim", "ddpm", "euler", "wan"])
def test_add_noise_changes_no_later_result(name):
    scheduler, exact = ours(name), Exact(STOCK[name]())

    def add_noise(time):
        scheduler.add_noise(NOISE, NOISE, scheduler.timesteps[5].expand(2))

    assert torch.equal(run(scheduler, exact, 12, between=add_noise), run(ours(name), exact, 12))


def test_an_unexpected_timestep_is_named():
    scheduler = ours("ddim")
    scheduler.set_timesteps(10)
    scheduler.step(NOISE, scheduler.timesteps[0], NOISE)
    with pytest.raises(ValueError, match=r"timestep 90\d, but 80\d is next.*each tile"):
        scheduler.step(NOISE, scheduler.timesteps[0], NOISE)


def test_overlapping_requests_are_refused():
    scheduler = ours("ddim")
    scheduler.set_timesteps(10)
    earlier = scheduler.timesteps
    scheduler.step(NOISE, earlier[0], NOISE)
    scheduler.set_timesteps(10)
    scheduler.step(NOISE, scheduler.timesteps[0], NOISE)
    with pytest.raises(ValueError, match="earlier set_timesteps"):
        scheduler.step(NOISE, earlier[1], NOISE)


def test_a_plan_does_not_outlive_a_swap_to_a_stock_scheduler():
    planned = ours("euler", plan=ds.make_plan(ours("euler").schedule, "unipc", 6))
    back = DiffsampScheduler.from_config(d.EulerDiscreteScheduler.from_config(planned.config).config)
    exact = Exact(STOCK["euler"]())
    assert torch.equal(run(back, exact, 12), run(ours("euler"), exact, 12))


@pytest.mark.parametrize("name", ["ddim", "euler", "flow"])
def test_gradients_flow_through_step(name):
    def reward(mean):
        return run(ours(name), Exact(STOCK[name](), mean), 10, NOISE.double()).square().sum()

    assert torch.autograd.gradcheck(reward, torch.tensor(0.3, dtype=torch.float64, requires_grad=True))


def test_a_scheduler_used_in_inference_mode_still_gives_gradients():
    scheduler, exact, noise = ours("euler"), Exact(STOCK["euler"]()), NOISE.clone().requires_grad_()
    with torch.inference_mode():
        expected = run(scheduler, exact, 11)
    samples = run(scheduler, exact, 11, noise)
    assert torch.allclose(samples, expected, atol=1e-6)
    assert torch.autograd.grad(samples.sum(), noise)[0].mean() == pytest.approx(exact.std, rel=0.05)


@pytest.mark.parametrize("steps", [4, 12])
def test_integer_latents_are_refused(steps):
    scheduler = ours("ddim")
    scheduler.set_timesteps(steps)
    with pytest.raises(ValueError, match="int64"):
        scheduler.step(NOISE, scheduler.timesteps[0], NOISE.long())


@pytest.mark.parametrize("name", ["DDPMWuerstchen", "Helios", "FlowMapEulerDiscrete"])
def test_a_config_without_a_class_name_is_not_taken_for_eulers(name):
    with pytest.raises(ValueError, match=f"{name}Scheduler"):
        DiffsampScheduler.from_config(getattr(d, f"{name}Scheduler")().config)


def test_a_grid_that_ends_on_its_last_timesteps_level():
    stock = d.DDIMScheduler(**SD | {"steps_offset": 0}, clip_sample=False, set_alpha_to_one=False)
    ddim = DiffsampScheduler.from_config(stock.config, method="ddim", keep_grid=True)
    assert relative_error(run(ddim, Exact(stock), 10), run(stock, Exact(stock), 10)) < 1e-4


def test_a_pipeline_that_runs_the_stock_solver_itself_is_refused():
    scheduler = ours("dpm")
    scheduler.set_timesteps(10)
    with pytest.raises(ValueError, match="solver itself"):
        scheduler.convert_model_output(NOISE, sample=NOISE)
