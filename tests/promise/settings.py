"""The kinds of model that the promise covers."""

from dataclasses import dataclass, field
from functools import cached_property

import diffusers as d
import torch

import diffsamp as ds
from diffsamp.schedules.predictions import to_denoised

CONFIG_NAMES = {"v": "v_prediction"}


@dataclass
class Setting:
    """`config` is a stock scheduler's. Schedules that diffusers lacks are given as `continuous`."""

    prediction: str
    config: dict = field(default_factory=dict)
    clip: bool = False
    continuous: ds.NoiseSchedule | None = None

    def stock(self):
        if self.prediction == "flow":
            return d.FlowMatchEulerDiscreteScheduler(**self.config)
        kind = CONFIG_NAMES.get(self.prediction, self.prediction)
        return d.DDIMScheduler(**self.config, prediction_type=kind, clip_sample=self.clip)

    @cached_property
    def schedule(self):
        return self.continuous or ds.NoiseSchedule.from_config(self.stock().config)

    def denoiser(self, network):
        """In k-diffusion's convention."""

        def denoised(x, sigma):
            time, sigma = self.schedule.seen_time(sigma.double()), sigma.reshape(-1, *[1] * (x.ndim - 1))
            alpha = self.schedule.alpha(sigma)
            result = to_denoised(self.prediction, alpha * x, network(alpha * x, time), sigma, alpha)
            return result.clamp(-1, 1) if self.clip else result

        return denoised

    def sigmas(self, steps):
        """Karras' grid for EDM, and else ComfyUI's "simple" one."""
        top, bottom = self.schedule.sigma_max, self.schedule.sigma_min
        if self.schedule.kind == "edm":
            levels = torch.linspace(top ** (1 / 7), bottom ** (1 / 7), steps) ** 7
        else:
            levels = self.schedule.uniform_in_time(steps + 1)[:-1].clamp(max=4096).float()
        return torch.cat([levels, torch.zeros(1)])


COSINE = {"beta_schedule": "squaredcos_cap_v2"}
DISCRETE = {
    "linear": {},
    "linear-100": {"num_train_timesteps": 100},
    "scaled-linear": {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"},
    "scaled-linear-50": {"num_train_timesteps": 50, "beta_end": 0.5, "beta_schedule": "scaled_linear"},
    "cosine": COSINE,
    "cosine-100": COSINE | {"num_train_timesteps": 100},
    "cosine-10": COSINE | {"num_train_timesteps": 10},
    "zero-snr": {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}
SETTINGS = {
    f"{name} {prediction}{' clipped' * clip}": Setting(prediction, config, clip)
    for name, config in DISCRETE.items()
    for prediction in ("epsilon", "v", "sample")
    for clip in (False, True)
    if (name, prediction) != ("zero-snr", "epsilon")
}
SETTINGS |= {f"flow-{shift}": Setting("flow", {"shift": shift}) for shift in (1, 3, 12)}
SETTINGS |= {f"vp {kind}": Setting(kind, continuous=ds.NoiseSchedule.vp()) for kind in ("epsilon", "v")}
SETTINGS |= {"edm sample": Setting("sample", continuous=ds.NoiseSchedule.edm())}
