"""One round of any plan, in PyTorch. `advance_triton` does the same in one kernel.

With P nodes a round, B samples, E elements a sample and K rounds of history:

    history[round % K, p] = from_input[p]·x[p] + from_output[p]·output[p]
    x_next[p] = carry[p]·x[0] + Σ weights[p, k·P + q]·history[k, q] + noise[p]·z(key, round)

`row` holds those numbers, shaped (P, B or 1, WEIGHTS + K·P), in the columns below. With
`band`, an index for each element, its second dimension counts bands and not samples.
"""

import torch
from torch import Tensor

from diffsamp_kernels.random import normal, split

TIME, FROM_INPUT, FROM_OUTPUT, CARRY, NOISE, ROUND, WEIGHTS = range(7)


def advance(
    x: Tensor,
    output: Tensor,
    history: Tensor,
    row: Tensor,
    keys: Tensor | None,
    index: int,
    band: Tensor | None = None,
) -> Tensor:
    """Return the next inputs, (P, B, E), in the dtype of `history`, (K, P, B, E), which is updated.

    `keys` is None in a round without noise. `index` repeats the ROUND column on the host.
    """
    depth, nodes, _, size = history.shape
    filled = min(index + 1, depth) * nodes
    used = row[..., : WEIGHTS + filled]
    columns = used.permute(2, 0, 1)[..., None] if band is None else used.permute(2, 0, 1)[:, :, None, band]
    _, from_input, from_output, carry, noise, _, *weights = columns.unbind()
    torch.mul(x, from_input, out=history[index % depth]).addcmul_(output, from_output)
    result = x[:1] * carry
    for term, weight in zip(history.flatten(0, 1).unbind(), weights, strict=False):
        result.addcmul_(term, weight)
    if keys is not None:
        result.addcmul_(normal(split(keys, index), size), noise)
    return result
