"""Targets whose scores are exact: Gaussians and mixtures of Gaussians."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from diffsamp.models.base import Model, levels_for, per_row
from diffsamp.models.conditioning import Conditioning
from diffsamp.schedules import EDMSchedule, NoiseSchedule
from diffsamp.support.devices import upload, without_autocast
from diffsamp_kernels.mixture import Components, mixture_estimate


def _numbers(name: str, values: Any) -> Tensor:
    # A data set is gigabytes, so a tensor is copied once and checked without temporaries.
    given = values if isinstance(values, Tensor) else torch.as_tensor(values, dtype=torch.float64)
    tensor = given.detach().to("cpu", torch.float64, copy=True)
    if not tensor.numel() or not all(end.isfinite() for end in tensor.aminmax()):
        raise ValueError(f"{name} must be finite and not empty")
    return tensor


def _default_schedule(mean_square: float, mean: Tensor, variances: Tensor) -> NoiseSchedule:
    """From where the start forgets the target, to well below the target's finest feature."""
    size, spread = math.sqrt(mean_square) or 1.0, math.sqrt(max(0, mean_square - float(mean.square().mean())))
    scale = min(size, 2 * spread) if spread > 1e-6 * size else size
    positive = variances[variances > 0]
    finest = math.sqrt(positive.min()) if len(positive) else scale
    lowest = min(max(0.02 * finest, 1e-5 * scale), 2e-3 * scale)
    schedule = EDMSchedule(lowest, 400 * size, scale, bounded=False)
    schedule.fineness, schedule.offset = lowest / (2e-3 * scale), size / scale
    return schedule


class Analytic(Model):
    """A model computed from a few tensors, which follow the input's device and dtype."""

    shape: tuple[int, ...]
    replayable = True
    most_default_rows = 2**18
    bytes_an_element = 128

    def __init__(self, schedule: NoiseSchedule, shape: torch.Size, parameters: tuple[Tensor, ...]):
        super().__init__(schedule, "sample")
        self.shape = tuple(shape)
        self._exact = parameters

    def _copy_like(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(upload(part, x.device, x.dtype) for part in self._exact)

    def _parameters_like(self, x: Tensor) -> Any:
        return self.kept.get((x.device, x.dtype), lambda: self._copy_like(x))

    @abstractmethod
    def _flat_estimate(self, x: Tensor, sigma: Tensor, score: bool) -> Tensor:
        """The score or the denoised value, for x (B, E) and σ (B,)."""

    def _evaluate(self, x: Tensor, sigma: Tensor | float, score: bool) -> Tensor:
        if x.shape[1:] != self.shape:
            raise ValueError(f"this model's samples have shape {self.shape}, got {tuple(x.shape[1:])}")
        with without_autocast(x.device):
            return self._flat_estimate(x.flatten(1), levels_for(sigma, x), score).reshape(x.shape)

    def denoise(self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None = None) -> Tensor:
        return self._evaluate(x, sigma, score=False)

    def score(self, x: Tensor, sigma: Tensor | float, conditioning: Conditioning | None = None) -> Tensor:
        return self._evaluate(x, sigma, score=True)

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        sigma = self.schedule.sigma(time)
        if self.schedule.kind != "edm":
            x = x / per_row(self.schedule.alpha(sigma), x)
        return self.denoise(x, sigma)


class Gaussian(Analytic):
    """N(mean, variances). `variances` is one number, one an element, or a covariance matrix.

    Zero variances and singular covariances are allowed. With a `schedule`, the target behaves like
    a network trained on that schedule, range included.
    """

    def __init__(self, mean: Any, variances: Any, *, schedule: NoiseSchedule | None = None):
        self.mean, spread = _numbers("mean", mean), _numbers("variances", variances)
        if self.mean.ndim == 0:
            self.mean = self.mean.expand(spread.shape[:1] or (1,))
        size = self.mean.numel()
        axes: tuple[Tensor, ...] = ()
        if spread.ndim == 0 or spread.shape == self.mean.shape:
            self.variances = spread.expand(self.mean.shape).flatten()
            if (spread < 0).any():
                raise ValueError("variances must not be negative")
        elif spread.shape == (size, size):
            self.variances, directions = _principal_axes(spread)
            axes = (directions,)
        else:
            raise ValueError(
                f"variances must have the mean's shape {tuple(self.mean.shape)} or be a {size}×{size} "
                f"covariance, got shape {tuple(spread.shape)}"
            )
        mean_square = float(self.mean.square().mean() + self.variances.mean())
        schedule = schedule or _default_schedule(mean_square, self.mean, self.variances)
        super().__init__(schedule, self.mean.shape, (self.mean.flatten(), self.variances, *axes))

    def _flat_estimate(self, x: Tensor, sigma: Tensor, score: bool) -> Tensor:
        mean, variances, *axes = self._parameters_like(x)
        offset = (x - mean) @ axes[0] if axes else x - mean
        offset = offset * ((-1 if score else variances) / (variances + sigma[:, None] ** 2))
        offset = offset @ axes[0].T if axes else offset
        return offset if score else mean + offset


def _principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    # A singular covariance computed in float32 has eigenvalues a little either side of zero.
    slack = 1e-5 * covariance.abs().max()
    if (covariance - covariance.T).abs().max() > slack:
        raise ValueError("the covariance must be symmetric")
    variances, directions = torch.linalg.eigh(covariance)
    if variances[0] < -1e-5 * variances.abs().max():
        raise ValueError(f"the covariance must be positive semi-definite; it has eigenvalue {variances[0]:g}")
    return torch.where(variances > 1e-13 * variances[-1], variances, 0), directions


class GaussianMixture(Analytic):
    """Σ weights[h]·N(means[h], variances[h]·I). With zero variances it is a data set's ideal denoiser."""

    def __init__(self, weights: Any, means: Any, variances: Any, *, schedule: NoiseSchedule | None = None):
        self.weights, self.means = _numbers("weights", weights), _numbers("means", means)
        self.variances = _numbers("variances", variances)
        if self.weights.ndim != 1 or (self.weights < 0).any() or abs(self.weights.sum() - 1) > 1e-4:
            raise ValueError(
                "weights must be a distribution, a list of non-negative numbers that sum to 1; "
                f"got a sum of {self.weights.sum():g} and a minimum of {self.weights.min():g}"
            )
        count = len(self.weights)
        if self.means.ndim < 2 or len(self.means) != count:
            raise ValueError(f"means must have shape ({count}, ...), got {tuple(self.means.shape)}")
        if self.variances.shape not in ((), (count,)):
            raise ValueError(f"variances must have shape ({count},), got {tuple(self.variances.shape)}")
        if (self.variances < 0).any():
            raise ValueError("variances must not be negative")
        self.variances = self.variances.expand(count).contiguous()
        flat = self.means.flatten(1)
        mean_square = float(self.weights @ (flat.norm(dim=1).square() / flat.shape[1] + self.variances))
        schedule = schedule or _default_schedule(mean_square, self.weights @ flat, self.variances)
        variances = self.variances[:1] if (self.variances == self.variances[0]).all() else self.variances
        super().__init__(schedule, self.means.shape[1:], (self.weights, flat, variances))

    def _copy_like(self, x: Tensor) -> Components:
        weights, means, variances = self._exact
        return Components.of(weights, means, variances, x)

    def _flat_estimate(self, x: Tensor, sigma: Tensor, score: bool) -> Tensor:
        return mixture_estimate(x, sigma, self._parameters_like(x), score)
