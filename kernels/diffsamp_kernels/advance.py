"""One round of any plan, in PyTorch. `advance_triton` does the same in one kernel.

With P nodes a round, B samples, E elements a sample and K rounds of history:

    history[round % K, p] = from_input[p]·x[p] + from_output[p]·output[p]
    x_next[p] = carry[p]·x[0] + Σ weights[p, k·P + q]·history[k, q] + noise[p]·z(key, round)

`row` holds those numbers, shaped (P, B or 1, WEIGHTS + K·P), in the columns below. With
`band`, an index for each element, its second dimension counts bands and not samples, and
only the carry and the weights may differ along it.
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
    columns = row.permute(2, 0, 1)[: WEIGHTS + filled, ..., None]
    if band is not None:  # only the carry and the weights differ from band to band
        columns, by_band = columns[:, :, :1], columns[:, :, None, :, 0]
        band = band.long().expand(nodes, 1, size)
    numbers = columns.unbind()

    def weight(column: int) -> Tensor:
        return numbers[column] if band is None else by_band[column].gather(2, band)

    torch.mul(x, numbers[FROM_INPUT], out=history[index % depth]).addcmul_(output, numbers[FROM_OUTPUT])
    result = x[:1] * weight(CARRY)
    for column, term in enumerate(history.flatten(0, 1)[:filled].unbind(), WEIGHTS):
        result.addcmul_(term, weight(column))
    if keys is not None:
        result.addcmul_(normal(split(keys, index), size), numbers[NOISE])
    return result
