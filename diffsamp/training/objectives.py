"""What a network learns to predict."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from diffsamp.models.base import per_row
from diffsamp.schedules import NoiseSchedule


@dataclass(frozen=True)
class Objective:
    schedule: NoiseSchedule
    prediction: str
    target: Callable[[Tensor, Tensor, Tensor], Tensor]  # of (data, noise, σ)

    def example(self, data: Tensor, noise: Tensor, quantile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, time and wanted output. Half of the levels lie on each side of σ = 1."""
        levels = (quantile / (1 - quantile)).clamp(self.schedule.sigma_min, self.schedule.sigma_max)
        sigma = per_row(levels, data)
        x = self.schedule.alpha(sigma) * (data + sigma * noise)
        return x, self.schedule.time(levels), self.target(data, noise, sigma)


OBJECTIVES = {
    "flow": Objective(NoiseSchedule.flow(), "flow", lambda data, noise, sigma: noise - data),
    # Denoising score matching, in the form whose errors are not magnified at either end.
    "score": Objective(
        NoiseSchedule.vp(), "v", lambda data, noise, sigma: (noise - sigma * data) * (1 + sigma**2).rsqrt()
    ),
}
