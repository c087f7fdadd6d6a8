"""All that depends on the kind of device: placing tensors, waiting, memory and float32's precision."""

import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

ACCELERATOR = "cuda"  # the kind of device that is the default, and that has streams and graphs
HOST = torch.device("cpu")
ASSUMED_FREE_BYTES = 2**33  # where the device cannot tell
# torch 2.9 renamed these, and refuses a mixture of the old names and the new.
TF32_SETTING, TF32_ON, TF32_OFF = (
    ("fp32_precision", "tf32", "ieee")
    if hasattr(torch.backends.cudnn, "conv")
    else ("allow_tf32", True, False)
)
TF32_SWITCHES = {
    "matmul": torch.backends.cuda.matmul,
    "cudnn": getattr(torch.backends.cudnn, "conv", torch.backends.cudnn),
}


def default_device() -> torch.device:
    return torch.device(ACCELERATOR) if torch.get_device_module(ACCELERATOR).is_available() else HOST


def upload(values: Tensor | np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on `device`, without waiting for it where that is safe."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.to(dtype)  # first, since some devices have no float64
    if tensor.device == device:
        return tensor
    # CUDA has read ordinary host memory by the time that it returns. MPS, and any copy from pinned
    # memory, would read it later, when it may be freed or changed.
    staged = device.type == ACCELERATOR and tensor.is_cpu and not torch.compiler.is_compiling()
    return tensor.to(device, non_blocking=staged and not tensor.is_pinned())


def clock(device: torch.device) -> float:
    """The time, once the device has finished this thread's work."""
    if device.type != "cpu":
        # Waiting for the whole device would break a capture in another thread.
        torch.accelerator.current_stream(device).synchronize()
    return time.perf_counter()


def free_bytes(device: torch.device) -> int:
    """What new tensors can take, counting what PyTorch holds unused."""
    if device.type != ACCELERATOR:
        return ASSUMED_FREE_BYTES
    backend = torch.get_device_module(device)
    return (
        backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
    )


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    lowered = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if lowered else nullcontext()


def arithmetic(device: torch.device) -> Hashable:
    """The settings in force that decide how `device` rounds."""
    lowered = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return lowered, *tf32_in_use().values()


def tf32_in_use() -> dict[str, bool]:
    return {name: getattr(switch, TF32_SETTING) == TF32_ON for name, switch in TF32_SWITCHES.items()}


@contextmanager
def true_float32() -> Iterator[None]:
    """Turn off TF32, which CUDA's convolutions use by default, and which keeps only 11 bits."""
    changed = [TF32_SWITCHES[name] for name, used in tf32_in_use().items() if used]
    for switch in changed:
        setattr(switch, TF32_SETTING, TF32_OFF)
    try:
        yield
    finally:
        for switch in changed:
            setattr(switch, TF32_SETTING, TF32_ON)
