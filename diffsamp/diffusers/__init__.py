"""diffsamp inside diffusers pipelines. docs/integrations.md is the manual."""

# diffusers looks for this name beside a saved component, to learn how to load it.
from diffusers import SchedulerMixin as SchedulerMixin

from diffsamp.diffusers.inverse import DiffsampInverseScheduler
from diffsamp.diffusers.model import pipeline_model
from diffsamp.diffusers.parallel_call import parallel
from diffsamp.diffusers.scheduler import DiffsampScheduler

# `save_pretrained` records this path, so it must outlive any rearrangement of the package.
DiffsampScheduler.__module__ = DiffsampInverseScheduler.__module__ = __name__

__all__ = ["DiffsampInverseScheduler", "DiffsampScheduler", "parallel", "pipeline_model"]
