"""Fits a plan's weights on a given grid, at the cost of one run of that plan."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffsamp.calibration.aim import STRAIGHT, aimed_state
from diffsamp.calibration.heads import HeadFitter, HeadMoments
from diffsamp.calibration.regression import Moments, folds_of, regress
from diffsamp.calibration.site import Site
from diffsamp.calibration.student import Lesson, Student, starts_of
from diffsamp.methods import make_plan
from diffsamp.plans import DENOISED, TablePlan
from diffsamp.plans.bands import Bands
from diffsamp.plans.refinement import Heads
from diffsamp.schedules import NoiseSchedule

MOST_OUTPUTS = 24  # that one round weighs; older ones are already in the state
JITTER = 3e-4  # of the noise level: about what fp16 or TF32 adds to a network's output
DIGITS = 6


class Fit(NamedTuple):
    plan: TablePlan
    residuals: list[Tensor]  # of each lesson's final samples, made with weights that did not see them
    traits: Tensor | None = None
    heads: Heads | None = None
    mean: Tensor | None = None  # the first output, if the first round is free
    moments: Sequence[Moments] = ()  # of each round
    head_moments: Mapping[int, HeadMoments] = {}

    @property
    def errors(self) -> Tensor:
        return errors_of(self.residuals)


def errors_of(residuals: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.norm(dim=1) / math.sqrt(part.shape[1]) for part in residuals])


def table_plan(sigmas: Tensor, table: np.ndarray, bands: Bands | None) -> TablePlan:
    """From (round, band, node, column), with no more digits than matter."""
    columns = np.char.mod(f"%.{DIGITS}g", table[:, 0] if bands is None else table).astype(float)
    weights = columns[..., 1:].reshape(*columns.shape[:-1], -1, sigmas.shape[1])
    return TablePlan(sigmas, columns[..., 0], weights, DENOISED, bands=bands)


def depth_of(rounds: int, nodes: int) -> int:
    return min(rounds, max(2, MOST_OUTPUTS // nodes))


def _auto_weights(schedule: NoiseSchedule, sigmas: Tensor, index: int, count: int) -> Tensor:
    own = make_plan(schedule, sigmas=sigmas[:, 0]).at(np.array([[index]]))
    return F.pad(torch.cat([own.carry.flatten(), own.weights.flatten()]), (0, count))[:count]


def fit_weights(
    lessons: Sequence[Lesson],
    bands: Bands | None,
    levels: np.ndarray,
    aim: np.ndarray = STRAIGHT,
    *,
    trust: float = 1.0,
    mean: Tensor | None = None,
    site: Site | None = None,
    midway: bool = False,
    foresight: float = 0.0,
) -> Fit:
    """The plan with nodes `levels`, (round, node), fitted to all the lessons at once.

    Round by round, the teachers' next states are regressed on the students' own states and outputs, and the
    model is then evaluated where each student really is. So its errors are a new sample's.

    The best guess of the next state is not always the best input. So before the last round, a sequential plan
    may keep `auto`'s weights, which were tuned on final samples, and take only a share `trust` of the fit.
    With a `mean`, a free round comes first. A run that starts `midway` starts on the teachers' trajectories.

    With `foresight`, each fold moves that share of the way to the weights that saw it. Errors are too high
    without it and as much too low with all of it, so a half foretells a fit to endless trajectories.
    """
    first = lessons[0].teacher
    schedule, free, nodes = first.model.schedule, int(mean is not None), levels.shape[1]
    sigmas = torch.tensor(np.vstack([np.full((free, nodes), first.levels[0]), levels, np.zeros(nodes)]))
    rounds, fold = len(sigmas) - 1, torch.cat([folds_of(len(lesson.rows)) for lesson in lessons])
    depth, moments = depth_of(rounds, nodes), []

    def start(lesson: Lesson) -> Tensor:
        teacher, rows = lesson
        return teacher.state(levels[0, 0], rows)[None] if midway else starts_of(lesson, sigmas[0])

    def wanted(student: Student, index: int) -> Tensor:
        teacher, rows = student.teacher, student.rows
        if index == rounds - 1:
            return teacher.samples[rows][None]
        progress = max(0, index - free) / max(1, rounds - free - 2)
        return torch.stack(
            [aimed_state(teacher, rows, sigma, aim, progress) for sigma in sigmas[index + 1].tolist()]
        )

    students = [Student(lesson, bands, start(lesson), site and site.layer) for lesson in lessons]
    fitter = None if site is None else HeadFitter(site, rounds - free, fold)
    table = np.zeros((rounds, 1 if bands is None else bands.count, nodes, 1 + depth * nodes))

    for index in range(rounds):
        features = []
        for student in students:
            if index < free and mean is not None:
                student.tell(mean.expand(nodes, len(student.rows), *mean.shape))
            else:
                features.append(student.ask(sigmas[index]))
        # Only the noise prediction's rounding grows with σ. The mean's copies must not cancel.
        spread = sigmas[: index + 1].clone()
        spread = spread if first.model.prediction in ("epsilon", "score") else spread.clamp(max=first.scale)
        spread[:free] = first.scale
        jitter = JITTER * torch.cat([spread.new_zeros(1), spread.flip(0)[:depth].flatten()])
        targets = [wanted(student, index) for student in students]
        gram = torch.cat([student.grams(own, jitter) for student, own in zip(students, targets, strict=True)])
        if not gram.isfinite().all():
            return Fit(
                table_plan(sigmas, table, bands),
                [torch.full_like(own[0], torch.inf).reshape(own.shape[1], -1) for own in targets],
            )
        weights, typical = regress(gram, len(jitter), fold)
        moments.append(typical)
        share = 1.0 if index == rounds - 1 else trust
        if share < 1:
            weights = _auto_weights(schedule, sigmas, index, len(jitter)).lerp(weights, share)
        table[index, :, : len(targets[0]), : len(jitter)] = weights[0].numpy()
        for student in students:
            student.advance(weights[1:].lerp(weights[0], foresight), depth)
        if fitter is not None and features:
            missed = torch.cat(
                [own[0] - student.inputs()[0] for student, own in zip(students, targets, strict=True)]
            )
            scale = float(schedule.alpha(sigmas[index + 1, 0]))
            changes = fitter.fit(torch.cat(features), share * missed.reshape(len(missed), -1), scale).view_as(
                missed
            )
            for student, change in zip(
                students, changes.split([len(rows) for _, rows in lessons]), strict=True
            ):
                student.shift(change[None])
    residuals = [student.residuals() for student in students]
    traits = torch.cat([student.traits() for student in students])
    fit = Fit(table_plan(sigmas, table, bands), residuals, traits, mean=mean, moments=moments)
    return fit if fitter is None else fit._replace(heads=fitter.result(), head_moments=fitter.moments)
