"""Noise schedules: how a model's time and input scale relate to the noise level σ.

Everywhere in diffsamp, σ is the noise-to-signal ratio: a model's input is α(σ)·(data + σ·noise).
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from diffsamp.support.devices import upload
from diffsamp.support.errors import check_choice, check_integer, check_positive
from diffsamp.support.memo import Memo

# Stands for σ = ∞ (flow time 1, zero terminal SNR). Its square and fourth power fit in float32.
PURE_NOISE = 1e9
STEEP_LEAP = 4  # in σ, between the last two timesteps
MOST_SHORT_STEPS = 8  # these have no call to spare for a level at which the model knows nothing
MOST_WHOLE_STEPS = 128  # longer runs need nodes between the lowest of 1,000 timesteps


class NoiseSchedule(ABC):
    """Build one with `from_betas`, `from_config`, `vp`, `edm` or `flow`.

    `data_scale` is the rough size of the data, around which default grids put their nodes. A schedule
    that is not `bounded` (an exact score's) may be evaluated outside its default σ range.
    """

    kind: ClassVar[str]
    rounding: Callable[[Tensor], Tensor] | None = None
    fineness = 1.0  # below 1 if the data are known to have finer detail, for their scale, than images do
    offset = 1.0  # the data's distance from zero, in units of its scale, where that is known to be more
    steep = False  # whether it ends with a leap to nearly zero SNR, as cosine schedules do
    clips = False
    noise_at = 1  # 0 for a flow whose time, and so its velocity, run from noise to data

    def __init__(self, sigma_min: float, sigma_max: float, data_scale: float = 1.0, bounded: bool = True):
        self.sigma_min = check_positive("sigma_min", sigma_min)
        self.sigma_max = check_positive("sigma_max", sigma_max)
        self.data_scale = check_positive("the data scale", data_scale)
        self.bounded = bounded
        self.kept = Memo(32)  # plans that methods made for it
        if sigma_min >= sigma_max:
            raise ValueError(f"sigma_min ({sigma_min:g}) must be below sigma_max ({sigma_max:g})")

    @property
    def middle(self) -> float:
        """The level in its range that is nearest to the data's scale."""
        return min(max(self.data_scale, self.sigma_min), self.sigma_max)

    @abstractmethod
    def time(self, sigma: Tensor) -> Tensor:
        """The model's own time at level σ."""

    @abstractmethod
    def sigma(self, time: Tensor) -> Tensor:
        """The inverse of `time`."""

    def alpha(self, sigma: Tensor) -> Tensor:
        """The factor on the data in the model's input."""
        return torch.rsqrt(1 + sigma**2)

    def start_scale(self, sigma: Tensor) -> Tensor:
        """What unit noise is multiplied by to make the model's first input."""
        return torch.ones_like(sigma)

    def _with(self, **changes: Any) -> Self:
        """A changed copy, which must not share the plans that were made for this one."""
        schedule = copy.copy(self)
        vars(schedule).update(changes, kept=Memo(32))
        return schedule

    def rounded(self, rounding: Callable[[Tensor], Tensor] = torch.round) -> Self:
        """This schedule for a model that only sees `rounding(time)`, such as whole timesteps."""
        return self._with(rounding=rounding)

    def clipped(self) -> Self:
        """This schedule for a model whose estimates are kept in the data's range."""
        return self._with(clips=True)

    def for_steps(self, steps: int) -> Self:
        """The part of this schedule that a run of `steps` calls should use, unless it is told otherwise."""
        return self

    def seen_time(self, sigma: Tensor) -> Tensor:
        time = self.time(sigma)
        return time if self.rounding is None else self.rounding(time)

    def snap(self, sigma: Tensor) -> Tensor:
        """The nearest level that the model can be told. Weights are derived from snapped levels."""
        if self.rounding is None:
            return sigma
        return torch.where(sigma > 0, self.sigma(self.seen_time(sigma)).clamp(min=self.sigma_min), sigma)

    def uniform_in_time(self, count: int, top: float | None = None, bottom: float | None = None) -> Tensor:
        """`count` descending levels, evenly spaced in the model's time."""
        ends = torch.tensor([top or self.sigma_max, bottom or self.sigma_min], dtype=torch.float64)
        first, last = self.time(ends).tolist()
        return self.sigma(torch.linspace(first, last, count, dtype=torch.float64))

    def __repr__(self) -> str:
        return f"NoiseSchedule({self.kind}, σ from {self.sigma_max:.4g} to {self.sigma_min:.4g})"

    @staticmethod
    def from_betas(betas: Tensor | np.ndarray | Sequence[float]) -> "NoiseSchedule":
        """DDPM-style training timesteps 0 … n−1. Between them, log σ is linear in time."""
        rates = torch.as_tensor(betas, dtype=torch.float64, device="cpu").detach().numpy()
        if rates.ndim != 1 or len(rates) < 2:
            raise ValueError(f"betas must be a list of two or more numbers, got shape {rates.shape}")
        if not ((rates > 0).all() and (rates[:-1] < 1).all() and rates[-1] <= 1):
            raise ValueError("betas must lie between 0 and 1")
        with np.errstate(divide="ignore", over="ignore"):
            sigmas = np.sqrt(np.expm1(-np.cumsum(np.log1p(-rates))))
        return DiscreteSchedule(sigmas.clip(max=PURE_NOISE))

    @staticmethod
    def vp(beta_min: float = 0.1, beta_max: float = 20.0, time_min: float = 1e-3) -> "NoiseSchedule":
        """The continuous variance-preserving SDE, with time in (0, 1]."""
        return ContinuousSchedule(beta_min, beta_max, time_min)

    @staticmethod
    def edm(sigma_min: float = 0.002, sigma_max: float = 80.0, sigma_data: float = 0.5) -> "NoiseSchedule":
        """The model gets data + σ·noise, and σ as its time."""
        # EDM's sigma_data is 0.5 for images on [−1, 1], whose scale is 1 here.
        return EDMSchedule(sigma_min, sigma_max, 2 * check_positive("sigma_data", sigma_data))

    @staticmethod
    def flow(shift: float = 1.0, time_scale: float = 1.0, noise_at: int = 1) -> "NoiseSchedule":
        """The model gets (1−t)·data + t·noise, and `time_scale`·t. `shift` moves grids toward the noise.

        With `noise_at=0`, its time is 1−t instead, and its velocity is data − noise.
        """
        return FlowSchedule(shift, time_scale, check_integer("noise_at", noise_at, 0, 1))

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "NoiseSchedule":
        """The training schedule that a diffusers scheduler config describes."""
        count = check_integer("num_train_timesteps", config.get("num_train_timesteps", 1000), 1, 10**6)
        if is_flow_config(config):
            if config.get("invert_sigmas"):
                raise ValueError("flow configs with invert_sigmas are not supported")
            return FlowSchedule(config.get("flow_shift", config.get("shift", 1.0)), count)
        if "beta_schedule" not in config and ("sigma_max" in config or "sigma_data" in config):
            raise ValueError(
                "this config describes a variance-exploding or EDM model, whose preconditioning is not "
                "part of the network; wrap the denoiser with NoiseSchedule.edm()"
            )
        if config.get("timestep_type", "discrete") != "discrete":
            raise ValueError(f"timestep_type {config['timestep_type']!r} is not supported")
        return NoiseSchedule.from_betas(_config_betas(config, count))


def is_flow_config(config: Mapping[str, Any]) -> bool:
    return bool(
        config.get("use_flow_sigmas")
        or config.get("prediction_type") == "flow_prediction"
        or ("shift" in config and "beta_schedule" not in config)
    )


def _config_betas(config: Mapping[str, Any], count: int) -> np.ndarray:
    first, last = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    if config.get("trained_betas") is not None:
        betas = np.asarray(config["trained_betas"], dtype=np.float64)
    else:
        signal = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        families = {
            "linear": np.linspace(first, last, count),
            "scaled_linear": np.linspace(first**0.5, last**0.5, count) ** 2,
            "squaredcos_cap_v2": (1 - signal[1:] / signal[:-1]).clip(max=0.999),
            "sigmoid": first + (last - first) / (1 + np.exp(-np.linspace(-6, 6, count))),
        }
        name = config.get("beta_schedule", "linear")
        check_choice("beta_schedule", name, families)
        betas = families[name]
    if config.get("rescale_betas_zero_snr"):
        alphas = np.sqrt(np.cumprod(1 - betas))
        signal = np.append(1.0, ((alphas - alphas[-1]) * alphas[0] / (alphas[0] - alphas[-1])) ** 2)
        betas = 1 - signal[1:] / signal[:-1]
    return betas


class DiscreteSchedule(NoiseSchedule):
    kind = "vp"

    def __init__(self, sigmas: np.ndarray):
        super().__init__(float(sigmas[0]), float(sigmas[-1]))
        self.sigmas = sigmas
        self._logarithms = torch.from_numpy(np.log(sigmas))
        self._placed = Memo()
        self.steep = STEEP_LEAP * sigmas[-2] < sigmas[-1] < PURE_NOISE

    def for_steps(self, steps: int) -> Self:
        """Whole timesteps, which are all that a network saw, from no higher than a step can come down.

        An error in the predicted noise grows by a step's ratio of levels, so short runs start lower.
        Clipping bounds that error.
        """
        count = len(self.sigmas)
        whole = self.rounding is None and (steps <= MOST_WHOLE_STEPS or count < 1000)
        schedule = self.rounded() if whole else self
        if self.sigma_max < PURE_NOISE and not (self.clips and steps > MOST_SHORT_STEPS):
            stock_top = self.sigmas[int(count * (1 - 1 / max(steps, 1.6)))]  # of diffusers' default spacing
            highest = min(stock_top, self.sigmas[-2]) if self.steep else stock_top * steps**1.6
            top = self.sigmas[max(1, np.searchsorted(self.sigmas, highest, "right") - 1)]
            return schedule._with(sigma_max=float(top))
        return schedule

    def seen_time(self, sigma: Tensor) -> Tensor:
        # Many callers cut a timestep down to a whole number, and 499.9999 must not become 499.
        time = super().seen_time(sigma)
        nearest = time.round()
        return torch.where(
            (time - nearest).abs() < (1e-7 if time.dtype == torch.float64 else 5e-4), nearest, time
        )

    def _log_sigmas(self, like: Tensor) -> Tensor:
        place = like.device, like.dtype
        return self._placed.get(place, lambda: upload(self._logarithms, *place))

    def time(self, sigma: Tensor) -> Tensor:
        table = self._log_sigmas(sigma)
        level = sigma.clamp(self.sigma_min, self.sigma_max).log().contiguous()
        below = (torch.searchsorted(table, level) - 1).clamp(0, len(table) - 2)
        low, high = table[below], table[below + 1]
        return below + ((level - low) / (high - low)).clamp(0, 1)

    def sigma(self, time: Tensor) -> Tensor:
        time = time if time.is_floating_point() else time.float()
        table = self._log_sigmas(time)
        below = time.long().clamp(0, len(table) - 2)
        return torch.lerp(table[below], table[below + 1], time - below).exp()


class ContinuousSchedule(NoiseSchedule):
    kind = "vp"

    def __init__(self, beta_min: float, beta_max: float, time_min: float):
        self.beta_min = check_positive("beta_min", beta_min, or_zero=True)
        self.beta_slope = check_positive("beta_max − beta_min", beta_max - beta_min, or_zero=True)
        ends = torch.tensor([check_positive("time_min", time_min), 1.0], dtype=torch.float64)
        super().__init__(*self.sigma(ends).tolist())

    def time(self, sigma: Tensor) -> Tensor:
        integral = torch.log1p(sigma.clamp(min=self.sigma_min) ** 2)
        return 2 * integral / (self.beta_min + torch.sqrt(self.beta_min**2 + 2 * self.beta_slope * integral))

    def sigma(self, time: Tensor) -> Tensor:
        return torch.expm1(time * (self.beta_min + self.beta_slope * time / 2)).sqrt()


class EDMSchedule(NoiseSchedule):
    kind = "edm"

    def time(self, sigma: Tensor) -> Tensor:
        return sigma

    def sigma(self, time: Tensor) -> Tensor:
        return time

    def alpha(self, sigma: Tensor) -> Tensor:
        return torch.ones_like(sigma)

    def start_scale(self, sigma: Tensor) -> Tensor:
        return sigma


class FlowSchedule(NoiseSchedule):
    kind = "flow"

    def __init__(self, shift: float, time_scale: float, noise_at: int = 1):
        super().__init__(check_positive("shift", shift) / 999, PURE_NOISE, shift)
        self.time_scale = check_positive("time_scale", time_scale)
        self.noise_at = noise_at

    def time(self, sigma: Tensor) -> Tensor:
        share = (sigma if self.noise_at else 1) / (1 + sigma)
        return self.time_scale * torch.where(sigma >= PURE_NOISE / 2, float(self.noise_at), share)

    def sigma(self, time: Tensor) -> Tensor:
        rest = self.time_scale - time
        return (time / rest if self.noise_at else rest / time).clamp(max=PURE_NOISE)

    def alpha(self, sigma: Tensor) -> Tensor:
        return 1 / (1 + sigma)

    def uniform_in_time(self, count: int, top: float | None = None, bottom: float | None = None) -> Tensor:
        shift = self.data_scale
        levels = super().uniform_in_time(count, top and top / shift, (bottom or self.sigma_min) / shift)
        levels = (shift * levels).clamp(max=PURE_NOISE)
        levels[0] = top or self.sigma_max
        return levels


def finite_top(schedule: NoiseSchedule, top: float) -> float:
    """Where a grid in log σ starts. Far above the data's scale, nothing is left to resolve."""
    return min(top, max(400 * schedule.data_scale, math.e * schedule.sigma_min))
