"""The arithmetic of a Picard sweep, as pure functions. `diffsamp_kernels.sweep_triton` is their fast path.

A sweep is the sequential run over a window of rounds, with the model replaced by its latest outputs. Each
output is corrected for how far its input has moved since, by one number: its gain.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding
from diffsamp.engine.step import Row, State, step
from diffsamp.schedules.predictions import conversions
from diffsamp_kernels import layout
from diffsamp_kernels.layout import BROKEN, MOVED, STILL, Window
from diffsamp_kernels.random import normal, split

# In units of the data's scale. An error made above this level shifts the data's broadest features by
# more than its share of the noise, so the tolerance stops growing with σ there.
TOLERANCE_CEILING = 3.0
# Below this level, corrections lie mostly along directions in which the denoiser follows its input.
FOLLOWING_LEVEL = 6.0


def make_guide(binding: Binding, sigma: Tensor, tolerance: float) -> Tensor:
    """The columns of `layout` for each level. Gains are those of a denoiser whose slope is from 0 to 1."""
    alpha, relative = binding.schedule.alpha(sigma), sigma / binding.schedule.data_scale
    from_input, from_output = (
        part if isinstance(part, Tensor) else torch.full_like(sigma, part)
        for part in conversions(binding.prediction, sigma, alpha)[0]
    )
    flat, per_slope = -from_input / from_output, 1 / (alpha * from_output)
    steep, usual = flat + per_slope, flat + per_slope / (1 + (relative / FOLLOWING_LEVEL) ** 2)
    limit = tolerance * alpha * sigma / (1 + relative / TOLERANCE_CEILING)
    return torch.stack(
        [alpha, from_input, from_output, flat.minimum(steep), flat.maximum(steep), usual, limit], -1
    )


def entries(table: Tensor, index: Tensor) -> Tensor:
    """Each sample's numbers for rounds `index`, (·, sample), as (column, ·, sample). The last repeats."""
    schedules = torch.arange(table.shape[1], device=table.device)
    return table[index.clamp(max=len(table) - 1), schedules].movedim(-1, 0)


def levels(window: Window) -> Tensor:
    """The table without its bands, for the columns that they all share."""
    return window.table[:, : window.guide.shape[1]]


def nodes_from(first: Tensor, count: int) -> Tensor:
    return first + torch.arange(count, device=first.device)[:, None]


def _pick(values: Tensor, nodes: Tensor) -> Tensor:
    """values[nodes[·, b], b] for each sample b."""
    count, size = values.shape[1:]
    rows = nodes.clamp(max=len(values) - 1) * count + torch.arange(count, device=nodes.device)
    return values.reshape(-1, size).index_select(0, rows.flatten()).view(*nodes.shape, size)


def measure_gains(window: Window, output: Tensor) -> Window:
    """The secant through each node's last two evaluations, or without those the usual gain."""
    position, shift, usable = window.cursor
    before, guide = nodes_from(shift, len(output)), entries(window.guide, nodes_from(position, len(output)))
    change = _pick(window.seen_x, before).sub_(window.x[: len(output)])
    along = _pick(window.seen_output, before).sub_(output).mul_(change).sum(-1)
    secant = along / torch.linalg.vector_norm(change, dim=-1).square()
    bounded = secant.clamp(guide[layout.LEAST_GAIN], guide[layout.MOST_GAIN])
    return window._replace(
        gain=torch.where((before < usable) & secant.isfinite(), bounded, guide[layout.USUAL_GAIN])
    )


def scan(
    window: Window,
    output: Tensor,
    keys: Tensor | None,
    band: Tensor | None,
    path: Callable[[Tensor], Tensor] | None = None,
) -> Window:
    """Step through the window, and judge each node."""
    (position, shift, _), (nodes, _, size) = window.cursor, output.shape
    index, depth = nodes_from(position, nodes), window.table.shape[2] - layout.WEIGHTS
    if band is None:
        table = entries(window.table, index).transpose(0, 1)[..., None]
    else:
        table = window.table[index.clamp(max=len(window.table) - 1)].movedim(-1, 1)
    noises: dict[int, Tensor] = {}
    if path is not None:
        noises = dict(enumerate(path(index)))
    elif keys is not None:
        # Finding the few noisy nodes would make another device wait.
        noisy = table[:, layout.NOISE].flatten(1).any(1) if keys.is_cpu else slice(None)
        which = torch.arange(nodes, device="cpu")[noisy].tolist()
        noises = dict(zip(which, normal(split(keys, index[noisy]), size), strict=True))

    past = _pick(window.history, nodes_from(shift, depth - 1)).unbind()
    state, swept, history, distances = State(window.x[0], past[::-1]), [window.x[0]], list(past), []
    for node, (columns, seen, answer, gain) in enumerate(
        zip(table, window.x, output, window.gain[..., None], strict=False)
    ):
        moved = state.x - seen
        distances.append(torch.linalg.vector_norm(moved, dim=-1))
        row = Row.of((columns if band is None else columns.index_select(2, band)).unbind())
        state = step(row, state, torch.addcmul(answer, gain, moved), noises.get(node))
        swept.append(state.x)
        history += state.history[:1]
    states = torch.stack(swept)
    still = torch.stack(distances) / size**0.5 <= entries(window.guide, index)[layout.LIMIT]
    return window._replace(
        seen_x=window.x,
        seen_output=output,
        swept=states,
        history=torch.stack(history) if history else window.history,
        verdict=torch.where(states[1:].sum(-1).isfinite(), torch.where(still, STILL, MOVED), BROKEN),
    )


def settle(window: Window) -> Window:
    """Move each sample's cursor past its leading nodes whose inputs were still."""
    position = window.cursor[layout.POSITION]
    verdict = window.verdict.where(nodes_from(position, len(window.verdict)) < len(window.table), BROKEN)
    shift, usable = (flags.cumprod(0).sum(0) for flags in (verdict == STILL, verdict != BROKEN))
    return window._replace(cursor=torch.stack([position + shift, shift, usable]))


def slide(window: Window) -> Window:
    """Bring the inputs to where the cursor is. Nodes that enter get DDIM's guess from the last usable one."""
    position, shift, usable = window.cursor
    width, last, first = len(window.x), (usable - 1).clamp(min=0)[None], position - shift
    corrected = _pick(window.swept, last)
    moved = corrected - _pick(window.seen_x, last)
    answer = _pick(window.seen_output, last).addcmul_(_pick(window.gain[..., None], last), moved)
    guide = entries(window.guide, first + last)[..., None]
    data = guide[layout.DATA_FROM_INPUT] * corrected + guide[layout.DATA_FROM_OUTPUT] * answer

    before, index, end = nodes_from(shift, width), nodes_from(position, width), (first + usable)[None]
    own, entering = entries(levels(window), index), before > usable
    shrink = (own[layout.SIGMA] / entries(levels(window), end)[layout.SIGMA]).clamp(max=1)
    alpha, end_alpha = (entries(window.guide, rounds)[layout.ALPHA] for rounds in (index, end))
    x = _pick(window.swept, before.minimum(usable))
    x.mul_(torch.where(entering, alpha * shrink / end_alpha, 1)[..., None])
    x.addcmul_(torch.where(entering, alpha * (1 - shrink), 0)[..., None], data.where(usable[:, None] > 0, 0))
    return window._replace(x=x, time=own[layout.TIME])
