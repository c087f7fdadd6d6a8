"""Parallel in time: runs that sweep a window of a sequential plan's rounds."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from diffsamp.engine import sweep
from diffsamp.engine.binding import Binding
from diffsamp.engine.noise import PathNoise
from diffsamp.engine.run import Adopt, Run, require_finite
from diffsamp.support.errors import ModelOutputError, check_integer
from diffsamp_kernels import layout, uses_triton
from diffsamp_kernels.layout import BROKEN, POSITION, SHIFT, STILL, USABLE, Window


def default_tolerance(rounds: int) -> float:
    """A finer grid is asked for to get a smaller error, so its sweeps must leave a smaller one too."""
    return max(0.04 / rounds, 2e-5)


class Sweeps(Run):
    """See `Run`. A node is still if a sweep moved its input by at most `tolerance` times its level (RMS).

    The window has a fixed width. Unless the calls must too, they leave out nodes that no sample needs.
    """

    def __init__(
        self,
        binding: Binding,
        start: Tensor,
        keys: Tensor | None,
        scaled: bool,
        input_dtype: torch.dtype | None,
        width: int,
        tolerance: float | None,
    ):
        super().__init__(binding, start, keys, input_dtype)
        self.width = self.nodes = width
        self.fused = uses_triton(self.device, self.dtype) and self.plan.path is None  # the kernel knows none
        self._kernels: Any = sweep
        self._path: PathNoise | None = None
        if self.fused:
            from diffsamp_kernels import sweep_triton

            self._kernels = sweep_triton
        tolerance = default_tolerance(self.plan.rounds) if tolerance is None else tolerance

        def prepare() -> tuple[Tensor, Tensor, Tensor]:
            table, scale = binding.all_rounds(self.keys, self.device, self.dtype)
            sigma = binding.by_schedule(table[:, 0, :, layout.SIGMA])
            return table[:, 0].contiguous(), sweep.make_guide(binding, sigma, tolerance), scale

        key = "sweeps", self.device, self.dtype, tolerance
        table, guide, scale = prepare() if self.plan.per_sample else binding.kept.get(key, prepare)
        first = self._enter(start if scaled else start.reshape(len(start), -1) * scale.T)[0]
        self._window = _new_window(table, guide, first, width)

    def _enter(self, rows: Tensor) -> Tensor:
        x = rows.reshape(-1, self.shape[0], self.shape[1:].numel())
        return self.bands.forward(x) if self.bands else x if self.fused else x.to(self.dtype, copy=True)

    def _leave(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows = self.bands.inverse(x).to(dtype) if self.bands else x.to(dtype, copy=True)
        return rows.view(-1, *self.shape[1:])

    @property
    def x(self) -> Tensor:
        return self._leave(self._window.x[: self.nodes], self.input_dtype)

    @property
    def time(self) -> Tensor:
        return self.per_row(self._window.time[: self.nodes])

    @property
    def sigma(self) -> Tensor:
        index = sweep.nodes_from(self._window.cursor[POSITION], self.nodes)
        return self.per_row(sweep.entries(sweep.levels(self._window), index)[layout.SIGMA])

    @property
    def samples(self) -> Tensor:
        return self._leave(self._window.x[0], self.dtype)

    def _scanned(self, output: Tensor) -> Window:
        output, keys = self._enter(output), self.keys if self.plan.noisy else None
        window = self._kernels.measure_gains(self._window, output)
        if self.plan.path is not None and keys is not None:
            self._path = self._path or PathNoise(self.binding, keys, output.shape[2])
            return sweep.scan(window, output, None, None, self._path.of_window)
        return self._kernels.scan(window, output, keys, self.bands and self.bands.band)

    def _fail(self, broken: Tensor) -> None:
        """The first node's input is exact, so no later sweep could mend it."""
        require_finite(self, self._window.seen_output[0].where(broken[:, None], 0))
        raise ModelOutputError("the state overflowed")

    def graph_key(self) -> Hashable:
        return super().graph_key(), self.plan.rounds

    def move_into(self, adopt: Adopt) -> None:
        super().move_into(adopt)
        filled = ("table", "guide", "cursor", "x", "time", "history")
        self._window = Window(
            *(adopt(name, part, name in filled) for name, part in self._window._asdict().items())
        )


