"""Jiao & Li's randomized midpoint sampler, verbatim: 2T calls in K segments of N = 2T/K."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffsamp.methods.randomized import Lookup, SegmentedPlan, draw_levels, injected_noise
from diffsamp.plans import NOISE, Plan, Rounds
from diffsamp.schedules import NoiseSchedule, finite_top
from diffsamp.support.errors import check_integer, check_positive
from diffsamp.support.seeds import resolve_seed, run_key, sample_keys

SEGMENTS, C0, C1 = 10, 2.0, 4.0

# The widest cells that default constants may give on a trained model; see docs/samplers.md.
STABLE_STEP = 0.5


def paper_edges(top: float, h: float, cells: int) -> np.ndarray:
    """The grid α̂ ← α̂ + h·α̂(1−α̂), carried as σ² = (1−α̂)/α̂ since 1−α̂ cancels near the end."""
    odds = [top**2]
    for _ in range(cells):
        alpha = 1 / (1 + odds[-1])
        odds.append(odds[-1] * (1 - h * alpha) / (1 + h * odds[-1] * alpha))
    return np.sqrt(odds)


def _cells(T: int, K: int) -> int:
    return T + T // K + 1


def _default_segments(T: int) -> int:
    """Ten or the next divisor of T: with fewer, the output would stay at a high noise level."""
    return next((K for K in range(SEGMENTS, T) if T % K == 0), T)


def _top(T: int, c0: float) -> float:
    if check_positive("c0", c0) * math.log(T) > 36:
        raise ValueError(f"c0 = {c0:g} starts the grid at ᾱ = T^−c0, too small for float32")
    return math.sqrt(T**c0 - 1)


def _step(T: int, c1: float, K: int) -> float:
    h = check_positive("c1", c1) * math.log(T) / T
    if h >= 1 or T < 3:
        enough = K * (max(T, int(c1 * math.log(c1))) // K + 1)
        while c1 * math.log(enough) >= enough or enough < 3:
            enough += K
        raise ValueError(
            f"the paper's grid needs h = c1·log(T)/T below 1 and T above 2, but T = {T} and c1 = {c1:g} "
            f"give h = {h:.3g}; use at least {2 * enough} steps"
        )
    return h


def _spanning_step(T: int, K: int | None, top: float, bottom: float) -> float:
    """The h whose last edge is `bottom`."""

    def reaches(T: int, h: float) -> bool:
        return paper_edges(top, h, _cells(T, K or _default_segments(T)))[-1] <= bottom

    if not reaches(T, STABLE_STEP):
        stride = K or SEGMENTS
        enough = stride * (T // stride + 1)
        while not reaches(enough, STABLE_STEP):
            enough += stride
        raise ValueError(
            f"method 'paper' is unstable with {2 * T} steps over this model's noise range; use at least "
            f"{2 * enough} steps, or method 'midpoint', which takes any number"
        )
    low, high = 0.0, min(STABLE_STEP, 4 * math.log(top / bottom) / T)
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if reaches(T, middle) else (middle, high)
    return low


@dataclass(frozen=True)
class RandomSchedule:
    """The paper's grid and draws, in float64. Column j is its index t = T + 1 − j."""

    edges: Tensor  # (cells + 1,) σ of α̂
    sigma: Tensor  # (count, cells) σ of ᾱ

    @property
    def alpha_hat(self) -> Tensor:
        return 1 / (1 + self.edges**2)

    @property
    def alpha_bar(self) -> Tensor:
        return 1 / (1 + self.sigma**2)

    @property
    def tau(self) -> Tensor:
        """1 − ᾱ, without cancellation."""
        return self.sigma**2 * self.alpha_bar


def randomized_schedule(
    T: int,
    K: int = SEGMENTS,
    c0: float = C0,
    c1: float = C1,
    *,
    count: int = 1,
    seed: int | None = None,
    shared: bool = False,
) -> RandomSchedule:
    """Draw ᾱ_t ~ Uniform(α̂_t, α̂_{t−1}) for each of `count` samples, or once for all if `shared`.

    These are the draws that `sample(method="paper", steps=2 * T, segments=K, seed=seed)` makes.
    """
    _check_segments(2 * check_integer("T", T), K)
    edges = torch.from_numpy(paper_edges(_top(T, c0), _step(T, c1, K), _cells(T, K)))
    seed, count = resolve_seed(seed), check_integer("count", count)
    keys = run_key(seed) if shared else sample_keys(seed, range(count))
    sigma = draw_levels(edges[:-1], edges[1:], keys[:, None], torch.arange(len(edges) - 1))
    return RandomSchedule(edges, sigma.expand(count, -1))


