"""Each way to call diffsamp, beside the sampler that it replaces there.

An entry takes a setting, `network(x, t)`, unit noise and a number of calls, and returns samples.
"""

from itertools import pairwise

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.k_diffusion import sample_diffsamp


def loop(scheduler, network, x, steps):
    scheduler.set_timesteps(steps)
    for time in scheduler.timesteps:
        x = scheduler.step(network(x, time.expand(len(x))), time, x).prev_sample
    return x


def euler(setting, network, noise, steps):
    denoiser, sigmas = setting.denoiser(network), setting.sigmas(steps)
    x = noise * (1 + sigmas[0] ** 2).sqrt()
    for sigma, following in pairwise(sigmas):
        x = denoiser(x, sigma.expand(len(x))).lerp(x, following / sigma)
    return x


def stock(setting, network, noise, steps):
    if setting.continuous:
        return euler(setting, network, noise, steps)
    return loop(setting.stock(), network, noise, steps)


def sample(setting, network, noise, steps, **options):
    model = ds.wrap(network, setting.schedule, setting.prediction, clip=1.0 if setting.clip else None)
    return ds.sample(model, noise=noise, steps=steps, seed=0, **options).samples


def scheduler(setting, network, noise, steps, **options):
    return loop(DiffsampScheduler.from_config(setting.stock().config, **options), network, noise, steps)


def k_diffusion(setting, network, noise, steps):
    sigmas = setting.sigmas(steps)
    x = noise * (1 + sigmas[0] ** 2).sqrt()
    return sample_diffsamp(setting.denoiser(network), x, sigmas, disable=True)


PAIRS = {"sample": (sample, stock), "scheduler": (scheduler, stock), "k-diffusion": (k_diffusion, euler)}
