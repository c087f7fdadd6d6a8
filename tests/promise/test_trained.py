"""The promise of test_matrix.py, on small networks that are trained here."""

from functools import cache

import pytest
import torch
from torch import nn

import diffsamp as ds
from promise import entries
from promise.flawed import MARGIN, distance, draws, noise_for, sampling_noise
from promise.settings import SETTINGS

NAMES = (
    "cosine epsilon",
    "cosine-10 epsilon",
    "cosine-100 epsilon clipped",
    "linear sample",
    "linear-100 sample clipped",
    "zero-snr v",
    "flow-3",
)
TRAINING_STEPS = 1200


@cache
def trained(name):
    """A network and unit noise for it. As many do, it cuts a timestep down to a whole number."""
    setting = SETTINGS[name]
    schedule, noise = setting.schedule, noise_for(setting.clip)
    count, elements = setting.config.get("num_train_timesteps", 1000), noise.shape[1]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        layers = nn.Sequential(
            nn.Linear(elements + 16, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, elements)
        )

        def network(x, time):
            angles = time.long()[:, None] * torch.logspace(0, -3, 8)
            return layers(torch.cat([x, angles.sin(), angles.cos()], 1))

        optimizer = torch.optim.Adam(layers.parameters(), 1e-2, fused=True)
        for step in range(TRAINING_STEPS):
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / TRAINING_STEPS)
            data, time = draws(256, elements), torch.randint(count, (256,))
            sigma, added = schedule.sigma(time.float())[:, None], torch.randn_like(data)
            alpha = schedule.alpha(sigma)
            wanted = {
                "epsilon": added,
                "sample": data,
                "v": alpha * (added - sigma * data),
                "flow": added - data,
            }
            optimizer.zero_grad()
            (
                network(alpha * (data + sigma * added), time) - wanted[setting.prediction]
            ).square().mean().backward()
            optimizer.step()
        layers.requires_grad_(False)
        return network, noise.gather(0, torch.rand_like(noise).argsort(0))


def cells(name, ours, stock, steps, **options):
    setting, (network, noise) = SETTINGS[name], trained(name)
    for count in steps:
        if count <= setting.config.get("num_train_timesteps", 1000):
            found = ours(setting, network, noise, count, **options), stock(setting, network, noise, count)
            yield count, *map(distance, found)


def clearly_worse(name, *arguments, **options):
    unseen = sampling_noise(trained(name)[1].shape[1])
    return [cell for cell in cells(name, *arguments, **options) if cell[1] > MARGIN * cell[2] + unseen]


@pytest.mark.parametrize("entry", entries.PAIRS)
@pytest.mark.parametrize("name", NAMES)
def test_the_default_is_never_clearly_worse(name, entry):
    assert not clearly_worse(name, *entries.PAIRS[entry], (1, 2, 3, 5, 9, 10, 20, 50))


@pytest.mark.parametrize("ours", [entries.sample, entries.scheduler])
@pytest.mark.parametrize("method", [method for method in ds.METHODS if method != "paper"])
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("cosine")])
def test_no_method_trusts_a_predicted_noise_at_nearly_zero_snr(name, method, ours):
    assert not clearly_worse(name, ours, entries.stock, (3, 4, 5, 7, 10, 20), method=method)