def _check_segments(steps: int, K: int) -> None:
    if steps % (2 * check_integer("segments", K)):
        raise ValueError(
            f"method 'paper' needs steps to be a multiple of 2·segments = {2 * K}; "
            f"use {2 * K * (steps // (2 * K) + 1)} steps, not {steps}"
        )


class PaperPlan(SegmentedPlan):
    depth = 2
    basis = NOISE

    def _rounds(self, index: np.ndarray, lookup: Lookup) -> Rounds:
        cell = self.cell[index]
        before, sigma, reached = (lookup.node(cell + shift) for shift in (-1, 0, 1))
        next_sigma = lookup.node(self.next_cell[index])
        # A segment's first score counts from its own node; each later one from the top of its cell.
        edge = torch.where(lookup(self.position[index] == 0), sigma, lookup.edge(cell))
        # Ỹₙ₊₁ = Ỹₙ + Fₙ·(τ̂ₙ₋₁ − τₙ₊₁) − Fₙ₋₁·(τ̂ₙ₋₁ − τₙ), with F = −ε·(1+σ²)²/2σ.
        weights = torch.stack([-_quadrature(sigma, edge, reached), _quadrature(before, edge, sigma)], dim=-1)
        to_output = self.output_alpha(self.schedule, next_sigma) / self.schedule.alpha(next_sigma)
        scale = torch.where(lookup(index == self.rounds - 1), to_output, 1.0)
        noise = injected_noise(reached, next_sigma)
        return Rounds(sigma, next_sigma, scale, scale[..., None] * weights, scale * noise)

    def start_scale(self, schedule: NoiseSchedule, sigma: Tensor) -> Tensor:
        return schedule.alpha(sigma) / self.output_alpha(schedule, sigma)

    def output_alpha(self, schedule: NoiseSchedule, sigma: Tensor) -> Tensor:
        """Y₀ and Y_K are on the variance-preserving scale, whatever the model's is."""
        return (1 + sigma**2).rsqrt()


def _quadrature(node: Tensor, high: Tensor, low: Tensor) -> Tensor:
    """(τ(high) − τ(low))·(1+σ²)²/2σ at σ = node, as a product of terms that neither cancel nor overflow."""
    ratios = (1 + node**2) / (1 + high**2) * ((1 + node**2) / (1 + low**2))
    return (high - low) * (high + low) / (2 * node) * ratios


def paper(
    schedule: NoiseSchedule,
    steps: int,
    key: Tensor | None,
    sigmas: np.ndarray | None,
    segments: int | None = None,
    c0: float | None = None,
    c1: float | None = None,
) -> Plan:
    """By default c₀ = 2 and c₁ = 4, or on a trained model whatever makes the grid span its range."""
    if sigmas is not None:
        raise ValueError("method 'paper' sets its own grid from c0 and c1; use 'midpoint' with sigmas")
    T = (steps + 1) // 2
    K = _default_segments(T) if segments is None else check_integer("segments", segments)
    if schedule.bounded:
        top = finite_top(schedule, schedule.sigma_max) if c0 is None else _top(T, c0)
        _check_range(top, top, schedule)
        h = _spanning_step(T, segments, top, schedule.sigma_min) if c1 is None else _step(T, c1, K)
    else:
        # The paper's constants suit its targets, of scale 3 or less. Larger ones need a higher start.
        widening = 1 + math.log(max(1, schedule.data_scale * schedule.offset / 3)) / math.log(max(T, 3))
        h = _step(T, C1 * widening if c1 is None else c1, segments or SEGMENTS)
        top = _top(T, C0 * widening if c0 is None else c0)
    _check_segments(steps, K)
    edges = paper_edges(top, h, _cells(T, K))
    _check_range(top, edges[-1], schedule)
    plan = PaperPlan(schedule, edges, np.full(K, steps // K), key)
    plan.noisy = frozenset(range(steps // K - 1, steps, steps // K))
    return plan


def _check_range(top: float, bottom: float, schedule: NoiseSchedule) -> None:
    low, high = (schedule.sigma_min, schedule.sigma_max) if schedule.bounded else (1e-15, math.inf)
    if top > high or bottom < low:
        raise ValueError(
            f"c0 and c1 take the grid to σ = {top if top > high else bottom:.4g}, outside the model's "
            f"noise range, {high:.4g} to {low:.4g}; leave them out to have them chosen"
        )
