"""The engine's `step` as one Triton kernel: conversion, weighted sums, noise and the cast.

It works in place, on a ring of history. All that changes between rounds is read from device memory, so
a CUDA graph of one round serves every round, schedule and seed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffsamp_kernels import layout
from diffsamp_kernels.tiles_triton import cut, own_tile, round_noise

ROUND = tl.constexpr(layout.ROUND)
FROM_INPUT = tl.constexpr(layout.FROM_INPUT)
FROM_OUTPUT = tl.constexpr(layout.FROM_OUTPUT)
CARRY = tl.constexpr(layout.CARRY)
NOISE = tl.constexpr(layout.NOISE)
WEIGHTS = tl.constexpr(layout.WEIGHTS)

TILE = 1024  # elements a program: eight for each thread of four warps


@triton.jit
def advance_kernel(
    x: tl.tensor,
    output: tl.tensor,
    ring: tl.tensor,
    row: tl.tensor,
    keys: tl.tensor,
    band: tl.tensor,
    copy: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    node_stride: tl.tensor,
    NODES: tl.constexpr,
    DEPTH: tl.constexpr,
    PER_SAMPLE: tl.constexpr,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples, elements = own_tile(size, SAMPLES, ELEMENTS)
    exists = samples < count
    inside = exists & (elements < size)
    offsets = samples * size + elements
    plane = tl.cast(count, tl.int64) * size

    width = WEIGHTS + DEPTH * NODES
    if band is not None:
        own = row + tl.load(band + elements, elements < size, other=0) * width
    elif PER_SAMPLE:
        own = row + tl.where(exists, samples, 0) * width
    else:
        own = row + tl.zeros_like(samples)
    index = tl.load(row + ROUND).to(tl.int32)
    newest = ring + index % DEPTH * NODES * plane

    anchor = tl.load(x + offsets, inside)
    first = tl.load(own + FROM_INPUT) * anchor
    first += tl.load(own + FROM_OUTPUT) * tl.load(output + offsets, inside).to(tl.float32)
    if DEPTH > 1:
        tl.store(newest + offsets, first, inside)
    for node in range(1, NODES):
        numbers, place = own + node * node_stride, node * plane + offsets
        value = tl.load(numbers + FROM_INPUT) * tl.load(x + place, inside)
        value += tl.load(numbers + FROM_OUTPUT) * tl.load(output + place, inside).to(tl.float32)
        tl.store(newest + place, value, inside)
    if NODES > 1:
        tl.debug_barrier()  # the sums below read what was just stored

    for node in range(NODES):
        numbers = own + node * node_stride
        total = tl.load(numbers + CARRY) * anchor + tl.load(numbers + WEIGHTS) * first
        # Masks in place of branches, so that several loads are in flight at once.
        for term in tl.range(1, DEPTH * NODES, loop_unroll_factor=4):
            age = term // NODES
            slot = (index + DEPTH - age) % DEPTH * NODES + term % NODES
            readers = tl.where(age <= index, count, 0)
            older = tl.load(ring + slot * plane + offsets, inside & (samples < readers), other=0.0)
            total += tl.load(numbers + WEIGHTS + term) * older
        if keys is not None:
            spread = tl.load(numbers + NOISE)
            if tl.max(spread) > 0:
                total += spread * round_noise(tl.load(keys + samples, exists), index, elements)
        tl.store(x + node * plane + offsets, total, inside)
        if copy is not None:
            tl.store(copy + node * plane + offsets, total.to(copy.dtype.element_ty), inside)


def advance(
    x: Tensor,
    output: Tensor,
    ring: Tensor,
    row: Tensor,
    keys: Tensor | None = None,
    band: Tensor | None = None,
    copy: Tensor | None = None,
) -> None:
    """Move `x`, (P, B, E), on by one round, and write it to `copy` too, in that one's dtype.

    `ring` is (depth, P, B, E), and round n's outputs go to slot n mod depth. `row` is that round of the
    plan's table, (P, 1 or B or band, column), and `band` gives each element's band.
    """
    depth, nodes, count, size = ring.shape
    programs, tile = cut(count, size, TILE)
    _, variants, columns = row.shape
    arguments = x, output.contiguous(), ring, row, keys, band, copy, count, size, variants * columns
    with torch.cuda.device_of(x):
        advance_kernel[(programs,)](*arguments, NODES=nodes, DEPTH=depth, PER_SAMPLE=variants > 1, **tile)
