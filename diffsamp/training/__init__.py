"""Train a diffusion or flow model on arrays, tables or pictures."""

from diffsamp.training.data import Dataset, from_array, read_data
from diffsamp.training.loop import train
from diffsamp.training.model import TrainedModel
from diffsamp.training.settings import Settings

__all__ = ["Dataset", "Settings", "TrainedModel", "from_array", "read_data", "train"]
