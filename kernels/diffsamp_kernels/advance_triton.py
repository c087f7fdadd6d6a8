"""One round of any plan as one Triton kernel: conversion, weighted sums, noise and the cast.

See `advance` for the formula. All that changes between rounds is read from device memory, so a
CUDA graph of one round serves every round, schedule and seed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffsamp_kernels import advance as layout
from diffsamp_kernels import random

FROM_INPUT = tl.constexpr(layout.FROM_INPUT)
FROM_OUTPUT = tl.constexpr(layout.FROM_OUTPUT)
CARRY = tl.constexpr(layout.CARRY)
NOISE = tl.constexpr(layout.NOISE)
ROUND = tl.constexpr(layout.ROUND)
WEIGHTS = tl.constexpr(layout.WEIGHTS)
GAMMA = tl.constexpr(random.GAMMA % 2**64)
FIRST_MULTIPLIER = tl.constexpr(random.FIRST_MULTIPLIER % 2**64)
SECOND_MULTIPLIER = tl.constexpr(random.SECOND_MULTIPLIER % 2**64)

TILE = 1024  # elements a program: eight for each thread of four warps


@triton.jit
def _split(keys: tl.tensor, counters: tl.tensor) -> tl.tensor:
    words = keys + (counters.to(tl.uint64) + 1) * GAMMA
    words = (words ^ (words >> 30)) * FIRST_MULTIPLIER
    words = (words ^ (words >> 27)) * SECOND_MULTIPLIER
    return words ^ (words >> 31)


@triton.jit
def _normal(keys: tl.tensor, elements: tl.tensor) -> tl.tensor:
    words = _split(keys, elements // 2)
    radius = tl.sqrt(-2 * tl.log((words.to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32))
    angle = (words >> 32).to(tl.int32).to(tl.float32) * (6.283185307179586 * 2.0**-32)
    return radius * tl.where(elements % 2 == 0, tl.cos(angle), tl.sin(angle))


@triton.jit
def advance_kernel(
    x: tl.tensor,
    output: tl.tensor,
    history: tl.tensor,
    row: tl.tensor,
    keys: tl.tensor,
    band: tl.tensor,
    result: tl.tensor,
    cast: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    node_stride: tl.tensor,
    NODES: tl.constexpr,
    DEPTH: tl.constexpr,
    PER_SAMPLE: tl.constexpr,
    PER_BAND: tl.constexpr,
    NOISY: tl.constexpr,
    CAST: tl.constexpr,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(size, ELEMENTS)
    program = tl.program_id(0).to(tl.int64)
    samples = (program // tiles * SAMPLES + tl.arange(0, SAMPLES))[:, None]
    elements = (program % tiles * ELEMENTS + tl.arange(0, ELEMENTS))[None, :]
    exists = samples < count
    inside = exists & (elements < size)
    offsets = samples * size + elements
    plane = tl.cast(count, tl.int64) * size

    width = WEIGHTS + DEPTH * NODES
    if PER_BAND:
        own = row + tl.load(band + elements, elements < size, other=0) * width
    elif PER_SAMPLE:
        own = row + tl.where(exists, samples, 0) * width
    else:
        own = row + tl.zeros_like(samples)
    index = tl.load(row + ROUND).to(tl.int32)
    newest = index % DEPTH * NODES

    anchor = tl.load(x + offsets, inside).to(tl.float32)
    first = tl.load(own + FROM_INPUT) * anchor
    first += tl.load(own + FROM_OUTPUT) * tl.load(output + offsets, inside).to(tl.float32)
    if DEPTH > 1:
        tl.store(history + newest * plane + offsets, first, inside)
    for node in range(1, NODES):
        numbers, place = own + node * node_stride, node * plane + offsets
        value = tl.load(numbers + FROM_INPUT) * tl.load(x + place, inside).to(tl.float32)
        value += tl.load(numbers + FROM_OUTPUT) * tl.load(output + place, inside).to(tl.float32)
        tl.store(history + newest * plane + place, value, inside)
    if NODES > 1:
        tl.debug_barrier()  # the sums below read what was just stored

    for node in range(NODES):
        numbers = own + node * node_stride
        total = tl.load(numbers + CARRY) * anchor + tl.load(numbers + WEIGHTS + newest) * first
        # Masks in place of branches, so that several loads are in flight at once.
        for term in tl.range(DEPTH * NODES, loop_unroll_factor=4):
            readers = tl.where((term != newest) & (term // NODES <= index), count, 0)
            older = tl.load(history + term * plane + offsets, inside & (samples < readers), other=0.0)
            total += tl.load(numbers + WEIGHTS + term) * older
        if NOISY:
            spread = tl.load(numbers + NOISE)
            if tl.max(spread) > 0:
                key = tl.load(keys + samples, exists).to(tl.uint64, bitcast=True)
                total += spread * _normal(_split(key, index), elements)
        tl.store(result + node * plane + offsets, total, inside)
        if CAST:
            tl.store(cast + node * plane + offsets, total.to(cast.dtype.element_ty), inside)


def advance(
    x: Tensor,
    output: Tensor,
    history: Tensor,
    row: Tensor,
    keys: Tensor | None,
    result: Tensor,
    cast: Tensor | None = None,
    band: Tensor | None = None,
) -> None:
    """Write the next inputs to `result`, which may be `x`, and a copy in another dtype to `cast`."""
    depth, nodes, count, size = history.shape
    elements = min(TILE, triton.next_power_of_2(size))
    samples = TILE // elements
    with torch.cuda.device_of(history):
        advance_kernel[(triton.cdiv(count, samples) * triton.cdiv(size, elements),)](
            x.contiguous(),
            output.contiguous(),
            history,
            row.contiguous(),
            row if keys is None else keys,
            row if band is None else band,
            result,
            result if cast is None else cast,
            count,
            size,
            row[0].numel(),
            NODES=nodes,
            DEPTH=depth,
            PER_SAMPLE=row.shape[1] > 1,
            PER_BAND=band is not None,
            NOISY=keys is not None,
            CAST=cast is not None,
            SAMPLES=samples,
            ELEMENTS=elements,
        )
