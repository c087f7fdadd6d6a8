"""One calibration: from teachers to a plan with its report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffsamp.calibration import aim as aiming
from diffsamp.calibration.comparison import Comparison
from diffsamp.calibration.costs import MOST_REFINED, Costs
from diffsamp.calibration.fitting import Fit, fit_weights
from diffsamp.calibration.heads import SMALL_SAMPLE
from diffsamp.calibration.polish import polish
from diffsamp.calibration.report import interval, is_better, is_clear_gain, is_gain, ratio_of, summary
from diffsamp.calibration.restarts import fit_restarts
from diffsamp.calibration.search import SHORT_RUN, Choice, by_hardness, search
from diffsamp.calibration.site import Site, find_site
from diffsamp.calibration.student import Lesson
from diffsamp.calibration.teacher import FEWEST_TRAJECTORIES, Teacher
from diffsamp.calibration.tying import fitted_for, tied_to
from diffsamp.methods import make_plan
from diffsamp.models.fingerprint import fingerprint
from diffsamp.plans import TablePlan
from diffsamp.plans.refinement import Refinement

FEATURE_BYTES = 2**30  # of one round, in all the trajectories


class Measured(NamedTuple):
    fit: Fit
    errors: Tensor  # of each trajectory, as if the fit had not seen it
    doubt: float = 0.0  # see `interval`


class Course:
    """`teachers` are one model's, at each size and guidance scale that the plan is to serve."""

    def __init__(self, teachers: Sequence[Teacher], costs: Costs, budget: int, trials: int):
        self.teachers, self.costs = teachers, costs
        self._rows = sum(teacher.model.rows_per_sample for teacher in teachers)
        self.spent = sum(teacher.evaluations for teacher in teachers)
        self.spent += costs.probed * teachers[0].model.rows_per_sample
        self._budget, left = budget, ((budget - self.spent) // self._rows - costs.fixed) // costs.markup
        # Where the budget or memory cannot pay for every trajectory, the fit takes fewer.
        most = min(teachers[0].count, max(FEWEST_TRAJECTORIES, costs.in_memory // len(teachers)))
        self.count = min(most, costs.affordable(left, costs.each, trials, len(teachers), 1))
        if self.count < FEWEST_TRAJECTORIES:
            least = self.spent + self._rows * math.ceil(
                costs.fixed + FEWEST_TRAJECTORIES * costs.each * costs.markup
            )
            raise ValueError(
                f"{costs.rounds} rounds on {costs.processors} processors need a budget of at least {least:,} "
                "with this teacher"
            )
        self._searched = max(FEWEST_TRAJECTORIES, costs.searched(self.count * len(teachers)) // len(teachers))
        self._trials = min(trials, int(left - self.count * costs.each) // (self._searched * costs.run))
        self._all = [Lesson(teacher, torch.arange(self.count)) for teacher in teachers]
        largest = np.max([teacher.shape for teacher in teachers], 0).tolist()
        bands = teachers[0].bands
        self._bands = bands and replace(bands, shape=tuple(largest))
        self.comparison = Comparison(self._all, costs.rounds)

    def _fit(self, lessons: Sequence[Lesson], choice: Choice, aim: np.ndarray, **refining: Any) -> Fit:
        self.spent += len(lessons[0].rows) * choice.levels.size * self._rows
        # A trial on a few trajectories is to tell how the fit to all of them would do.
        foresight = (1 - len(lessons[0].rows) / self.count) / 2
        return fit_weights(
            lessons, self._bands, choice.levels, aim, trust=choice.trust, foresight=foresight, **refining
        )

    def _search(
        self, hardest: Sequence[Lesson], usual: Tensor, refining: dict[str, Any], bar: tqdm
    ) -> tuple[Choice, Choice, np.ndarray]:
        """The plain plan's choice, the refined one's, and the aim of both. `usual` are `auto`'s errors."""
        teacher, rounds, nodes = self.teachers[0], self.costs.rounds, self.costs.processors

        def trial(choice: Choice, aim: np.ndarray, refining: dict[str, Any]) -> Fit:
            bar.update()
            return self._fit(hardest, choice, aim, **refining)

        def score(refining: dict[str, Any], choice: Choice) -> float:
            # Roots, so that one sample which changes mode does not choose the grid.
            ratios = trial(choice, aiming.STRAIGHT, refining).errors / usual
            return float(ratios.sqrt().mean().nan_to_num(math.inf))

        aims = self._trials >= 1.5 * aiming.RUNS and rounds > 1
        left = self._trials - aims * aiming.RUNS
        first = left // 2 if refining else left
        plain = best = search(teacher, rounds, nodes, first, partial(score, {}))
        if refining:
            best = search(teacher, rounds, nodes, left - first, partial(score, refining), plain)

        def residuals(aim: np.ndarray) -> Tensor:
            """Each over its usual size, since hard samples were drawn more often."""
            return aiming.comparable(trial(best, aim, refining).residuals) / usual[:, None]

        return plain, best, aiming.best_aim(residuals) if aims and best.trust else aiming.STRAIGHT

    def _site(self, heads: str | bool) -> Site | None:
        teacher, named = self.teachers[0], isinstance(heads, str)
        # On large samples, the later calls of a longer run tell all that a head would.
        useless = self.costs.size > SMALL_SAMPLE and self.costs.rounds > SHORT_RUN
        if self.costs.processors > 1 or (useless and not named):
            return None
        site, calls = find_site(teacher, str(heads) if named else None)
        self.spent += calls * teacher.model.rows_per_sample
        if site is None:
            return None
        held = 4 * math.prod(site.readout.features) * self.count * len(self.teachers)
        stored = 2 * self.costs.rounds * site.outputs * site.readout.features[0] * math.prod(site.window)
        if stored > MOST_REFINED and named:
            raise ValueError(
                f"heads for {self.costs.rounds} rounds of that layer would not fit in a plan's file"
            )
        return site if stored <= MOST_REFINED and (named or held <= FEATURE_BYTES) else None

    def _can_try(self, site: Site | None) -> bool:
        """In a search, heads cost more to fit than large samples gain, and overfit a few small ones."""
        if site is None or self.costs.size > SMALL_SAMPLE:
            return False
        channels, *positions = site.readout.features
        examples = self._searched * len(self.teachers) * math.prod(positions)
        return examples >= channels * math.prod(site.window)

    def _fits(self, heads: str | bool, by_lesson: list[Tensor], progress: bool) -> tuple[Choice, list[Fit]]:
        """The plain plan's choice; and its fit, then any refined one. `by_lesson` are `auto`'s errors."""
        costs = self.costs
        site, mean = (self._site(heads), self.teachers[0].mean) if costs.refines else (None, None)
        hardest = [
            Lesson(own, by_hardness(errors, self._searched))
            for own, errors in zip(self.teachers, by_lesson, strict=True)
        ]
        usual = torch.cat([errors[rows] for (_, rows), errors in zip(hardest, by_lesson, strict=True)])
        title = f"Calibrating {costs.rounds}×{costs.processors}"
        with tqdm(total=self._trials + 1, desc=title, unit="fit", leave=False, disable=not progress) as bar:
            refining = {} if mean is None else {"mean": mean, "site": site if self._can_try(site) else None}
            plain, refined, aim = self._search(hardest, usual.clamp(min=1e-12), refining, bar)
            fits = [self._fit(self._all, plain, aim)]
            if mean is not None:
                fits.append(self._fit(self._all, refined, aim, mean=mean, site=site))
        return plain, fits

    def _polished(self, fit: Fit, progress: bool) -> Measured:
        """The held-out samples are few, so they only scale the cross-validated errors."""
        if self.costs.polishes and fit.errors.isfinite().all():
            spent, found, before = polish(self._all, fit, (self._budget - self.spent) // self._rows, progress)
            self.spent += spent * self._rows
            if found.errors.sqrt().mean() < before.sqrt().mean() and not is_clear_gain(before, found.errors):
                ratio, doubt = ratio_of(found.errors, before)
                return Measured(found, ratio * fit.errors, doubt)
        return Measured(fit, fit.errors)

    @torch.no_grad()
    def plan(self, heads: str | bool, progress: bool) -> TablePlan:
        auto = make_plan(self.teachers[0].model.schedule, "auto", self.costs.rounds)
        assert isinstance(auto, TablePlan)
        by_lesson = self.comparison.run("auto", auto, self.count)
        baseline, (choice, (first, *others)) = torch.cat(by_lesson), self._fits(heads, by_lesson, progress)
        parts: dict[str, Any] = {"restarts": self._restarts(choice)} if self.costs.restarts else {}
        present = self.comparison.present_sampler()
        self.spent += self.comparison.calls * self._rows
        rival = first.errors if is_gain(first.errors, baseline) else baseline
        # One plan is polished. Heads that the polish can move have far more to gain than a table has.
        hopeful = [fit for fit in others if is_better(fit.errors, rival) or (fit.heads and fit.head_moments)]
        refined = self._polished(hopeful[0], progress) if hopeful else None
        plain = Measured(first, first.errors) if hopeful else self._polished(first, progress)
        if is_gain(plain.errors, baseline):
            self.comparison.note("plan", plain.fit, plain.errors)
        else:
            plain = Measured(Fit(auto, []), baseline)
        report = summary(plain.errors, baseline, plain.doubt)
        if refined and is_better(refined.errors, plain.errors) and is_gain(refined.errors, baseline):
            name = "with heads" if refined.fit.heads else "free step"
            self.comparison.note(name, refined.fit, refined.errors)
            report = summary(refined.errors, baseline, refined.doubt)
            report |= {f"plain_{name}": value for name, value in interval(plain.errors).items()}
            parts["refinement"] = self._refinement(refined.fit)
        report |= present | {"evaluations": self.spent} | self._followed
        models = [teacher.source for teacher in self.teachers]
        return tied_to(models, self._shapes, plain.fit.plan, plain.fit.traits, report, **parts)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [teacher.shape for teacher in self.teachers]

    @property
    def _followed(self) -> dict[str, float]:
        return {} if self.costs.match is None else {"match_steps": self.costs.match.steps}

    def _refinement(self, fit: Fit) -> Refinement:
        models = [teacher.source for teacher in self.teachers]
        table = tied_to(models, self._shapes, fit.plan, fit.traits, self._followed)
        return Refinement(table, fit.mean, fingerprint(models[0]) or "", fit.heads)

    def _restarts(self, plain: Choice) -> tuple[TablePlan, ...]:
        plans, each = fit_restarts(self._all, self._bands, plain.levels[:, 0], plain.trust)
        self.spent += self.count * each * self._rows
        uses = fitted_for([teacher.source for teacher in self.teachers], self._shapes)
        return tuple(replace(plan, fitted_for=uses) for plan in plans)
