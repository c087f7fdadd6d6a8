"""Denoisers with the flaws of real networks, on data whose distribution is known."""

import statistics
from functools import cache

import torch

COUNT, MARGIN = 256, 1.5
# Each element is a mixture of two Gaussians, at (centre − offset, centre + offset) with one width.
# (centre, offset, width). The first three stay within ±1; the last is as large as a picture's broad features.
ELEMENTS = torch.tensor([[0.0, 0.6, 0.05], [0.2, 0.0, 0.25], [-0.4, 0.0, 0.03], [0.5, 2.0, 0.7]]).double()
FLAWS = ("biased", "noisy", "half", "whole")
ERROR = 0.02  # in the network's output; a small trained one has about this


def quantiles(count=COUNT):
    return torch.special.ndtri((torch.arange(count).double() + 0.5) / count)


def noise_for(bounded):
    """Evenly spread, so that distances have almost no sampling noise."""
    return quantiles()[:, None].expand(-1, 3 if bounded else 4).float().contiguous()


@cache
def _data():
    centre, offset, width = ELEMENTS.T
    spread = width * quantiles(8 * COUNT)[:, None]
    return torch.cat([centre - offset + spread, centre + offset + spread]).sort(0).values[8::16]


def draws(count, elements):
    return _data().gather(0, torch.randint(COUNT, (count, elements))).float()


def distance(samples):
    """Wasserstein-1 from the data, averaged over the elements."""
    gaps = samples.double().sort(0).values - _data()[:, : samples.shape[1]]
    return float(gaps.abs().mean().nan_to_num(torch.inf))


@cache
def sampling_noise(elements):
    """The usual distance of as many true draws. A smaller difference would go unseen."""
    picks = torch.randint(COUNT, (64, COUNT), generator=torch.Generator().manual_seed(0))
    return statistics.mean(distance(_data()[rows, :elements]) for rows in picks)


def flawed(schedule, prediction, flaw):
    """`network(x, t)`, in the units of `schedule`."""

    def network(x, t):
        t = t.double().reshape(-1, 1)
        if flaw == "half":
            x = x.bfloat16()
        sigma = schedule.sigma(t.floor() if flaw == "whole" else t)
        alpha, (centre, offset, width) = schedule.alpha(sigma), ELEMENTS[: x.shape[1]].T
        away, spread = x.double() / alpha - centre, width**2 + sigma**2
        mode = offset * (offset * away / spread).tanh()
        noise = sigma * (away - mode) / spread
        data = centre + mode + width**2 * (away - mode) / spread
        outputs = {"sample": data, "epsilon": noise, "v": (noise - sigma * data) / (1 + sigma**2).sqrt()}
        output = outputs.get(prediction, noise - data)
        if flaw == "biased":
            output = (1 - ERROR) * output + ERROR
        if flaw == "noisy":
            output = output + ERROR * 2**0.5 * (9 * away / (1 + sigma) + 40 * sigma.log()).sin()
        return (output.bfloat16() if flaw == "half" else output).float()

    return network
