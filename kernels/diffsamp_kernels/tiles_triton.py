"""What the kernels share: tiles of samples × elements, and the noise of `random`."""

import torch
import triton
import triton.language as tl

from diffsamp_kernels import random

GAMMA = tl.constexpr(random.GAMMA % 2**64)
FIRST_MULTIPLIER = tl.constexpr(random.FIRST_MULTIPLIER % 2**64)
SECOND_MULTIPLIER = tl.constexpr(random.SECOND_MULTIPLIER % 2**64)


def cut(count: int, size: int, area: int) -> tuple[int, dict[str, int]]:
    """How many tiles of `area` numbers cover `count` samples of `size` elements, and their shape."""
    elements = min(area, 1 << (size - 1).bit_length())
    samples = area // elements
    return -(-count // samples) * -(-size // elements), {"SAMPLES": samples, "ELEMENTS": elements}


@triton.jit
def own_tile(size: tl.tensor, SAMPLES: tl.constexpr, ELEMENTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's samples, as a column, and elements, as a row."""
    across = tl.cdiv(size, ELEMENTS)
    program = tl.program_id(0).to(tl.int64)
    samples = program // across * SAMPLES + tl.arange(0, SAMPLES)
    return samples[:, None], (program % across * ELEMENTS + tl.arange(0, ELEMENTS))[None, :]


@triton.jit
def _split(keys: tl.tensor, counters: tl.tensor) -> tl.tensor:
    words = keys + (counters.to(tl.uint64) + 1) * GAMMA
    words = (words ^ (words >> 30)) * FIRST_MULTIPLIER
    words = (words ^ (words >> 27)) * SECOND_MULTIPLIER
    return words ^ (words >> 31)


@triton.jit
def round_noise(keys: tl.tensor, index: tl.tensor, elements: tl.tensor) -> tl.tensor:
    words = _split(_split(keys.to(tl.uint64, bitcast=True), index), elements // 2)
    radius = tl.sqrt(-2 * tl.log((words.to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32))
    angle = (words >> 32).to(tl.int32).to(tl.float32) * (6.283185307179586 * 2.0**-32)
    return radius * tl.where(elements % 2 == 0, tl.cos(angle), tl.sin(angle))


@triton.jit
def _write_one(place: tl.tensor) -> None:
    tl.store(place, 1.0)


def launch_once(device: torch.device) -> None:
    place = torch.empty(1, dtype=torch.float32, device=device)
    with torch.cuda.device_of(place):
        _write_one[(1,)](place)
