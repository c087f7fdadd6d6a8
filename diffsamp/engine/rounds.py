"""The arithmetic of one round, on whichever kernel the device has."""

import torch
from torch import Tensor

from diffsamp.bands import Transform
from diffsamp_kernels import advance as twin
from diffsamp_kernels import uses_triton


def advance_round(
    x: Tensor,
    output: Tensor,
    history: Tensor,
    row: Tensor,
    keys: Tensor | None,
    index: int,
    bands: Transform | None,
    input_dtype: torch.dtype,
    into: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The next state, and the same in `input_dtype`. The Triton path can write both `into` given buffers."""
    dtype, band = history.dtype, None
    if bands is not None:
        x, output, band = bands.forward(x), bands.forward(output), bands.band
    if not uses_triton(history.device, dtype):
        state = twin.advance(x.to(dtype), output.to(dtype), history, row, keys, index, band)
        state = state if bands is None else bands.inverse(state)
        return state, state.to(input_dtype)

    from diffsamp_kernels.advance_triton import advance

    if into is None:
        state = torch.empty_like(history[0])
        into = state, state if input_dtype == dtype else torch.empty_like(state, dtype=input_dtype)
    state, cast = into
    advance(x, output, history, row, keys, state, None if cast is state or bands else cast, band)
    if bands is not None:
        cast.copy_(state.copy_(bands.inverse(state)))
    return into
