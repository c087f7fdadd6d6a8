"""DiffsampScheduler by itself: configs, grids and the cases that other schedulers got wrong."""

import copy
import json
import math

import diffusers as d
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.methods.grids import restarted
from helpers import relative_error
from integrations.tiny import SD, WAN, Exact, randn

METHODS = [method for method in ds.METHODS if method != "paper"]
STOCK = {
    "ddpm": d.DDPMScheduler(clip_sample=False),
    "sd": d.EulerDiscreteScheduler(**SD),
    "flow": d.FlowMatchEulerDiscreteScheduler(),
    "wan": d.UniPCMultistepScheduler(**WAN),
}
NOISE = randn(2, 3, 4, 4)


def ours(stock, **options):
    options = options if "plan" in options else {"method": "auto"} | options
    return DiffsampScheduler.from_config(STOCK.get(stock, stock).config, **options)


def run(scheduler, predict, *args, x=NOISE, generator=None, **kwargs):
    scheduler.set_timesteps(*args, **kwargs)
    scale = getattr(scheduler, "scale_model_input", lambda x, t: x)
    if len(scheduler.timesteps):  # `x` is the network's first input, whatever scale the latents have
        x = x / scale(torch.ones(1), scheduler.timesteps[0]).to(x.dtype)
    for t in scheduler.timesteps:
        output = predict(scale(x, t).double(), t.double()).to(x.dtype)
        x = scheduler.step(output, t, x, generator=generator).prev_sample
    return x


def test_defaults_of_the_source_are_read():
    assert ours(d.DDPMScheduler()).config.clip_sample
    assert ours("flow").schedule.kind == "flow"
    assert ours("wan").schedule.data_scale == 3
    assert ours("wan", shift=5.0).schedule.data_scale == 5
    assert ours(d.FlowMatchEulerDiscreteScheduler(max_shift=2.0)).config.max_shift == 2


def test_a_clip_that_the_source_ignored_stays_off():
    assert not ours(
        d.EulerDiscreteScheduler.from_config(d.DDPMScheduler(clip_sample=True).config)
    ).config.clip_sample


@pytest.mark.parametrize("name", STOCK)
def test_switching_back_restores_the_stock_scheduler(name):
    stock = STOCK[name]
    back = type(stock).from_config(ours(name, method="midpoint").config)
    assert all(back.config[key] == value for key, value in stock.config.items() if not key.startswith("_"))


@pytest.mark.parametrize(
    ("stock", "options", "cause"),
    [
        (d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True), {}, "invert_sigmas"),
        (d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), {}, "stochastic_sampling"),
        (d.CogVideoXDDIMScheduler(), {}, "snr_shift_scale"),
        (d.LCMScheduler(), {}, "timestep_scaling"),
        (d.EDMEulerScheduler(), {}, "EDM"),
        ("sd", {"method": "euler"}, "unknown method"),
        ("sd", {"metod": "ddim"}, "no option 'metod'"),
        ("sd", {"segments": 2}, "segments"),
        ("sd", {"plan": {"format": "other"}}, "plan is not usable"),
        ("sd", {"diffsamp_version": 3}, "format version"),
    ],
)
def test_what_is_not_implemented_is_refused(stock, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ours(stock, **options)


@pytest.mark.parametrize("name", STOCK)
def test_a_saved_config_is_json_and_runs_the_same(name, tmp_path):
    scheduler, exact = ours(name, method="midpoint", segments=2, seed=5), Exact(STOCK[name])
    scheduler.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "scheduler_config.json").read_text())["diffsamp_version"] == 2
    assert torch.equal(run(DiffsampScheduler.from_pretrained(tmp_path), exact, 8), run(scheduler, exact, 8))


@pytest.mark.parametrize(
    "stock",
    [
        d.DDIMScheduler(timestep_spacing="trailing"),
        d.DPMSolverMultistepScheduler(**SD, use_karras_sigmas=True),
        d.EulerDiscreteScheduler(use_exponential_sigmas=True),
        d.FlowMatchEulerDiscreteScheduler(shift=3.0, shift_terminal=0.1),
    ],
    ids=lambda stock: type(stock).__name__,
)
def test_keep_grid_gives_the_stock_timesteps(stock):
    scheduler = ours(stock, keep_grid=True)
    for each in (stock, scheduler):
        each.set_timesteps(7)
    assert torch.allclose(scheduler.timesteps.float(), stock.timesteps.float(), atol=1e-3)


