"""Time a scheduler's `step` beside UniPC's and Euler's: python benchmarks/scheduler_step.py [DEVICE]."""

import statistics
import sys
import time
from typing import Any

import torch
from diffusers import EulerDiscreteScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from diffsamp.diffusers import DiffsampScheduler

LATENTS = {"SD": (1, 4, 64, 64), "SDXL": (1, 4, 128, 128), "Wan video": (1, 16, 21, 60, 104)}
STEPS, REPEATS = 20, 7


def contenders(flow: bool) -> dict[str, Any]:
    if flow:
        unipc = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        )
        euler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    else:
        unipc = UniPCMultistepScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
        euler = EulerDiscreteScheduler.from_config(unipc.config)
        euler.is_scale_input_called = True  # or it warns at every step
    return {"diffsamp": DiffsampScheduler.from_config(unipc.config), "UniPC": unipc, "Euler": euler}


def seconds_a_step(scheduler: Any, x: torch.Tensor, output: torch.Tensor) -> float:
    """The mean over a whole run, its first step included."""
    scheduler.set_timesteps(STEPS, device=x.device)
    x.sum().item()  # waits for the device
    started = time.perf_counter()
    for timestep in scheduler.timesteps:
        x = scheduler.step(output, timestep, x, return_dict=False)[0]
    x.flatten()[0].item()
    return (time.perf_counter() - started) / STEPS


@torch.no_grad()
def main(device: str = "cpu") -> None:
    print("| Latents | dtype | diffsamp, ms | UniPC, ms | Euler, ms | diffsamp / UniPC | diffsamp / Euler |")
    print("|---" * 7 + "|")
    for name, shape in LATENTS.items():
        video = len(shape) == 5  # Wan keeps its latents in float32
        for dtype in (torch.float32,) if video else (torch.float32, torch.float16):
            x, output = torch.randn(2, *shape, dtype=dtype, device=device)
            schedulers = contenders(flow=video).values()
            runs = [[seconds_a_step(each, x, output) for each in schedulers] for _ in range(REPEATS + 1)]
            ours, unipc, euler = (1e3 * statistics.median(column) for column in zip(*runs[1:], strict=True))
            label = f"{name}, {'×'.join(map(str, shape[1:]))} | {str(dtype).removeprefix('torch.')}"
            ratios = f"{ours / unipc:.2f} | {ours / euler:.2f}"
            print(f"| {label} | {ours:.3g} | {unipc:.3g} | {euler:.3g} | {ratios} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
