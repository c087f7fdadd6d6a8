"""Sample diffusion and flow models in fewer model calls, or fewer rounds in parallel."""

from diffsamp.calibrating import calibrate, check_plan
from diffsamp.calibration import make_teacher
from diffsamp.inversion import invert, log_likelihood
from diffsamp.loading import load
from diffsamp.methods import METHODS, make_plan
from diffsamp.methods.paper import randomized_schedule
from diffsamp.methods.registry import register_method
from diffsamp.models.analytic import Gaussian, GaussianMixture
from diffsamp.models.base import Model
from diffsamp.models.network import wrap
from diffsamp.module import as_module
from diffsamp.plans import Plan, TablePlan
from diffsamp.plans.noisy import NoisyPlan
from diffsamp.sampling import Preview, Result, Sampler, sample
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.errors import (
    ConvergenceWarning,
    ModelOutputError,
    UnsuitedPlanError,
    UnsuitedPlanWarning,
)
from diffsamp.support.seeds import randn

__all__ = [
    "METHODS",
    "ConvergenceWarning",
    "Gaussian",
    "GaussianMixture",
    "Model",
    "ModelOutputError",
    "NoiseSchedule",
    "NoisyPlan",
    "Plan",
    "Preview",
    "Result",
    "Sampler",
    "TablePlan",
    "UnsuitedPlanError",
    "UnsuitedPlanWarning",
    "as_module",
    "calibrate",
    "check_plan",
    "invert",
    "load",
    "log_likelihood",
    "make_plan",
    "make_teacher",
    "randn",
    "randomized_schedule",
    "register_method",
    "sample",
    "wrap",
]
