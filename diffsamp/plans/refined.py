"""A refinement as a plan of its own."""

import numpy as np
import torch
from torch import Tensor

from diffsamp.plans import Plan, Rounds, TablePlan
from diffsamp.plans.refinement import Refinement


class RefinedPlan(Plan):
    """Its rounds are those of the refinement's table that call the model."""

    def __init__(self, refinement: Refinement):
        table: TablePlan = refinement.table
        self.parts, self.table, self.rounds, self.report = refinement, table, table.rounds - 1, table.report
        self.depth, self.basis, self.processors = table.depth, table.basis, table.processors
        self.bands, self.fitted_for = table.bands, table.fitted_for

    def at(self, index: np.ndarray, keys: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Rounds:
        return self.table.at(index + 1)
