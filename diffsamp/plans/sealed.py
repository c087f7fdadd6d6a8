"""PyTorch has no read-only tensor, so a plan keeps its tensors out of reach."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Sealed:
    """A dataclass field that takes a float64 copy of its numbers, and hands out copies that refuse edits."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, values: Any) -> None:
        numbers = values.detach().cpu().double().numpy() if isinstance(values, Tensor) else values
        with torch.inference_mode(False):
            vars(instance)[self._name] = torch.from_numpy(np.array(numbers, dtype=np.float64))

    def __get__(self, instance: object, owner: type | None = None) -> Tensor:
        if instance is None:  # tells the dataclass that there is no default
            raise AttributeError(self._name)
        with torch.inference_mode():
            return self.held(instance, self._name).clone()

    @staticmethod
    def held(instance: object, name: str) -> Tensor:
        """The tensor itself, for its owner to read."""
        return vars(instance)[name]
