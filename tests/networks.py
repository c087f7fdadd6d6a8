"""Small networks with exact scores behind a last layer, for tests of heads."""

import torch
from einops import rearrange
from torch import nn

import diffsamp as ds
from helpers import SCHEDULES

SHAPE = (2, 4, 4)


def mixture(schedule, shift=0.0):
    return ds.GaussianMixture([0.4, 0.6], 0.5 * ds.randn((2, *SHAPE), 3) + shift, 0.05, schedule=schedule)


class Telling(nn.Module):
    """Its last layer reads the estimate of the data, and ignores the estimates at other levels beside it."""

    def __init__(self, schedule, kind):
        super().__init__()
        self.schedule, self.kind, self.exact = schedule, kind, mixture(schedule)
        self.last = {
            "conv": lambda: nn.Conv2d(6, 2, 1),
            "tokens": lambda: nn.Linear(24, 8),
            "transposed": lambda: nn.ConvTranspose2d(24, 2, 2, 2),
        }[kind]().requires_grad_(False)
        weight = torch.eye(2, 6) if kind == "conv" else torch.eye(8, 24)
        self.last.weight.copy_((weight.T if kind == "transposed" else weight).reshape_as(self.last.weight))
        self.last.bias.zero_()

    def forward(self, x, time, shift=None):
        sigma = self.schedule.sigma(time).view(-1, 1, 1, 1)
        shift = 0 if shift is None else shift.view(-1, 1, 1, 1)
        x = x / self.schedule.alpha(sigma) - shift
        views = [self.exact.denoise(x * scale, sigma.flatten() * 0.5) for scale in (0.5, 0.25)]
        features = torch.cat([self.exact.denoise(x, sigma.flatten()) + shift, *views], 1)
        if self.kind == "conv":
            return self.last(features)
        if self.kind == "transposed":
            return self.last(nn.functional.pixel_unshuffle(features, 2))
        tokens = self.last(rearrange(features, "b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2))
        return rearrange(tokens, "b (h w) (c p q) -> b c (h p) (w q)", h=2, p=2, q=2)


def telling(kind="conv", name="betas", **options):
    return ds.wrap(Telling(SCHEDULES[name], kind), SCHEDULES[name], "sample", shape=SHAPE, **options)
