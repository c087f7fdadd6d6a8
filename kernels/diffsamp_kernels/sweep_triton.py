"""A sweep as five Triton kernels. Each function here has the meaning of its twin in `diffsamp.engine.sweep`.

They work in place, and read each sample's position from the device, so one graph serves every sweep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffsamp_kernels import layout
from diffsamp_kernels.layout import Window
from diffsamp_kernels.tiles_triton import cut, own_tile, round_noise

TIME = tl.constexpr(layout.TIME)
SIGMA = tl.constexpr(layout.SIGMA)
FROM_INPUT = tl.constexpr(layout.FROM_INPUT)
FROM_OUTPUT = tl.constexpr(layout.FROM_OUTPUT)
CARRY = tl.constexpr(layout.CARRY)
NOISE = tl.constexpr(layout.NOISE)
WEIGHTS = tl.constexpr(layout.WEIGHTS)
ALPHA = tl.constexpr(layout.ALPHA)
DATA_FROM_INPUT = tl.constexpr(layout.DATA_FROM_INPUT)
DATA_FROM_OUTPUT = tl.constexpr(layout.DATA_FROM_OUTPUT)
LEAST_GAIN = tl.constexpr(layout.LEAST_GAIN)
MOST_GAIN = tl.constexpr(layout.MOST_GAIN)
USUAL_GAIN = tl.constexpr(layout.USUAL_GAIN)
LIMIT = tl.constexpr(layout.LIMIT)
GUIDE_COLUMNS = tl.constexpr(layout.GUIDE_COLUMNS)
POSITION = tl.constexpr(layout.POSITION)
SHIFT = tl.constexpr(layout.SHIFT)
USABLE = tl.constexpr(layout.USABLE)
BROKEN = tl.constexpr(layout.BROKEN)
MOVED = tl.constexpr(layout.MOVED)
STILL = tl.constexpr(layout.STILL)

TILE = 1024
SCAN_TILE = 128  # one number a thread, since each walks the whole window by itself
SCAN_STAGES = 4  # nodes whose loads are in flight


@triton.jit
def _entry(
    table: tl.tensor,
    index: tl.tensor,
    samples: tl.tensor,
    rounds: tl.tensor,
    schedules: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Where each sample's numbers for round `index` start. Nodes past the end repeat the last round."""
    return table + (tl.minimum(index, rounds - 1) * schedules + tl.minimum(samples, schedules - 1)) * columns


@triton.jit
def _is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < float("inf")


