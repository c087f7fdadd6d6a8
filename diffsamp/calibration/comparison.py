"""The samplers that a new plan is measured beside, and the picture of them all."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from diffsamp.calibration.costs import COMPARED
from diffsamp.calibration.fitting import Fit
from diffsamp.calibration.matching import SchedulerMatch
from diffsamp.calibration.picture import SHOWN, Outcome, draw
from diffsamp.calibration.student import Lesson
from diffsamp.calibration.teacher import FEWEST_TRAJECTORIES, Teacher
from diffsamp.methods import make_plan
from diffsamp.plans import Plan


class Comparison:
    def __init__(self, lessons: Sequence[Lesson], rounds: int):
        self._lessons, self._teacher, self._rounds = lessons, lessons[0].teacher, rounds
        self._outcomes: dict[str, Outcome] = {}
        self.calls = 0  # for a sample, in each lesson

    def _run(
        self, name: str, count: int, solve: Callable[[Teacher, Tensor], Tensor], calls: int
    ) -> list[Tensor]:
        lessons = [Lesson(teacher, rows[:count]) for teacher, rows in self._lessons]
        samples = [solve(*lesson) for lesson in lessons]
        errors = [teacher.errors(own, rows) for (teacher, rows), own in zip(lessons, samples, strict=True)]
        self.calls += len(lessons[0].rows) * calls
        self._outcomes[name] = Outcome(torch.cat(errors), samples[0][:SHOWN].clone())
        return errors

    def run(self, name: str, plan: Plan, count: int) -> list[Tensor]:
        """Its errors on the first `count` trajectories of each lesson."""
        return self._run(name, count, lambda teacher, rows: teacher.solved(plan, rows), plan.rounds)

    def present_sampler(self) -> dict[str, float]:
        """The error of what the user runs today, at as many steps."""
        rounds, runs = self._rounds, {}
        few = max(FEWEST_TRAJECTORIES, int(COMPARED * len(self._lessons[0].rows)))
        # There may be none, or it adds noise, and so has no error to measure.
        with suppress(ValueError, TypeError):
            runs = {
                own: own.match or SchedulerMatch(own.source, own.source.stock_scheduler(), 2)
                for own, _ in self._lessons
            }
        if not runs or runs[self._teacher].calls(rounds) > 2 * rounds:
            ddim = make_plan(self._teacher.model.schedule.for_steps(rounds), "ddim", rounds, grid="time")
            return {"ddim_error": float(torch.cat(self.run("DDIM or Euler", ddim, few)).mean())}

        def solve(teacher: Teacher, rows: Tensor) -> Tensor:
            model, noise = teacher.model.for_rows(rows), teacher.noise[rows]
            return runs[teacher].run(model, noise, rounds, teacher.max_rows, teacher.device, False).samples

        errors = self._run("scheduler", few, solve, runs[self._teacher].calls(rounds))
        return {"scheduler_error": float(torch.cat(errors).mean())}

    def note(self, name: str, fit: Fit, errors: Tensor) -> None:
        shown = self._teacher.samples[: min(SHOWN, len(fit.residuals[0]))]
        self._outcomes[name] = Outcome(errors, shown + fit.residuals[0][:SHOWN].view_as(shown))

    def draw(self, path: str | os.PathLike[str]) -> None:
        outcomes = dict(sorted(self._outcomes.items(), key=lambda pair: float(pair[1].errors.mean())))
        draw(outcomes, self._teacher.samples[:SHOWN], f"{self._rounds} rounds, cross-validated", path)
