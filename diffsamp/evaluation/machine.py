"""What a benchmark ran on."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from diffsamp.support import devices


def _processor() -> str:
    named = hasattr(torch.cpu, "get_capabilities")  # not in torch 2.9
    return torch.cpu.get_capabilities()["cpu_name"] if named else platform.machine()


def describe_machine(device: torch.device) -> dict[str, Any]:
    hardware = (
        torch.get_device_module(device).get_device_name(device)
        if device.type == devices.ACCELERATOR
        else _processor()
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