def _new_window(table: Tensor, guide: Tensor, first: Tensor, width: int) -> Window:
    """As if a sweep had just ended at `first`, with no usable node."""
    depth, (count, size), new = table.shape[2] - layout.WEIGHTS, first.shape, table.new_empty
    swept = new(width + 1, count, size)
    swept[0] = first
    return Window(
        table=table,
        guide=guide,
        cursor=table.new_zeros(layout.CURSOR_ROWS, count, dtype=torch.int64),
        x=new(width, count, size),
        time=new(width, count),
        seen_x=new(width, count, size),
        seen_output=new(width, count, size),
        gain=new(width, count),
        swept=swept,
        history=table.new_zeros(depth - 1 + width, count, size),
        verdict=new(width, count, dtype=torch.int64),
    )


class SlidingSweeps(Sweeps):
    """Each sample's window slides past its leading still nodes. The first is exact, so no sweep stalls."""

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._window = self._kernels.slide(self._window)
        # The slowest sample's position when the host last looked, and the furthest that it can be now.
        self._seen = self._furthest = 0

    def launch(self, output: Tensor) -> None:
        self._window = self._kernels.slide(self._kernels.settle(self._scanned(output)))

    def count_round(self) -> None:
        super().count_round()
        self._furthest += self.width
        if not self.fixed_width and self._furthest + self.width > self.plan.rounds:
            self.nodes = min(self.width, self.plan.rounds - self.position)

    @property
    def done(self) -> bool:
        return self._furthest >= self.plan.rounds and super().done

    @property
    def position(self) -> int:
        """Reading it is a round's one wait for the device."""
        if self._furthest > self._seen:
            cursor = self._window.cursor.cpu().numpy()
            broken = (cursor[USABLE] == 0) & (cursor[POSITION] - cursor[SHIFT] < self.plan.rounds)
            if broken.any():
                self._fail(torch.from_numpy(broken).to(self.device))
            self._seen = self._furthest = int(cursor[POSITION].min())
        return self._seen


class PaperSweeps(Sweeps):
    """Jiao & Li's algorithm: a fixed number of plain sweeps for each window, settled or not.

    A window stays within a segment, and starts from constant x̃.
    """

    position = 0

    def __init__(self, *arguments: Any, sweeps: int):
        super().__init__(*arguments)
        self._sweeps = check_integer("sweeps", sweeps)
        table, guide = sweep.levels(self._window), self._window.guide.clone()
        # With this gain, what a node stores does not follow its input.
        guide[..., layout.USUAL_GAIN] = -table[..., layout.FROM_INPUT] / table[..., layout.FROM_OUTPUT]
        self._window = self._window._replace(guide=guide)
        segments = () if self.plan.path else self.plan.noisy
        self._stops = sorted({index + 1 for index in segments} | {self.plan.rounds})
        self._open(self._window.swept[0])

    def _open(self, first: Tensor) -> None:
        window = self._window
        stop = next((stop for stop in self._stops if stop > self.position), self.position)
        self._length = min(self.width, stop - self.position)
        self._left = min(self._sweeps, self._length)
        index = sweep.nodes_from(window.cursor[POSITION], self.width)
        alpha = sweep.entries(window.guide, index)[layout.ALPHA]
        window.x.copy_((alpha / alpha[0])[..., None] * first)
        window.time.copy_(sweep.entries(sweep.levels(window), index)[layout.TIME])

    def launch(self, output: Tensor) -> None:
        self._window = window = self._scanned(output)
        window.x[: self.nodes].copy_(window.swept[: self.nodes])
        window.cursor[SHIFT].zero_()

    def count_round(self) -> None:
        super().count_round()
        self._left -= 1
        if self._left:
            return
        window, length = self._window, self._length
        verdict = window.verdict[:length].cpu()
        if (verdict[0] == BROKEN).any():
            self._fail(window.verdict[0] == BROKEN)
        if (verdict == BROKEN).any():
            raise ModelOutputError(
                f"{self._sweeps} sweeps ended in NaN or infinity; allow more, or leave `sweeps` out"
            )
        self.converged &= self._sweeps >= length or bool((verdict == STILL).all())
        self.position += length
        window.cursor[POSITION].fill_(self.position)
        window.cursor[SHIFT].fill_(length)
        self._open(window.swept[length])
        if not self.fixed_width:
            self.nodes = self._length
