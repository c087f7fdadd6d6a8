import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diffsamp as ds
from diffsamp.schedules import PURE_NOISE
from helpers import SCHEDULES, marginals


@pytest.mark.parametrize("name", SCHEDULES)
@given(fraction=st.floats(0, 1))
def test_time_and_scale_follow_the_definition(name, fraction):
    schedule = SCHEDULES[name]
    top = min(schedule.sigma_max, 1e4)
    sigma = torch.tensor([schedule.sigma_min * (top / schedule.sigma_min) ** fraction], dtype=torch.float64)
    a, b = marginals(name, schedule.time(sigma))
    torch.testing.assert_close(b / a, sigma)
    torch.testing.assert_close(a, schedule.alpha(sigma))
    torch.testing.assert_close(schedule.sigma(schedule.time(sigma)), sigma)


@pytest.mark.parametrize("zero_snr", [False, True])
@pytest.mark.parametrize("family", ["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"])
def test_configs_give_diffusers_levels(family, zero_snr):
    from diffusers import DDPMScheduler

    stock = DDPMScheduler(beta_schedule=family, rescale_betas_zero_snr=zero_snr)
    schedule = ds.NoiseSchedule.from_config(stock.config)
    np.testing.assert_allclose(1 / (1 + schedule.sigmas**2), stock.alphas_cumprod, rtol=2e-3, atol=1e-12)
    assert (schedule.sigma_max == PURE_NOISE) == zero_snr


def test_a_flow_config_is_recognised():
    from diffusers import FlowMatchEulerDiscreteScheduler

    schedule = ds.NoiseSchedule.from_config(FlowMatchEulerDiscreteScheduler(shift=3.0).config)
    times = schedule.time(schedule.uniform_in_time(3))
    torch.testing.assert_close(times, torch.tensor([1000, 750.4, 3.0]).double(), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ds.NoiseSchedule.from_betas([0.1]), "two or more"),
        (lambda: ds.NoiseSchedule.from_betas([0.1, 1.5]), "between 0 and 1"),
        (lambda: ds.NoiseSchedule.from_betas([0.1, float("nan")]), "between 0 and 1"),
        (lambda: ds.NoiseSchedule.edm(80, 0.002), "below sigma_max"),
        (lambda: ds.NoiseSchedule.from_config({"beta_schedule": "wavy"}), "unknown beta_schedule"),
        (lambda: ds.NoiseSchedule.from_config({"sigma_max": 1348}), "variance-exploding"),
    ],
)
def test_bad_schedules_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
