"""How a budget of model evaluations, and the host's memory, are shared out."""

import math
from dataclasses import dataclass

from diffsamp.calibration.fitting import depth_of
from diffsamp.calibration.heads import SMALL_SAMPLE
from diffsamp.calibration.matching import Match
from diffsamp.calibration.polish import FEWEST_RUNS, WITH_BACKWARD
from diffsamp.calibration.site import MOST_PROBES
from diffsamp.calibration.teacher import FEWEST_TRAJECTORIES, STEPS
from diffsamp.support.errors import check_integer

BUDGET = 30_000
SMALL_BUDGET = 300_000  # for heads on small samples
TRIALS = 40
MOST_POLISHED = 2**12  # numbers in a sample, unless gradients are asked for; they take ten times the memory
MOST_ROUNDS, MOST_PROCESSORS = 64, 32
# So that a plan fits in its file: rounds with restarts, and numbers in a mean sample or in heads.
MOST_RESTARTED, MOST_REFINED = 32, 2**21
SHORTEST_TEACHER, TEACHER_OVER_STUDENT = 24, 3  # in calls
# Trajectories: as many as hold this many numbers, within these limits.
AMPLE_NUMBERS, AMPLE_LARGE, AMPLE_SMALL = 2**19, 128, 4096
FEWEST_SEARCHED, SEARCHED_NUMBERS = 16, 2**15
SEARCH_SHARE, SMALL_BUDGET_TRAJECTORIES = 0.3, 32  # below that many, trajectories gain more than a search
STUDENT_BYTES, STUDENT_SPARE = 2**32, 14  # the latter is its copies of a sample, beside its outputs
COMPARED = 0.25  # the share of the trajectories on which the user's present sampler runs


@dataclass(frozen=True)
class Costs:
    """In evaluations of one sample, without guidance's second rows."""

    rounds: int
    processors: int
    size: int  # of the largest sample
    match: Match | None = None
    refines: bool = False
    restarts: bool = False
    polishes: bool = False
    probed: int = 0  # evaluations that it took to tell whether the model has gradients

    def __post_init__(self) -> None:
        check_integer("rounds", self.rounds, 1, MOST_ROUNDS)
        check_integer("processors", self.processors, 1, MOST_PROCESSORS)

    @property
    def usual_budget(self) -> int:
        return SMALL_BUDGET if self.refines and self.size <= SMALL_SAMPLE else BUDGET

    @property
    def teacher_steps(self) -> int:
        """More trajectories are worth more than long ones, if the plan is short."""
        if self.match is not None:
            return self.match.calls(self.match.steps)
        reach = math.ceil(self.rounds * self.processors**0.5)
        return min(STEPS, max(SHORTEST_TEACHER, TEACHER_OVER_STUDENT * reach))

    @property
    def run(self) -> int:
        return self.rounds * self.processors

    @property
    def markup(self) -> int:
        """The polish gets as much as the search and the fits do."""
        return 1 + self.polishes

    def least_to_polish(self, rows: int, taught: int | None) -> int:
        """Budget: a third each for the polish, the fits and the teacher, unless that has cost more."""
        third = FEWEST_RUNS * WITH_BACKWARD * self.run * rows
        taught = FEWEST_TRAJECTORIES * (self.teacher_steps + 1) * rows if taught is None else taught
        return 2 * third + max(third, taught)

    @property
    def fixed(self) -> int:
        return MOST_PROBES * self.refines + 2 * self.rounds * FEWEST_TRAJECTORIES

    @property
    def each(self) -> float:
        """For a trajectory, beyond the teacher: `auto`, the last fits and the present sampler."""
        restarts = self.rounds * (self.rounds - 1) * self.restarts
        return self.rounds * (1 + 2 * COMPARED) + self.run * (1 + self.refines) + restarts

    @property
    def in_memory(self) -> int:
        """Trajectories that a student can follow."""
        copies = self.processors * (depth_of(self.rounds, self.processors) + STUDENT_SPARE)
        return max(FEWEST_TRAJECTORIES, STUDENT_BYTES // (4 * self.size * copies))

    def searched(self, count: int) -> int:
        return min(
            count, max(FEWEST_SEARCHED, min(count // (8 * self.markup), SEARCHED_NUMBERS // self.size))
        )

    def least(self, rows: int) -> int:
        """Budget."""
        return rows * math.ceil(
            FEWEST_TRAJECTORIES * (self.teacher_steps + 1 + self.each) + self.fixed + self.probed
        )

    def affordable(self, left: int, each: float, trials: int, teachers: int, markup: int) -> int:
        """Trajectories of that cost for each teacher, beside a search whose cost has that `markup`."""
        search = markup * trials * (trials > 1) * self.searched(int(left / each)) * self.run
        fewest = min(left / each, SMALL_BUDGET_TRAJECTORIES / teachers)
        return int(max((left - min(SEARCH_SHARE * left, search)) / each, fewest))

    def trajectories(self, budget: int, rows: int, teachers: int, trials: int) -> int:
        """For each of some `teachers`, whose samples take `rows` rows of a call between them."""
        each = self.teacher_steps + 1 + self.markup * self.each
        left = check_integer("budget", budget, self.least(rows)) // rows - self.fixed - self.probed
        ample = min(max(AMPLE_NUMBERS // self.size, AMPLE_LARGE), AMPLE_SMALL, self.in_memory)
        affordable = self.affordable(left, each, trials, teachers, self.markup)
        return max(FEWEST_TRAJECTORIES, min(affordable, ample // teachers))

    def taught(self, budget: int, rows: int, teachers: int, trials: int) -> int:
        """The part of the budget that goes to those `trajectories`."""
        return self.trajectories(budget, rows, teachers, trials) * (self.teacher_steps + 1) * rows
