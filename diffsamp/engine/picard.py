"""Parallel in time: Picard sweeps over a window of a sequential plan's rounds."""

import numpy as np
import torch
from torch import Tensor

from diffsamp.engine.run import Run, require_finite
from diffsamp.errors import ModelOutputError, check_integer, check_positive
from diffsamp.plans import Plan
from diffsamp.predictions import to_denoised
from diffsamp.schedules import NoiseSchedule
from diffsamp_kernels.advance import CARRY, FROM_INPUT, FROM_OUTPUT, NOISE, TIME, WEIGHTS
from diffsamp_kernels.random import normal, split

# In units of the data's scale. An error made above this level shifts the data's broadest features by
# more than its share of the noise, so the tolerance stops growing with σ there.
TOLERANCE_CEILING = 3.0
# Below this level, corrections lie mostly along directions in which the denoiser follows its input.
FOLLOWING_LEVEL = 6.0


def default_tolerance(rounds: int) -> float:
    """A finer grid is asked for to get a smaller error, so its sweeps must leave a smaller one too."""
    return max(0.04 / rounds, 2e-5)


class Window(Run):
    """See `Run`. Each sample's window slides on by itself, which costs one host synchronisation a round.

    A node is settled when all before it are, and a sweep moved its input by at most `tolerance` times
    its noise level (RMS). The first node's input is exact, so each sweep settles at least one.

    With `sweeps`, it is the paper's algorithm: a window stays within a segment, starts from constant
    x̃, and moves on after that many sweeps, settled or not.
    """

    def __init__(
        self,
        plan: Plan,
        schedule: NoiseSchedule,
        prediction: str,
        start: Tensor,
        keys: Tensor | None = None,
        *,
        processors: int,
        tolerance: float | None = None,
        sweeps: int | None = None,
        scaled: bool = False,
    ):
        super().__init__(plan, schedule, prediction, start, keys)
        self.width = min(check_integer("processors", processors), plan.rounds)
        self.tolerance = check_positive(
            "tolerance", default_tolerance(plan.rounds) if tolerance is None else tolerance, or_zero=True
        )
        self.sweeps = None if sweeps is None else check_integer("sweeps", sweeps)
        self._noisy = np.array(sorted(plan.noisy), dtype=np.int64)
        self._stops = np.union1d(self._noisy + 1, [plan.rounds])
        self._positions = np.zeros(len(start), dtype=np.int64)
        self._evaluations = np.zeros(len(start), dtype=np.int64)
        self._sweeps_here = 0
        self._by_age = self.binding.age_lookup(self.keys)
        self._load_window()

        first = start.reshape(len(start), -1).to(self.binding.dtype)
        first = first if scaled else first * self._start_scale[:, None]
        # Stored outputs of the settled nodes that the window's rounds still weigh, oldest first.
        self._past = first.new_zeros(plan.depth - 1, *first.shape)
        self._previous: tuple[Tensor, Tensor, Tensor] | None = None
        self._states = self._guess(first, self.sigma[0], None)
        self._states[0] = first

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.binding.device, non_blocking=True)

    def _load_window(self) -> None:
        positions, last = self._positions, self.plan.rounds - 1
        self._index = positions + np.arange(self.width)[:, None]
        stop = (
            self._stops[np.searchsorted(self._stops, min(positions[0], last), "right")]
            if self.sweeps
            else last + 1
        )
        self._live = self._index < stop
        together = (positions == positions[0]).all()
        block = self._by_age(self._index[:, : 1 if together else None].clip(max=last))
        rows = block.rows[:, 0].unflatten(1, (block.sigma.shape[2], -1))
        self._band_rows = rows.expand(-1, len(positions), -1, -1)
        self._rows = self._band_rows[:, :, 0]
        self._sigma = block.sigma[:, 0].expand(-1, len(positions))
        self._alpha = self.binding.schedule.alpha(self._sigma)
        self._start_scale = block.start_scale[0, 0]

    def _prior_slope(self) -> Tensor:
        return 1 / (1 + (self._sigma / (FOLLOWING_LEVEL * self.binding.schedule.data_scale)) ** 2)

    def _guess(self, x: Tensor, sigma: Tensor, denoised: Tensor | None) -> Tensor:
        """First guesses for the whole window, from a state `x` at level `sigma`."""
        plain = x / self.binding.schedule.alpha(sigma)[:, None]
        if self.sweeps:
            return self._alpha[..., None] * plain
        shrink = (self._sigma / sigma).clamp(max=1)[..., None]
        return self._alpha[..., None] * (
            shrink * plain if denoised is None else denoised + shrink * (plain - denoised)
        )

    @property
    def x(self) -> Tensor:
        return self._states.view(self.width, *self.shape)

    @property
    def time(self) -> Tensor:
        return self._rows[..., TIME]

    @property
    def sigma(self) -> Tensor:
        return self._sigma

    @property
    def needed(self) -> np.ndarray | None:
        return None if self._live.all() else self._live

    def advance(self, output: Tensor) -> None:
        if self.done:
            raise RuntimeError(f"the plan's {self.plan.rounds} rounds are over")
        x = self._states
        outputs = output.reshape(x.shape).to(x.dtype)
        stored = torch.addcmul(
            x * self._rows[..., FROM_INPUT, None], outputs, self._rows[..., FROM_OUTPUT, None]
        )
        denoised = to_denoised(
            self.binding.prediction, x, outputs, self._sigma[..., None], self._alpha[..., None]
        )
        history = torch.cat([self._past, stored])
        stepped = self._step_each(x, history)

        slope = self._measured_slope(x, denoised)
        response = torch.zeros_like(slope) if self.sweeps else self._response(slope)
        residual = torch.cat([x[:1], stepped[:-1]]).sub_(x).nan_to_num_(0, 0, 0)
        states = torch.cat([x[:1], stepped + self._propagate(residual, response)])
        moved = states[:-1] - x
        history[len(self._past) :].addcmul_(moved, response[..., None])

        level = self._sigma / (1 + self._sigma / (TOLERANCE_CEILING * self.binding.schedule.data_scale))
        distance = moved.square().mean(-1).sqrt() / (self._alpha * level)
        flags = torch.stack([distance <= self.tolerance, states[1:].sum(-1).isfinite()]).cpu().numpy()
        close, usable = (np.logical_and.accumulate(flag & self._live).sum(0) for flag in flags)
        if (self._live[0] & (usable == 0)).any():
            require_finite(self, output)
            raise ModelOutputError("the state overflowed")
        self.rounds += 1
        self._evaluations += self._live.sum(0)
        settled = self._after_fixed_sweep(close, usable) if self.sweeps else np.minimum(close, usable)
        latest = torch.addcmul(denoised, moved, (slope / self._alpha)[..., None])
        self._slide(settled, usable, states, history, x, denoised, latest)

    def _step_each(self, x: Tensor, history: Tensor) -> Tensor:
        """Each node's round, applied to its current input."""
        bands, columns = self.binding.bands, self._band_rows.unbind(-1)
        if bands is not None:
            x, history = bands.forward(x), bands.forward(history)
        spread = slice(None) if bands is None else bands.band
        stepped = x * columns[CARRY][..., spread]
        for age, weight in enumerate(columns[WEIGHTS:]):
            stepped.addcmul_(history[len(self._past) - age :][: self.width], weight[..., spread])
        stepped = stepped if bands is None else bands.inverse(stepped)
        if self.plan.noisy and self.keys is not None:
            nodes, samples = np.nonzero(np.isin(self._index, self._noisy) & self._live)
            if len(nodes):
                node, sample, index = self._upload(np.stack([nodes, samples, self._index[nodes, samples]]))
                noise = normal(split(self.keys[sample], index), x.shape[-1])
                stepped[node, sample] += self._rows[node, sample, NOISE, None] * noise
        return stepped

    def _measured_slope(self, x: Tensor, denoised: Tensor) -> Tensor:
        """dD/dx̃ as one number for each node and sample: the secant through its last two evaluations."""
        prior = self._prior_slope()
        if self._previous is None:
            return prior
        old_x, old_denoised, valid = self._previous
        change = (x - old_x) / self._alpha[..., None]
        secant = ((denoised - old_denoised) * change).sum(-1) / change.square().sum(-1)
        return torch.where(valid & secant.isfinite(), secant.clamp(0, 1), prior)

    def _response(self, slope: Tensor) -> Tensor:
        """How a node's stored output follows its input, if the denoiser has this slope."""
        on_data, on_noise = self.plan.basis
        return (on_data * slope + on_noise * (1 - slope) / self._sigma) / self._alpha

    def _propagate(self, residual: Tensor, response: Tensor) -> Tensor:
        """What the corrections to earlier inputs add to each round's result.

        It is a linear recurrence, solved for the whole window as one triangular system. Only
        corrections pass through the matrix product, so its rounding vanishes as they do.
        """
        rows, gain = self._band_rows.mean(2).transpose(0, 1), response.T
        coupling = torch.diag_embed(rows[..., CARRY])
        for age in range(min(self.plan.depth, self.width)):
            coupling.diagonal(-age, 1, 2).addcmul_(rows[:, age:, WEIGHTS + age], gain[:, : self.width - age])
        # The solver reads only what is below the diagonal.
        total = torch.linalg.solve_triangular(
            -coupling.roll(1, 1), coupling, upper=False, left=False, unitriangular=True
        )
        return torch.bmm(total.nan_to_num_(0, 0, 0), residual.transpose(0, 1)).transpose(0, 1)

    def _after_fixed_sweep(self, close: np.ndarray, usable: np.ndarray) -> np.ndarray:
        self._sweeps_here += 1
        length = self._live.sum(0)
        if self._sweeps_here < min(self.sweeps or 0, length[0]):
            return np.zeros_like(length)
        if (usable < length).any():
            raise ModelOutputError(
                f"{self.sweeps} sweeps ended in NaN or infinity; allow more, or leave `sweeps` out"
            )
        self.converged &= bool(self._sweeps_here == length[0] or (close == length).all())
        self._sweeps_here = 0
        return length

    def _slide(
        self,
        settled: np.ndarray,
        usable: np.ndarray,
        states: Tensor,
        history: Tensor,
        x: Tensor,
        denoised: Tensor,
        latest: Tensor,
    ) -> None:
        """Drop each sample's settled nodes, and guess the inputs of those that enter its window."""
        self._positions = self._positions + settled
        self._load_window()
        shift, last = self._upload(np.stack([settled, usable]))
        samples = torch.arange(len(shift), device=shift.device)
        ahead = shift + torch.arange(self.width + len(self._past), device=shift.device)[:, None]
        self._past = history[ahead[: len(self._past)], samples]
        nodes = ahead[: self.width]
        level = self._sigma[(last - shift).clamp(max=self.width - 1), samples]
        guess = self._guess(states[last, samples], level, latest[(last - 1).clamp(min=0), samples])
        self._states = torch.where((nodes <= last)[..., None], states[nodes.minimum(last), samples], guess)
        old = nodes.clamp(max=self.width - 1), samples
        self._previous = x[old], denoised[old], nodes < last

    @property
    def position(self) -> int:
        return int(self._positions.min())

    @property
    def evaluations(self) -> int:
        return int(self._evaluations.max())

    @property
    def samples(self) -> Tensor:
        return self._states[0].view(self.shape)