@pytest.mark.parametrize("limit", [{"clip_sample": True}, {"thresholding": True, "sample_max_value": 1.5}])
def test_limits_at_every_step_match_ddim(limit):
    stock = d.DDIMScheduler(set_alpha_to_one=False, **limit)
    scheduler = ours(stock, method="ddim", keep_grid=True, clip_every_step=True)
    exact, x = Exact(stock, std=2), NOISE
    stock.set_timesteps(10)
    for t in stock.timesteps:
        x = stock.step(exact(x, t).float(), t, x, use_clipped_model_output=True).prev_sample
    assert relative_error(run(scheduler, exact, 10), x) < 1e-4


def test_clip_sample_bounds_the_result_and_leaves_the_path_alone():
    exact = Exact(STOCK["ddpm"], std=2)
    free = run(ours("ddpm"), exact, 10)
    assert free.abs().max() > 1
    assert torch.equal(run(ours("ddpm", clip_sample=True), exact, 10), free.clamp(-1, 1))


@pytest.mark.parametrize("method", METHODS)
def test_repeated_timesteps(method):
    stock = d.DPMSolverMultistepScheduler(beta_schedule="squaredcos_cap_v2", use_karras_sigmas=True)
    scheduler, exact = ours(stock, method=method, keep_grid=True), Exact(stock)
    assert run(scheduler, exact, 20).isfinite().all()
    assert scheduler.step_index == 20
    assert run(scheduler, exact, timesteps=[999, 999, 500]).isfinite().all()


@pytest.mark.parametrize("steps", range(1, 13))
def test_a_run_ends_at_zero_and_refuses_another_step(steps):
    scheduler = ours("flow")
    x = run(scheduler, Exact(STOCK["flow"]), steps)
    assert (len(scheduler.timesteps), len(scheduler.sigmas), scheduler.sigmas[-1]) == (steps, steps + 1, 0)
    with pytest.raises(RuntimeError, match="set_timesteps"):
        scheduler.step(x, scheduler.timesteps[-1], x)


def test_degenerate_grids():
    scheduler, exact = ours("sd"), Exact(STOCK["sd"], prediction="sample")
    x = run(scheduler, Exact(STOCK["sd"]), sigmas=[14.6, 0])
    assert relative_error(x, exact(NOISE, scheduler.timesteps[0])) < 1e-4
    for sigmas in ([0], []):
        assert run(scheduler, None, sigmas=sigmas) is NOISE


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["sd", "flow"])
def test_few_steps_are_finite_and_never_call_at_zero(name, method):
    scheduler = ours(name, method=method)
    for steps in range(1, 17):
        assert run(scheduler, Exact(STOCK[name]), steps).isfinite().all()
        assert (scheduler.sigmas[:-1] > 0).all()


def test_the_paper_method_names_its_least_step_count():
    scheduler = ours("sd", method="paper")
    for steps in range(1, 17):
        with pytest.raises(ValueError, match=r"at least \d+ steps"):
            scheduler.set_timesteps(steps)
    assert run(scheduler, Exact(STOCK["sd"]), 200, x=randn(64, 64)).std() == pytest.approx(0.5, rel=0.15)


def test_zero_terminal_snr():
    stock = d.DDIMScheduler(rescale_betas_zero_snr=True, timestep_spacing="trailing", clip_sample=False)
    with pytest.raises(ValueError, match="zero terminal SNR"):
        ours(stock)
    exact = Exact(stock, prediction="v_prediction")
    exact.log_sigmas[-1] = math.log(1e9)
    for keep_grid in (False, True):
        x = run(ours(stock, prediction_type="v_prediction", keep_grid=keep_grid), exact, 40)
        assert relative_error(x, exact.solution(NOISE, 999)) < 0.05


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize(("kind", "shift"), [("exponential", math.exp(1.15)), ("linear", 1.15)])
def test_custom_sigmas_are_shifted_once(container, kind, shift):
    scheduler = ours(
        d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True, time_shift_type=kind)
    )
    times = [1, 0.75, 0.5, 0.25]
    scheduler.set_timesteps(sigmas=container(times), mu=1.15)
    shifted = [shift * t / (1 + (shift - 1) * t) for t in times]
    assert scheduler.sigmas.tolist() == pytest.approx([*shifted, 0], abs=1e-6)
    assert scheduler.timesteps.tolist() == pytest.approx([1000 * t for t in shifted], abs=1e-3)


