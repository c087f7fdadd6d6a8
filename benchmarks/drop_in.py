"""The scheduler's error beside that of the one it replaces, on latent-like targets with exact scores."""

from typing import Any

import diffusers as d
import torch
from torch import Tensor

import diffsamp as ds
from diffsamp.diffusers import DiffsampScheduler
from diffsamp.models.base import Model
from diffsamp.models.targets import latent
from diffsamp.support.tables import markdown_table

SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
WAN = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
REPLACED = {
    "Euler, as in SDXL": d.EulerDiscreteScheduler(**SD, timestep_spacing="leading"),
    "DPM-Solver++, Karras": d.DPMSolverMultistepScheduler(**SD, use_karras_sigmas=True),
    "Flow Euler, as in SD3": d.FlowMatchEulerDiscreteScheduler(shift=3.0),
    "UniPC, as in Wan": d.UniPCMultistepScheduler(**WAN),
}
STEPS, GUIDANCE, NOISE = (10, 20), 4.0, ds.randn((256, 256), 1000)


def loop(scheduler: Any, model: Model, steps: int) -> Tensor:
    scheduler.set_timesteps(steps)
    x, schedule = NOISE * getattr(scheduler, "init_noise_sigma", 1), model.schedule
    for time in scheduler.timesteps:
        scaled = scheduler.scale_model_input(x, time) if schedule.kind == "vp" else x
        sigma = schedule.sigma(time.float())
        data = model.denoise(scaled / schedule.alpha(sigma), sigma)
        noise = (scaled / schedule.alpha(sigma) - data) / sigma
        x = scheduler.step(noise - data if schedule.kind == "flow" else noise, time, x).prev_sample
    return x


def main() -> None:
    rows = []
    for name, stock in REPLACED.items():
        ours = [DiffsampScheduler.from_config(stock.config, keep_grid=keep) for keep in (None, False)]
        model = latent(ours[0].schedule, GUIDANCE, seed=77)
        converged = ds.sample(model, noise=NOISE, method="unipc", order=3, steps=600).samples
        for steps in STEPS:
            gaps = torch.stack([loop(each, model, steps) for each in (stock, *ours)]) - converged
            rows.append([name, steps, *(f"{error:.3f}" for error in gaps.square().mean(2).sqrt().mean(1))])
    print(markdown_table(["Replaced", "Steps", "Its error", "Ours", "With `keep_grid=False`"], rows))


if __name__ == "__main__":
    main()
