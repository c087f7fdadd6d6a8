"""Each Triton kernel against its pure twin."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import diffsamp as ds
from diffsamp.engine import Row, State, step, sweep
from diffsamp.support.devices import default_device
from diffsamp.support.seeds import sample_keys
from diffsamp_kernels import layout
from diffsamp_kernels.random import normal, split

# Collected here too, so that each compiled mixture kernel is compared with the definition.
from test_mixture import estimate, test_mixture_equals_its_definition  # noqa: F401

pytestmark = pytest.mark.device


@pytest.fixture
def kernels():
    return lambda name: pytest.importorskip(f"diffsamp_kernels.{name}_triton")


def on_device(*trees):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.contiguous().to(default_device()), trees)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("depth", "nodes", "count", "size", "variants", "index"),
    [
        (1, 1, 1, 1, 1, 0),
        (4, 1, 3, 1031, 3, 9),
        (3, 1, 700, 3, 700, 1),
        (2, 3, 2, 17, 1, 3),
        (2, 2, 3, 50, 7, 2),
    ],
)
def test_the_round_kernel_is_step(kernels, depth, nodes, count, size, variants, index, dtype):
    x, output = ds.randn((2, nodes, count, size), 0)
    output, keys = output.to(dtype), sample_keys(0, range(count))
    numbers = ds.randn((nodes, variants, layout.WEIGHTS + depth * nodes), 1)
    numbers[..., layout.ROUND] = index
    numbers[..., layout.NOISE].abs_()
    band = None if variants in (1, count) else torch.arange(size).int() % variants
    ring = ds.randn((depth, nodes, count, size), 2)
    ring[index + 1 :] = torch.nan  # slots that no round has filled must not be read

    def apart(values):
        """Each number as a group of its own, (sample·element, node, ·)."""
        return values.expand(nodes, count, size, -1).flatten(1, 2).transpose(0, 1)

    columns = apart(numbers[:, :, None] if band is None else numbers[:, None, band])
    row = Row(*Row.of(columns.split([1] * layout.WEIGHTS + [nodes] * depth, 2))[:-1], mixes=True)
    history = tuple(apart(ring[(index - age) % depth, ..., None]) for age in range(1, min(depth, index + 1)))
    noise = apart(normal(split(keys, index), size)[..., None])
    expected = step(row, State(apart(x[..., None]), history), apart(output.float()[..., None]), noise)

    x, output, ring, numbers, keys, band, copy = on_device(
        x, output, ring, numbers, keys, band, torch.empty_like(output)
    )
    kernels("advance").advance(x, output, ring, numbers, keys, band, copy)
    torch.testing.assert_close(apart(x.cpu()[..., None]), expected.x, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(apart(copy.cpu()[..., None]), expected.x.to(dtype))
    for age, stored in enumerate(expected.history):
        torch.testing.assert_close(apart(ring.cpu()[(index - age) % depth, ..., None]), stored)


def random_window(depth, width, count, size, variants, schedules, rounds=9):
    """Samples at every stage, from unstarted to finished. One sample's last output will be NaN."""
    table = 0.4 * ds.randn((rounds, variants, layout.WEIGHTS + depth), 0)
    table[..., layout.SIGMA].abs_().add_(0.1)
    table[..., layout.NOISE].clamp_(min=0)
    guide = ds.randn((rounds, schedules, layout.GUIDE_COLUMNS), 1).abs() + 0.1
    guide[..., layout.LEAST_GAIN] *= -0.2
    guide[..., layout.LIMIT] *= 2
    usable = (torch.arange(count) + 2) % (width + 1)
    shift = (usable - torch.arange(count) % 2).clamp(min=0)
    cursor = torch.stack([(shift + 2 * torch.arange(count) % rounds).clamp(max=rounds), shift, usable])
    x, seen_x, seen_output, output = ds.randn((4, width, count, size), 2)
    output[-1, 0, 0] = torch.nan
    swept, history = (ds.randn((width + extra, count, size), 3 + extra) for extra in (1, depth - 1))
    time, gain = torch.zeros(2, width, count)
    return layout.Window(
        table, guide, cursor, x, time, seen_x, seen_output, gain, swept, history, time.long()
    ), output


@pytest.mark.parametrize(
    ("depth", "width", "count", "size", "variants", "schedules"),
    [
        (1, 2, 1, 1, 1, 1),
        (8, 4, 3, 1031, 3, 3),
        (3, 5, 140, 3, 140, 140),
        (2, 3, 6, 17, 1, 1),
        (4, 3, 5, 50, 7, 1),
    ],
)
def test_the_sweep_kernels_are_their_twins(kernels, depth, width, count, size, variants, schedules):
    window, output = random_window(depth, width, count, size, variants, schedules)
    band = None if variants == schedules else torch.arange(size).int() % variants
    keys = sample_keys(0, range(count))

    def swept(form, window, output, keys, band):
        return form.slide(form.settle(form.scan(form.measure_gains(window, output), output, keys, band)))

    fused = swept(kernels("sweep"), *on_device(window, output, keys, band))
    expected = swept(sweep, window, output, keys, band)
    torch.testing.assert_close(fused, expected, atol=1e-4, rtol=1e-4, equal_nan=True, check_device=False)
    assert expected.verdict[-1, 0] == layout.BROKEN