def test_injected_noise_follows_the_generator():
    scheduler, exact = ours("sd", method="midpoint", segments=3), Exact(STOCK["sd"])
    first, again, other = (
        run(scheduler, exact, 30, generator=torch.Generator().manual_seed(n)) for n in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert relative_error(first, other) > 0.1
    assert run(scheduler, exact, 30, x=randn(64, 64)).std() == pytest.approx(0.5, rel=0.05)
    scheduler.set_timesteps(30)
    scheduler.set_begin_index(5)
    with pytest.raises(ValueError, match="midway"):
        scheduler.step(NOISE, scheduler.timesteps[5], NOISE)


def test_a_partial_run_with_a_plan_says_that_it_uses_auto():
    scheduler, plain = (
        ours("sd", plan=ds.make_plan(ours("sd").schedule, "auto", 8)),
        ours("sd", keep_grid=False),
    )

    def step_midway(each):
        each.set_timesteps(8)
        return each.step(NOISE, each.timesteps[3], NOISE).prev_sample

    with pytest.warns(UserWarning, match="auto"):
        assert torch.equal(step_midway(scheduler), step_midway(plain))


def test_half_precision_latents_keep_a_float32_state_and_their_edits():
    scheduler, outputs = ours("sd"), randn(20, *NOISE.shape).half()

    def finish(x, edit):
        scheduler.set_timesteps(20)
        for t, output in zip(scheduler.timesteps, outputs, strict=True):
            x = scheduler.step(output.to(x.dtype), t, x).prev_sample
            x[0] *= edit
        return x

    narrow, wide = finish(NOISE.half(), 0.5), finish(NOISE.half().float(), 0.5)
    assert relative_error(narrow[0], wide[0]) < 0.01
    assert torch.equal(narrow[1], wide[1].half())


def test_a_copy_goes_on_by_itself():
    scheduler = ours("sd")
    scheduler.set_timesteps(4)
    x = scheduler.step(NOISE, scheduler.timesteps[0], NOISE).prev_sample
    results = [each.step(NOISE, None, x).prev_sample for each in (copy.deepcopy(scheduler), scheduler)]
    assert torch.equal(*results)


@pytest.mark.parametrize("options", [{}, {"keep_grid": True}, {"method": "midpoint", "segments": 2}])
@pytest.mark.parametrize("name", STOCK)
def test_the_device_gets_no_float64_and_is_never_read(name, options):
    """Meta tensors have no values, so any read that would stall a GPU fails here."""
    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            dtypes.update(leaf.dtype for leaf in tree_leaves(result) if getattr(leaf, "is_meta", False))
            return result

    scheduler, x = ours(name, **options), torch.empty(2, 4, 4, device="meta", dtype=torch.float16)
    with Watch():
        scheduler.set_timesteps(4, device="meta")
        for t in scheduler.timesteps:
            x = scheduler.step(x, t, scheduler.add_noise(x, x, t[None])).prev_sample
    assert x.dtype == torch.float16
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


@given(st.sampled_from(["sd", "flow"]), st.integers(1, 30), st.integers(1, 30), st.floats(0, 1))
def test_a_restarted_grid_descends_from_its_start(name, steps, count, place):
    schedule = ours(name).schedule
    start = schedule.sigma_min * (schedule.sigma_max / schedule.sigma_min) ** place
    nodes = restarted(ds.make_plan(schedule, "ddim", steps).levels()[:-1], start, count, schedule)
    assert (len(nodes), nodes[0]) == (count, start)
    assert (np.diff(nodes) <= 0).all()
    assert nodes[-1] >= 0.999 * schedule.sigma_min


@pytest.mark.parametrize("steps", [4, 8, 20, 28])
@pytest.mark.parametrize("std", [0.5, 1.0])
def test_auto_beats_euler_on_the_grid_that_flux_dictates(std, steps):
    stock = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    exact, grid = Exact(stock, std=std), {"sigmas": np.linspace(1, 1 / steps, steps), "mu": 1.15}
    euler, auto = (
        relative_error(run(each, exact, **grid), exact.solution(NOISE, 1000)) for each in (stock, ours(stock))
    )
    assert auto < (0.9 if steps == 4 else 0.35) * euler
