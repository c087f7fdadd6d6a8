"""Small models and plans for the tests that run on a device."""

from contextlib import contextmanager, nullcontext

import numpy as np
import torch

import diffsamp as ds
import simulated
from diffsamp.plans import TablePlan
from diffsamp.plans.bands import Bands
from helpers import SCHEDULES, SIMULATED

SHAPE = (2, 2, 4)


class Small(torch.nn.Module):
    """A v-prediction with a weight, a buffer and a plain attribute, which a graph could each miss."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16, bias=False)
        self.layer.weight.data = 0.2 * ds.randn((16, 16), 0)
        self.register_buffer("offset", 0.1 * ds.randn((16,), 1))
        self.scaling = {"adapter": 1.0}

    def forward(self, x, t, obs=0.0, amount=1.0):
        hidden = self.scaling["adapter"] * self.layer(x.flatten(1)) + self.offset + obs
        return (amount * hidden.tanh() * (t[:, None] / 1000)).to(x.dtype).view_as(x)


def small_model(network, **options):
    return ds.wrap(network, SCHEDULES["betas"], "v", shape=SHAPE, **options)


def fitted_like(nodes, banded):
    """Three rounds with arbitrary weights, of the forms that calibration gives."""
    sigmas = np.vstack([np.geomspace(20, 0.3, 3 * nodes).reshape(3, nodes), np.zeros(nodes)])
    bands = Bands(SHAPE, np.array([[0.6, 0.8], [-0.8, 0.6]])) if banded else None
    carry = sigmas[1:] / sigmas[:-1, :1]
    carry = carry if bands is None else carry[:, None].repeat(bands.count, 1)
    weights = 0.3 + 0.2 * ds.randn((*carry.shape, 2, nodes), 0).numpy()
    return TablePlan(sigmas, carry, weights / nodes, bands=bands)


PLANS = {
    "auto": ds.make_plan(SCHEDULES["betas"], steps=3),
    "banded": fitted_like(1, True),
    "parallel": fitted_like(3, False),
    "parallel and banded": fitted_like(3, True),
}


@contextmanager
def no_waits():
    if SIMULATED:
        with simulated.counting() as spent:
            yield
        assert spent.waits == 0
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def in_this_thread():
    """What a new thread needs to reach the device."""
    return simulated.Placement() if SIMULATED else nullcontext()
