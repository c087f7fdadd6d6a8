"""Triton kernels: the fast path of diffsamp's engine. Only the `*_triton` modules import Triton."""

import os
import warnings
from functools import cache
from importlib.util import find_spec

import torch

OFF_SWITCH = "DIFFSAMP_TRITON"
DEVICE_TYPE = "cuda"


def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether tensors of this kind go to the kernels. Others go to their twins in plain PyTorch."""
    wanted = device.type == DEVICE_TYPE and dtype == torch.float32 and os.environ.get(OFF_SWITCH) != "0"
    return wanted and can_launch(device)


@cache
def can_launch(device: torch.device) -> bool:
    if find_spec("triton") is None:  # as on Windows
        return False
    try:
        # Triton builds a C module at its first launch, which needs a compiler and Python's headers.
        from diffsamp_kernels.tiles_triton import launch_once

        launch_once(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        message = f"Triton cannot launch a kernel ({error}), so plain PyTorch runs; {OFF_SWITCH}=0 hides this"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
