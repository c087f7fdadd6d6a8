"""A mixture's denoiser or score as one Triton kernel, for samples small enough to stay in registers.

Distances come from differences, which do not cancel at small σ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffsamp_kernels.mixture import Components

TILE = 2048  # samples × components × elements
FEWEST_SAMPLES = 4  # that share each load of the means
PROGRAMS = 2048  # enough to fill a large GPU
FEWEST_TILES = 32  # in one program's share of the components; fewer would not pay for the merge


@triton.jit
def mixture_kernel(
    x: tl.tensor,
    sigma: tl.tensor,
    log_weights: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    result: tl.tensor,
    peaks: tl.tensor,
    log_masses: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    components: tl.tensor,
    share: tl.tensor,
    SHARED: tl.constexpr,
    SCORE: tl.constexpr,
    SAMPLES: tl.constexpr,
    COMPONENTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    samples = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    elements = tl.arange(0, ELEMENTS)[None, :]
    offsets = samples[:, None] * size + elements
    inside = (samples[:, None] < count) & (elements < size)
    points = tl.load(x + offsets, inside, other=0.0)
    level = tl.load(sigma + samples, samples < count, other=1.0)[:, None]

    peak = tl.full((SAMPLES,), -3e38, tl.float32)  # finite, since a whole tile may have no weight
    mass = tl.zeros((SAMPLES,), tl.float32)
    total = tl.zeros((SAMPLES, ELEMENTS), tl.float32)
    part = tl.program_id(1).to(tl.int64)
    for first in range(0, share, COMPONENTS):
        which = part * share + first + tl.arange(0, COMPONENTS)
        exists = which < components
        places = which[:, None] * size + elements
        centres = tl.load(means + places, exists[:, None] & (elements < size), other=0.0)[None, :, :]
        variance = tl.load(variances + (which * 0 if SHARED else which), exists, other=1.0)[None, :]
        spread = variance + level * level
        away = points[:, None, :] - centres
        logits = tl.load(log_weights + which, exists, other=float("-inf"))[None, :]
        logits = logits - 0.5 * tl.sum(away * away, 2) / spread
        if not SHARED:
            logits -= 0.5 * size * tl.log(spread)
        higher = tl.maximum(peak, tl.max(logits, 1))
        fade, posterior = tl.exp(peak - higher), tl.exp(logits - higher[:, None])
        if SCORE:
            terms = (-posterior / spread)[:, :, None] * away
        else:
            terms = posterior[:, :, None] * (centres + (variance / spread)[:, :, None] * away)
        peak = higher
        mass = mass * fade + tl.sum(posterior, 1)
        total = total * fade[:, None] + tl.sum(terms, 1)
    mass = tl.maximum(mass, 1e-30)
    tl.store(result + part * count * size + offsets, total / mass[:, None], inside)
    if log_masses is not None:
        tl.store(peaks + part * count + samples, peak, samples < count)
        tl.store(log_masses + part * count + samples, tl.log(mass), samples < count)


def tile_shape(total: int, size: int) -> dict[str, int]:
    elements = triton.next_power_of_2(size)
    components = min(triton.next_power_of_2(total), TILE // (FEWEST_SAMPLES * elements))
    return {
        "SAMPLES": min(64, TILE // (components * elements)),
        "COMPONENTS": components,
        "ELEMENTS": elements,
    }


def fused_estimate(x: Tensor, sigma: Tensor, components: Components, score: bool) -> Tensor:
    (count, size), total = x.shape, len(components.means)
    tile = tile_shape(total, size)
    blocks, tiles = -(-count // tile["SAMPLES"]), -(-total // tile["COMPONENTS"])
    # Too few samples would leave the device idle, so programs then share out the components too.
    share = tile["COMPONENTS"] * min(tiles, max(FEWEST_TILES, -(-tiles * blocks // PROGRAMS)))
    parts = -(-total // share)
    result = x.new_empty(parts, count, size)
    peaks, log_masses = x.new_empty(2, parts, count) if parts > 1 else (None, None)
    with torch.cuda.device_of(x):
        mixture_kernel[blocks, parts](
            *(
                x.contiguous(),
                sigma.contiguous(),
                components.log_weights,
                components.means,
                components.variances,
            ),
            *(result, peaks, log_masses, count, size, total, share),
            SHARED=len(components.variances) == 1,
            SCORE=score,
            **tile,
        )
    if peaks is None:
        return result[0]
    # Peaks can be so large that adding a logarithm to them would round it away.
    return (result * (peaks - peaks.amax(0) + log_masses).softmax(0)[..., None]).sum(0)
