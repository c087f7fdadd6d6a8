"""A small regression problem for the optimizer tests."""

import torch
from torch import nn

from diffsamp.optim import MSGD, msgd_mean

SETTINGS = {"lr": 0.05, "m": 4, "momentum": 0.9, "seed": 3}


def network(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def batches(steps=4, n=32, dtype=torch.float64):
    """Three features and a target in each row."""
    return torch.randn(steps, n, 4, generator=torch.Generator().manual_seed(1)).to(dtype)


def losses(model, batch):
    return (model(batch[..., :3])[..., 0] - batch[..., 3]).square()


def train(model, optimizer, data, scheduler=None, mean=msgd_mean):
    for batch in data:
        optimizer.zero_grad()
        mean(losses(model, batch), optimizer).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return flat(model)


def plain_mean(values, optimizer):
    return values.mean()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def fresh(dtype=torch.float64, **changes):
    model = network(dtype=dtype)
    return model, MSGD(model.parameters(), **{**SETTINGS, **changes})


def assert_equals_plain_loop(parameters, data):
    torch.testing.assert_close(parameters, train(*fresh(), data), rtol=0, atol=1e-14)
