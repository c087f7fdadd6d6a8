"""What a benchmark ran on."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from diffsamp.support import devices


def describe_machine(device: torch.device) -> dict[str, Any]:
    hardware = (
        torch.get_device_module(device).get_device_name(device)
        if device.type == devices.ACCELERATOR
        else getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", platform.machine())
    )
    versions = {
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "diffsamp")},
    }
    return {
        "device": device.type,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "versions": versions,
    }
