"""Sample diffusion and flow models in fewer model calls, or fewer rounds in parallel."""

from diffsamp.calibration import calibrate, make_teacher
from diffsamp.errors import ConvergenceWarning, ModelOutputError
from diffsamp.methods import METHODS, make_plan
from diffsamp.methods.paper import randomized_schedule
from diffsamp.models.analytic import Gaussian, GaussianMixture
from diffsamp.models.base import Model
from diffsamp.models.checkpoints import load
from diffsamp.models.network import wrap
from diffsamp.plans import Plan
from diffsamp.sampling import Preview, Result, Sampler, sample
from diffsamp.schedules import NoiseSchedule
from diffsamp.seeds import randn

__all__ = [
    "METHODS",
    "ConvergenceWarning",
    "Gaussian",
    "GaussianMixture",
    "Model",
    "ModelOutputError",
    "NoiseSchedule",
    "Plan",
    "Preview",
    "Result",
    "Sampler",
    "calibrate",
    "load",
    "make_plan",
    "make_teacher",
    "randn",
    "randomized_schedule",
    "sample",
    "wrap",
]
