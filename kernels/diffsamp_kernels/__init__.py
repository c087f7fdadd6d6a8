"""Triton kernels, each beside its PyTorch twin. Only the `*_triton` modules import Triton."""

from functools import cache
from importlib.util import find_spec

import torch


@cache
def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether state of this kind runs on the Triton kernels. PyTorch ships no Triton on Windows."""
    return device.type == "cuda" and dtype == torch.float32 and find_spec("triton") is not None
