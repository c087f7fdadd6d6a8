"""A run that follows some of a teacher's trajectories while its weights are being fitted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.regression import FOLDS, grams_of
from diffsamp.calibration.teacher import Teacher
from diffsamp.engine import State, step
from diffsamp.engine.binding import tabulate
from diffsamp.engine.driver import Driver
from diffsamp.engine.frame import Frame
from diffsamp.models.base import per_row
from diffsamp.models.modes import evaluating
from diffsamp.plans import DENOISED, Rounds
from diffsamp.plans.bands import Bands
from diffsamp.plans.signature import traits_of
from diffsamp.schedules import NoiseSchedule
from diffsamp.schedules.predictions import to_denoised
from diffsamp.support.devices import HOST

UNSCALED = NoiseSchedule.edm()  # the student's states are data + σ·noise, whatever the model's scale


class Lesson(NamedTuple):
    teacher: Teacher
    rows: Tensor  # of its trajectories


def starts_of(lesson: Lesson, levels: Tensor) -> Tensor:
    """(node, trajectory, ...), of a run from noise."""
    schedule, noise = lesson.teacher.model.schedule, lesson.teacher.noise[lesson.rows]
    return torch.stack(
        [scale * noise for scale in (schedule.start_scale(levels) / schedule.alpha(levels)).float()]
    )


class Student:
    """Each fold is a state of its own, and moves by weights that were fitted without it.

    Tensors that it takes and gives are (node, trajectory, ...), in the order of the lesson's rows.
    """

    def __init__(
        self,
        lesson: Lesson,
        bands: Bands | None,
        start: Tensor,
        tap: int | None,
        folds: int = FOLDS,
        driver: Driver | None = None,
    ):
        self.teacher, self.rows = teacher, rows = lesson
        self._basis = None if bands is None else bands.on(teacher.shape).transform(HOST, torch.float32)
        self._frame = Frame(teacher.shape, len(start), self._basis, torch.float32)
        self._members = [torch.arange(math.prod(teacher.shape))]
        if bands is not None and self._basis is not None:
            sizes = self._basis.band.bincount(minlength=bands.count).tolist()
            self._members = list(self._basis.band.argsort(stable=True).split(sizes))
        self._folds = [slice(fold, None, folds) for fold in range(min(folds, len(rows)))]
        self._states = [State(x) for x in self._entered(start)]
        self._call = (driver or teacher.driver).tapped(tap).caller(teacher.conditioning(rows), len(rows))
        self._outputs: list[Tensor] = []

    def _entered(self, values: Tensor) -> list[Tensor]:
        return [self._frame.enter(values[:, fold].flatten(0, 1)) for fold in self._folds]

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """From each fold's (·, trajectory, ...)."""
        whole = parts[0].new_empty(len(parts[0]), len(self.rows), *parts[0].shape[2:])
        for fold, part in zip(self._folds, parts, strict=True):
            whole[:, fold] = part
        return whole

    def inputs(self) -> Tensor:
        frame = self._frame
        return self._joined(
            [frame.leave(x, torch.float32).unflatten(0, (frame.nodes, -1)) for x, _ in self._states]
        )

    def ask(self, levels: Tensor) -> Tensor:
        """Call the model where the student is. Gives its features, (row, ·), of which there may be none."""
        model, device, states = self.teacher.model, self.teacher.device, self.inputs().flatten(0, 1)
        sigma = per_row(levels.repeat_interleave(len(self.rows)), states)
        alpha = model.schedule.alpha(sigma)
        x, time = states.mul_(alpha.float()), model.schedule.seen_time(sigma.flatten()).float()
        with evaluating(model.sources()):
            answer = self._call(x.to(device, copy=True), time.to(device)).cpu().reshape(len(x), -1)
        output, features = answer[:, : x[0].numel()].view_as(x), answer[:, x[0].numel() :]
        denoised = torch.empty_like(x)
        for part in torch.arange(len(x)).chunk(len(self._folds)):  # in float64, which needs room
            denoised[part] = to_denoised(
                model.prediction, x[part], output[part], sigma[part], alpha[part]
            ).float()
        self.tell(denoised.unflatten(0, (len(levels), -1)))
        return features

    def tell(self, denoised: Tensor) -> None:
        self._outputs = self._entered(denoised)

    def grams(self, targets: Tensor, jitter: Tensor) -> Tensor:
        """Of the first node's state, the outputs from the newest on, and `targets`."""
        by_node, parts = self._frame.by_node, []
        for fold, (x, history), output in zip(self._folds, self._states, self._outputs, strict=True):
            wanted = targets[:, fold].reshape(len(targets), -1, math.prod(self.teacher.shape))
            columns = [by_node(x)[0], *(node for each in (output, *history) for node in by_node(each))]
            columns += list(wanted if self._basis is None else self._basis.forward(wanted))
            parts.append(grams_of(columns, self._members, jitter)[None])
        return self._joined(parts)[0]

    def advance(self, weights: Tensor, depth: int) -> None:
        """By each fold's own `weights`, as `regress` gives them."""
        nodes = self._frame.nodes
        padded = F.pad(weights, (0, 1 + depth * nodes - weights.shape[-1], 0, nodes - weights.shape[-2]))
        carry, rest = padded[..., 0], padded[..., 1:].unflatten(-1, (depth, nodes))
        ones = torch.ones_like(carry)  # in the student's units, a step does not depend on its levels
        numbers = tabulate(
            Rounds(ones, ones, carry, rest, 0 * ones), ones[:, 0, 0], DENOISED, UNSCALED, "sample"
        )
        for fold, own in enumerate(numbers.float()[: len(self._folds)]):
            self._states[fold] = step(self._frame.row(own), self._states[fold], self._outputs.pop(0))

    def shift(self, change: Tensor) -> None:
        moves = zip(self._states, self._entered(change), strict=True)
        self._states = [State(x + move, history) for (x, history), move in moves]

    def residuals(self) -> Tensor:
        """(trajectory, element): its final samples, less the teacher's."""
        samples = self.teacher.model.decode(self.inputs()[0])
        return (samples - self.teacher.samples[self.rows]).reshape(len(self.rows), -1)

    def traits(self) -> Tensor:
        return torch.cat([traits_of(self._frame.trail(state)) for state in self._states])
