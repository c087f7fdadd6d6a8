import pytest
import torch
from torch import nn

import diffsamp as ds
from helpers import gaussian_model

NOISE = ds.randn((3, 2), 0).double()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.layers = nn.Sequential(
                nn.Linear(3, 64), nn.Tanh(), nn.Dropout(0.5), nn.Linear(64, 2)
            ).double()

    def forward(self, x, time, shift):
        return self.layers(torch.cat([x + shift, time[:, None]], 1))


def model_of(network, shift):
    return ds.wrap(network, ds.NoiseSchedule.flow(), "flow", conditioning={"shift": shift})


@pytest.mark.parametrize(
    "how",
    [{}, {"method": "sde"}, {"method": "midpoint"}, {"strength": 0.5}, {"mask": torch.tensor([True, False])}],
)
def test_gradients_agree_with_finite_differences(how):
    network = Net()  # in training mode, with dropout, which the backward pass must not turn on

    def samples(noise, shift, data, bias):
        given = {"start": data} if "strength" in how else {"known": data} if "mask" in how else {}
        model = model_of(network, shift)
        return ds.sample(
            model, noise=noise, seed=0, steps=4, max_rows=2, differentiable=True, **how, **given
        ).samples

    inputs = [(scale * NOISE).requires_grad_() for scale in (1, 0.3, -0.5)]
    assert torch.autograd.gradcheck(samples, [*inputs, network.layers[3].bias], fast_mode=True)


def test_no_step_keeps_the_networks_activations():
    def kept(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved
        ):
            ds.sample(model_of(Net(), NOISE), noise=NOISE, steps=steps, differentiable=True)
        return sum(sizes)

    assert kept(20) - kept(10) < 10 * len(NOISE) * 64


def test_what_would_give_wrong_gradients_is_refused():
    model, noise = gaussian_model(), NOISE.clone().requires_grad_()
    assert not ds.sample(model, noise=noise).samples.requires_grad
    with pytest.raises(ValueError, match="no gradient"):
        ds.sample(ds.wrap(torch.no_grad()(model.fn), model.schedule), noise=noise, differentiable=True)
    with pytest.raises(ValueError, match="sweeps give no gradients"):
        ds.sample(model, noise=noise, processors=4, differentiable=True)
