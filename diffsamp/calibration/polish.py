"""Backpropagates the final samples' error to a fitted plan's weights.

Regression treats all that a round misses alike, though later rounds magnify some of it and redo the rest.
Only gradients tell which.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.calibration.coordinates import HeadCoordinates, TableCoordinates
from diffsamp.calibration.descent import Descent
from diffsamp.calibration.fitting import Fit, errors_of, table_plan
from diffsamp.calibration.student import Lesson, Student, starts_of
from diffsamp.engine.driver import Driver
from diffsamp.models.base import Model
from diffsamp.models.conditioning import placed
from diffsamp.models.modes import evaluating
from diffsamp.support.devices import default_device, free_bytes
from diffsamp.support.seeds import randn

WITH_BACKWARD = 3  # evaluations that a call and its backward pass count as
FEWEST_RUNS, MOST_RUNS = 100, 20_000
RATE = 0.06  # the first steps change a state by this share of what its regression missed
DIVERGED = 2  # times the unpolished error; then it goes back to the last good weights, and slows down
HELD_OUT = 0.2  # of the trajectories
KEPT_BYTES = 15_000  # of activations, for each element of an input; measured on a float32 UNet


class Polished(NamedTuple):
    spent: int  # evaluations, in each lesson
    fit: Fit  # its residuals are those of the held-out trajectories, which are each lesson's first
    before: Tensor  # their errors with the weights as they were


def gives_gradients(model: Model, shape: tuple[int, ...]) -> bool:
    """Costs one call with its backward pass."""
    model, device = model.unclipped().for_rows(torch.arange(1)), model.device or default_device()
    level = torch.tensor([model.schedule.middle])
    call = Driver(model, 1, graph=False).caller(placed(model.conditioning, device), 1)
    x = randn((1, *shape), 0).to(device).requires_grad_()
    try:
        with torch.enable_grad(), evaluating(model.sources()):
            output = call(x.clone(), model.schedule.seen_time(level).float().to(device))
            return bool(torch.autograd.grad(output.sum(), x)[0].isfinite().all())
    except RuntimeError:  # which is how PyTorch says that an operation has no gradient
        return False


def _driver(lesson: Lesson, evaluations: int) -> Driver:
    """It recomputes activations, unless those of a whole run fit in memory."""
    teacher = lesson.teacher
    each = KEPT_BYTES * math.prod(teacher.shape) * teacher.model.rows_per_sample
    affordable, most = free_bytes(teacher.device) // (2 * each), teacher.driver.most_rows
    if len(lesson.rows) * evaluations <= min(affordable, most):
        return teacher.driver
    return Driver(teacher.model, max(1, min(most, affordable)), graph=False, differentiable=True)


class Weights(NamedTuple):
    table: Tensor
    heads: tuple[Tensor, Tensor]  # their weights and bias


def _run(lesson: Lesson, fit: Fit, weights: Weights) -> Student:
    plan, heads, (teacher, rows) = fit.plan, fit.heads, lesson
    driver = _driver(lesson, plan.evaluations) if weights.table.requires_grad else None
    tap = None if heads is None else heads.layer
    student = Student(lesson, plan.bands, starts_of(lesson, plan.sigmas[0]), tap, 1, driver)
    free, later = int(fit.mean is not None), torch.zeros(())
    for index, numbers in enumerate(weights.table):
        if index < free and fit.mean is not None:
            student.tell(fit.mean.expand(plan.processors, len(rows), *teacher.shape))
        else:
            features = student.ask(plan.sigmas[index])
        student.advance(numbers[None], plan.depth)
        if heads is not None and index >= free:
            own, bias = (part[index - free] for part in weights.heads)
            now, after = heads.readout(own, bias, features).unbind(1)
            change = (now + later) / float(teacher.model.schedule.alpha(plan.sigmas[index + 1, 0]))
            student.shift(change.view(1, len(rows), *teacher.shape))
            later = after
    return student


def _descended(
    lessons: Sequence[Lesson], fit: Fit, batches: Sequence[Tensor], progress: bool
) -> tuple[Weights, Weights]:
    """The weights before and after."""
    table, heads = TableCoordinates(fit), HeadCoordinates(fit)
    places = [table.origin.clone(), heads.origin.clone()]
    rate = RATE / fit.plan.processors  # the weights on a round's nodes cancel, and magnify any change
    # Heads have too many columns to learn their correlations from a few gradients.
    descents = [
        Descent(own.origin, len(batches), rate * own.states**0.5, own is table) for own in (table, heads)
    ]

    def weights() -> Weights:
        return Weights(table(places[0]), heads(places[1]))

    first, sound, usual = weights(), places, fit.errors.view(len(lessons), -1).clamp(min=1e-12)
    for chosen in tqdm(batches, "Polishing", unit="step", leave=False, disable=not progress):
        places, found, ratios = [place.detach().requires_grad_() for place in places], [], []
        for (teacher, rows), unpolished in zip(lessons, usual, strict=True):
            with torch.enable_grad():
                errors = errors_of([_run(Lesson(teacher, rows[chosen]), fit, weights()).residuals()])
                # Roots, so that the few samples which change mode do not take over.
                loss = errors.clamp(min=1e-12).sqrt().mean()
                found.append(torch.autograd.grad(loss, places, materialize_grads=True))
            ratios.append(errors / unpolished[chosen])
        if not (ratio := torch.cat(ratios).median()) < DIVERGED:
            places = sound
            for descent in descents:
                descent.slow_down()
            continue
        sound = places if ratio < 1 else sound
        gradients = (torch.stack(each).sum(0) for each in zip(*found, strict=True))
        places = [
            place.detach() + descent.move(gradient)
            for place, descent, gradient in zip(places, descents, gradients, strict=True)
        ]
    return first, weights()


@torch.no_grad()
def polish(lessons: Sequence[Lesson], fit: Fit, evaluations: int, progress: bool) -> Polished:
    """Descends on the trajectories that are not held out, with up to that many evaluations in each lesson."""
    held = max(2, int(HELD_OUT * len(lessons[0].rows)))
    run = fit.plan.processors * (fit.plan.rounds - (fit.mean is not None))
    runs = min(MOST_RUNS, (evaluations // run - 2 * held) // WITH_BACKWARD)
    batch, count = max(2, round(math.sqrt(runs / len(lessons)) / 3)), len(lessons[0].rows) - held
    generator = torch.Generator().manual_seed(0)
    order = held + torch.cat([torch.randperm(count, generator=generator) for _ in range(runs // count + 1)])
    first, last = _descended(lessons, fit, order.split(batch)[: runs // batch], progress)

    tests = [Lesson(teacher, rows[:held]) for teacher, rows in lessons]
    before, after = ([_run(test, fit, weights) for test in tests] for weights in (first, last))
    # The held-out runs are too few to tell the traits' spread.
    old, new = (torch.cat([student.traits() for student in each]).mean(0) for each in (before, after))
    polished = fit._replace(
        plan=table_plan(fit.plan.sigmas, last.table.numpy(), fit.plan.bands),
        residuals=[student.residuals() for student in after],
        traits=None if fit.traits is None else fit.traits + new - old,
        heads=fit.heads and replace(fit.heads, weights=last.heads[0], bias=last.heads[1]),
    )
    spent = run * (WITH_BACKWARD * (runs - runs % batch) + 2 * held)
    return Polished(spent, polished, errors_of([student.residuals() for student in before]))
