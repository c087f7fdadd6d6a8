"""Models with closed-form answers, shared by the tests."""

import os

import pytest
import torch

import diffsamp as ds

SIMULATED = os.environ.get("SIMULATE_DEVICE") == "1"
BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
SCHEDULES = {
    "betas": ds.NoiseSchedule.from_betas(BETAS),
    "vp": ds.NoiseSchedule.vp(),
    "edm": ds.NoiseSchedule.edm(),
    "flow": ds.NoiseSchedule.flow(time_scale=1000),
}
MEAN, VARIANCE = 0.3, 0.25


def marginals(name, t):
    """(a, b) with x = a·data + b·noise, written out from each schedule's definition."""
    t = t.double()
    if name == "edm":
        return torch.ones_like(t), t
    if name == "flow":
        return 1 - t / 1000, t / 1000
    if name == "vp":
        signal = torch.exp(-(0.1 * t + 9.95 * t**2))
    else:
        table = 0.5 * (1 / (1 - BETAS).cumprod(0) - 1).log()
        below = t.long().clamp(max=998)
        signal = torch.sigmoid(-2 * torch.lerp(table[below], table[below + 1], t - below))
    return signal.sqrt(), (1 - signal).sqrt()


def gaussian_network(name, prediction):
    """The ideal network for N(mean, VARIANCE), in each convention."""

    def network(x, t, mean=MEAN):
        a, b = (part.reshape(-1, *[1] * (x.ndim - 1)) for part in marginals(name, t))
        whitened = (x.double() - a * mean) / (a**2 * VARIANCE + b**2)
        data, noise = mean + a * VARIANCE * whitened, b * whitened
        outputs = {
            "sample": data,
            "epsilon": noise,
            "score": -whitened,
            "v": (a * noise - b * data) / (a**2 + b**2).sqrt(),
            "flow": noise - data,
        }
        return outputs[prediction].to(x.dtype)

    return network


def gaussian_model(name="betas", prediction="epsilon", **options):
    return ds.wrap(gaussian_network(name, prediction), SCHEDULES[name], prediction, **options)


def gaussian_solution(schedule, noise, mean=MEAN):
    """Where the probability flow takes unit `noise`, denoised at the lowest level."""
    top, bottom = schedule.sigma_max, schedule.sigma_min
    start = noise.double() * (top if schedule.kind != "vp" else (1 + top**2) ** 0.5)
    return mean + (start - mean) * VARIANCE / ((VARIANCE + top**2) * (VARIANCE + bottom**2)) ** 0.5


def recording(network):
    """`network`, and a list that collects the (x, t) of its calls."""
    calls = []

    def recorded(x, t, **conditioning):
        calls.append((x.clone(), t.clone()))
        return network(x, t, **conditioning)

    return recorded, calls


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def settings_for(method, steps=120):
    """Settings that every method accepts, with injected noise where it has any."""
    return {"method": method, "steps": steps} | ({"segments": 3} if method == "midpoint" else {})


def tiny_unet(**options):
    from diffusers import UNet2DModel

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return UNet2DModel(
            sample_size=8,
            block_out_channels=(8, 8),
            layers_per_block=1,
            norm_num_groups=4,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            **options,
        ).eval()


def need_tracing():
    if torch.__version__ < "2.9":
        pytest.skip("compiling or exporting a whole run needs torch 2.9")