@triton.jit
def gain_kernel(
    output: tl.tensor,
    guide: tl.tensor,
    cursor: tl.tensor,
    x: tl.tensor,
    seen_x: tl.tensor,
    seen_output: tl.tensor,
    gain: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    rounds: tl.tensor,
    schedules: tl.tensor,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples, _ = own_tile(1, SAMPLES, 1)
    node, exists = tl.program_id(1).to(tl.int64), samples < count
    position = tl.load(cursor + POSITION * count + samples, exists, other=0)
    before = node + tl.load(cursor + SHIFT * count + samples, exists, other=0)
    known = before < tl.load(cursor + USABLE * count + samples, exists, other=0)
    along = tl.zeros((SAMPLES, ELEMENTS), tl.float32)
    square = tl.zeros((SAMPLES, ELEMENTS), tl.float32)
    for first in range(0, size, ELEMENTS):
        elements = first + tl.arange(0, ELEMENTS)[None, :]
        inside = known & (elements < size)
        now, then = (node * count + samples) * size + elements, (before * count + samples) * size + elements
        change = tl.load(x + now, inside, other=0.0) - tl.load(seen_x + then, inside, other=0.0)
        answer = tl.load(output + now, inside, other=0.0).to(tl.float32)
        along += change * (answer - tl.load(seen_output + then, inside, other=0.0))
        square += change * change
    length = tl.sum(square, 1, keep_dims=True)
    secant = tl.sum(along, 1, keep_dims=True) / tl.where(length > 0, length, 1.0)
    own = _entry(guide, position + node, samples, rounds, schedules, GUIDE_COLUMNS)
    bounded = tl.minimum(tl.maximum(secant, tl.load(own + LEAST_GAIN)), tl.load(own + MOST_GAIN))
    found = tl.where((length > 0) & _is_finite(secant), bounded, tl.load(own + USUAL_GAIN))
    tl.store(gain + node * count + samples, found, exists)


@triton.jit
def scan_kernel(
    output: tl.tensor,
    keys: tl.tensor,
    band: tl.tensor,
    table: tl.tensor,
    cursor: tl.tensor,
    x: tl.tensor,
    seen_x: tl.tensor,
    seen_output: tl.tensor,
    gain: tl.tensor,
    swept: tl.tensor,
    history: tl.tensor,
    nodes: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    rounds: tl.tensor,
    variants: tl.tensor,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples, elements = own_tile(size, SAMPLES, ELEMENTS)
    exists = samples < count
    inside = exists & (elements < size)
    offsets = samples * size + elements
    plane = tl.cast(count, tl.int64) * size
    position = tl.load(cursor + POSITION * count + samples, exists, other=0)
    shift = tl.load(cursor + SHIFT * count + samples, exists, other=0)
    variant = samples if band is None else tl.load(band + elements, elements < size, other=0)
    state = tl.load(x + offsets, inside, other=0.0)

    # The stored outputs stay in registers, newest first. The first entry only holds a place.
    terms = (state,)  # type: tuple[tl.tensor, ...]
    for age in tl.static_range(1, DEPTH):
        terms += (tl.load(history + (shift + DEPTH - 1 - age) * plane + offsets, inside, other=0.0),)
    tl.debug_barrier()
    for age in tl.static_range(1, DEPTH):
        tl.store(history + (DEPTH - 1 - age) * plane + offsets, terms[age], inside)
    tl.store(swept + offsets, state, inside)

    for node in tl.range(nodes, num_stages=STAGES):
        own, place = (
            _entry(table, position + node, variant, rounds, variants, WEIGHTS + DEPTH),
            node * plane + offsets,
        )
        seen = tl.load(x + place, inside, other=0.0)
        answer = tl.load(output + place, inside, other=0.0).to(tl.float32)
        corrected = answer + tl.load(gain + node * count + samples, exists, other=0.0) * (state - seen)
        stored = tl.load(own + FROM_INPUT) * state + tl.load(own + FROM_OUTPUT) * corrected
        state = tl.load(own + CARRY) * state + tl.load(own + WEIGHTS) * stored
        older = (stored,)  # type: tuple[tl.tensor, ...]
        for age in tl.static_range(1, DEPTH):
            state += tl.load(own + WEIGHTS + age) * terms[age]
            older += (stored if age == 1 else terms[age - 1],)
        terms = older
        if keys is not None:
            spread = tl.load(own + NOISE)
            if tl.max(spread) > 0:
                state += spread * round_noise(tl.load(keys + samples, exists), position + node, elements)
        tl.store(seen_x + place, seen, inside)
        tl.store(seen_output + place, answer, inside)
        if DEPTH > 1:
            tl.store(history + (DEPTH - 1) * plane + place, stored, inside)
        tl.store(swept + plane + place, state, inside)


@triton.jit
def judge_kernel(
    guide: tl.tensor,
    cursor: tl.tensor,
    seen_x: tl.tensor,
    swept: tl.tensor,
    verdict: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    rounds: tl.tensor,
    schedules: tl.tensor,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples, _ = own_tile(1, SAMPLES, 1)
    node, exists = tl.program_id(1).to(tl.int64), samples < count
    plane = tl.cast(count, tl.int64) * size
    square = tl.zeros((SAMPLES, ELEMENTS), tl.float32)
    total = tl.zeros((SAMPLES, ELEMENTS), tl.float32)
    for first in range(0, size, ELEMENTS):
        elements = first + tl.arange(0, ELEMENTS)[None, :]
        inside, place = exists & (elements < size), node * plane + samples * size + elements
        moved = tl.load(swept + place, inside, other=0.0) - tl.load(seen_x + place, inside, other=0.0)
        square += moved * moved
        total += tl.load(swept + plane + place, inside, other=0.0)
    position = tl.load(cursor + POSITION * count + samples, exists, other=0)
    limit = tl.load(_entry(guide, position + node, samples, rounds, schedules, GUIDE_COLUMNS) + LIMIT)
    found = tl.where(tl.sqrt(tl.sum(square, 1, keep_dims=True) / size) <= limit, STILL, MOVED)
    finite = _is_finite(tl.sum(total, 1, keep_dims=True))
    tl.store(verdict + node * count + samples, tl.where(finite, found, BROKEN), exists)


@triton.jit
def settle_kernel(
    cursor: tl.tensor,
    verdict: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    rounds: tl.tensor,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples, nodes = own_tile(1, SAMPLES, ELEMENTS)
    exists = samples < count
    position = tl.load(cursor + POSITION * count + samples, exists, other=0)
    live = exists & (nodes < width) & (position + nodes < rounds)
    found = tl.load(verdict + nodes * count + samples, live, other=BROKEN)
    shift = tl.min(tl.where(found == STILL, width, nodes), 1, keep_dims=True)
    usable = tl.min(tl.where(found == BROKEN, nodes, width), 1, keep_dims=True)
    tl.store(cursor + POSITION * count + samples, position + shift, exists)
    tl.store(cursor + SHIFT * count + samples, shift, exists)
    tl.store(cursor + USABLE * count + samples, usable, exists)


@triton.jit
def slide_kernel(
    table: tl.tensor,
    guide: tl.tensor,
    cursor: tl.tensor,
    x: tl.tensor,
    time: tl.tensor,
    seen_x: tl.tensor,
    seen_output: tl.tensor,
    gain: tl.tensor,
    swept: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    rounds: tl.tensor,
    schedules: tl.tensor,
    columns: tl.tensor,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples, elements = own_tile(size, SAMPLES, ELEMENTS)
    node, exists = tl.program_id(1).to(tl.int64), samples < count
    inside, offsets = exists & (elements < size), samples * size + elements
    plane = tl.cast(count, tl.int64) * size
    position = tl.load(cursor + POSITION * count + samples, exists, other=0)
    shift = tl.load(cursor + SHIFT * count + samples, exists, other=0)
    usable = tl.load(cursor + USABLE * count + samples, exists, other=0)
    state = tl.load(swept + tl.minimum(node + shift, usable) * plane + offsets, inside, other=0.0)

    entering, end = node + shift > usable, position - shift + usable
    informed, last = entering & (usable > 0), tl.maximum(usable - 1, 0)
    place, wanted = last * plane + offsets, inside & informed
    corrected = tl.load(swept + place, wanted, other=0.0)
    moved = corrected - tl.load(seen_x + place, wanted, other=0.0)
    answer = tl.load(seen_output + place, wanted, other=0.0)
    answer += tl.load(gain + last * count + samples, exists & informed, other=0.0) * moved
    at_last = _entry(guide, position - shift + last, samples, rounds, schedules, GUIDE_COLUMNS)
    data = tl.load(at_last + DATA_FROM_INPUT) * corrected + tl.load(at_last + DATA_FROM_OUTPUT) * answer

    own = _entry(table, position + node, samples, rounds, schedules, columns)
    level = tl.load(_entry(table, end, samples, rounds, schedules, columns) + SIGMA)
    shrink = tl.minimum(tl.load(own + SIGMA) / level, 1.0)
    alpha = tl.load(_entry(guide, position + node, samples, rounds, schedules, GUIDE_COLUMNS) + ALPHA)
    plain = state / tl.load(_entry(guide, end, samples, rounds, schedules, GUIDE_COLUMNS) + ALPHA)
    guess = alpha * (shrink * plain + (1 - shrink) * data)
    tl.store(x + node * plane + offsets, tl.where(entering, guess, state), inside)
    if tl.program_id(0) % tl.cdiv(size, ELEMENTS) == 0:
        tl.store(time + node * count + samples, tl.load(own + TIME), exists)


def _sizes(window: Window) -> tuple[int, int, int, int]:
    """Samples, elements, rounds and schedules."""
    (_, count, size), (rounds, schedules, _) = window.x.shape, window.guide.shape
    return count, size, rounds, schedules


def _by_sample(window: Window, nodes: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and tile of a kernel whose programs each sum over whole samples of one node."""
    _, count, size = window.x.shape
    programs, tile = cut(count, min(size, TILE), TILE)
    return (programs, nodes), tile


def measure_gains(window: Window, output: Tensor) -> Window:
    grid, tile = _by_sample(window, len(output))
    tensors = window.guide, window.cursor, window.x, window.seen_x, window.seen_output, window.gain
    with torch.cuda.device_of(output):
        gain_kernel[grid](output.contiguous(), *tensors, *_sizes(window), **tile)
    return window


def scan(window: Window, output: Tensor, keys: Tensor | None, band: Tensor | None) -> Window:
    (nodes, count, size), (rounds, variants, columns) = output.shape, window.table.shape
    programs, tile = cut(count, size, SCAN_TILE)
    grid, sum_tile = _by_sample(window, nodes)
    with torch.cuda.device_of(output):
        scan_kernel[(programs,)](
            *(output.contiguous(), keys, band, window.table, window.cursor, window.x, window.seen_x),
            *(window.seen_output, window.gain, window.swept, window.history),
            *(nodes, count, size, rounds, variants),
            DEPTH=columns - layout.WEIGHTS,
            STAGES=SCAN_STAGES,
            **tile,
        )
        tensors = window.guide, window.cursor, window.seen_x, window.swept, window.verdict
        judge_kernel[grid](*tensors, *_sizes(window), **sum_tile)
    return window


def settle(window: Window) -> Window:
    width, count = window.verdict.shape
    programs, tile = cut(count, width, max(SCAN_TILE, triton.next_power_of_2(width)))
    with torch.cuda.device_of(window.x):
        settle_kernel[(programs,)](window.cursor, window.verdict, width, count, len(window.table), **tile)
    return window


def slide(window: Window) -> Window:
    width, count, size = window.x.shape
    programs, tile = cut(count, size, TILE)
    # With bands, a round has several rows for its one schedule; all start with the same time and level.
    columns = window.table[0].numel() // window.guide.shape[1]
    with torch.cuda.device_of(window.x):
        slide_kernel[programs, width](
            *(window.table, window.guide, window.cursor, window.x, window.time, window.seen_x),
            *(window.seen_output, window.gain, window.swept, *_sizes(window), columns),
            **tile,
        )
    return window
