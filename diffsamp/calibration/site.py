"""Finds a network's last layer, and where each of its outputs ends up in a sample."""

import math
from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffsamp.calibration.teacher import Teacher
from diffsamp.models.conditioning import select
from diffsamp.models.last_layer import channels_first, layers_of
from diffsamp.models.network import Network
from diffsamp.plans.refinement import Readout

MOST_FEATURES = 1280  # at one position; the fit's time grows with the cube of this
EXAMPLES_A_FEATURE = 24  # that a window of positions needs
BASE = 16  # of the digits that probes send through the network's end; bf16 tells this many apart
MOST_PROBES = 12


class Site(NamedTuple):
    layer: int
    readout: Readout
    outputs: int  # at each position
    window: tuple[int, ...]

    def patches(self, features: Tensor) -> Tensor:
        """(sample, position, feature), in the order of a head's weights."""
        values = features.reshape(-1, *self.readout.features)
        values = F.pad(values, [size // 2 for size in reversed(self.window) for _ in range(2)])
        for axis, size in enumerate(self.window):
            values = values.unfold(2 + axis, size, 1)
        return values.movedim(1, 1 + len(self.window)).flatten(1, len(self.window)).flatten(2)


class Unfit(Exception):
    """Why a layer cannot carry heads."""


class Prober:
    """Calls the network on one sample, and counts the calls."""

    def __init__(self, teacher: Teacher):
        self._model, self._x, self.calls = teacher.model.unclipped(), teacher.noise[:1].to(teacher.device), 0

    def __call__(self) -> Tensor:
        self.calls += 1
        conditioning = select(self._model.conditioning, slice(1))
        return (
            self._model.denoise(self._x, self._model.schedule.middle, conditioning).flatten().cpu().double()
        )

    def with_output(self, layer: nn.Module, values: Tensor) -> Tensor:
        with layer.register_forward_hook(lambda module, inputs, output: values.to(output).expand_as(output)):
            return self()


def find_site(teacher: Teacher, name: str | None) -> tuple[Site | None, int]:
    """The layer of that name, or else the last to run if heads suit it; and the model calls spent."""
    model, probe = teacher.model, Prober(teacher)
    assert isinstance(model, Network)
    layers = layers_of(model.fn)
    named = [place for place, (own, _) in enumerate(layers) if f".{own}".endswith(f".{name}")]
    if name is not None and len(named) != 1:
        raise ValueError(
            f"heads must name one linear or convolutional layer of a network; {len(named)} are {name!r}"
        )
    ran: list[tuple[int, torch.Size, torch.Size]] = []
    with ExitStack() as hooks:
        for place, (_, layer) in enumerate(layers):

            def note(
                module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor, place: int = place
            ) -> None:
                if inputs:
                    ran.append((place, inputs[0].shape, output.shape))

            hooks.enter_context(layer.register_forward_hook(note))
        probe()
    chosen = named[0] if name is not None else ran[-1][0] if ran else None
    own = [call for call in ran if call[0] == chosen]
    try:
        if len(own) != 1 or own[0][1][0] != model.rows_per_sample:
            raise Unfit("it does not run once a call, on a row for each sample")
        return _site(*own[0], layers[own[0][0]][1], probe, teacher.count), probe.calls
    except Unfit as reason:
        if name is not None:
            raise ValueError(f"the layer {name!r} cannot carry heads: {reason}") from None
        return None, probe.calls


def _site(
    place: int, given: torch.Size, made: torch.Size, layer: nn.Module, probe: Prober, count: int
) -> Site:
    features = tuple(channels_first(layer, torch.empty(given, device="meta")).shape[1:])
    positions, numbers = features[1:], torch.arange(math.prod(made[1:])).view(1, *made[1:])
    cells = channels_first(layer, numbers)[0]
    # A transposed convolution gives each position a block of outputs.
    for axis, length in reversed(list(enumerate(positions, 1))):
        if cells.shape[axis] % length:
            raise Unfit("its outputs do not line up with its inputs")
        cells = cells.unflatten(axis, (length, -1)).movedim(axis + 1, 0).flatten(0, 1)
    windows = [] if isinstance(layer, nn.Linear) else [5, 3] if len(positions) == 1 else [3]
    most = min(MOST_FEATURES, count * math.prod(positions) // EXAMPLES_A_FEATURE)
    width = next((n for n in windows if features[0] * n ** len(positions) <= most), 1)
    if features[0] > MOST_FEATURES or numbers.numel() > BASE ** (MOST_PROBES - 4):
        raise Unfit(f"it is too large; it may have {MOST_FEATURES:,} inputs")
    index = cells.flatten().argsort()[_sources(layer, numbers, probe)]
    # Outputs that no sample shows, such as a learned variance, need no head.
    used, output = (index // math.prod(positions)).unique(return_inverse=True)
    if len(used) > MOST_FEATURES:
        raise Unfit(f"it is too large; it may have {MOST_FEATURES:,} outputs")
    index = output * math.prod(positions) + index % math.prod(positions)
    return Site(place, Readout(features, index), len(used), (width,) * len(positions))


def _sources(layer: nn.Module, numbers: Tensor, probe: Prober) -> Tensor:
    """Which of the layer's outputs each element of a sample is, read from the digits of their `numbers`."""
    zero = probe.with_output(layer, 0 * numbers)
    unit = (probe.with_output(layer, torch.full_like(numbers, BASE)) - zero) / BASE
    found, power = torch.zeros_like(zero), 1
    while power < numbers.numel():
        found += power * ((probe.with_output(layer, numbers // power % BASE) - zero) / unit).round()
        power *= BASE
    test = torch.randn(numbers.shape, generator=torch.Generator().manual_seed(0))
    if ((found >= 0) & (found < numbers.numel())).all() and len(found.unique()) == len(found):
        seen = (probe.with_output(layer, test) - zero) / unit
        if (seen - test.flatten()[found.long()]).abs().max() < 0.1:
            return found.long()
    raise Unfit("the prediction is not its outputs, rearranged and scaled")
