"""How the engine and the kernels lay out the numbers that they share."""

from typing import NamedTuple

from torch import Tensor

# Columns of a plan's table. From WEIGHTS on, there is one for each age and node, newest first.
TIME, SIGMA, ROUND, FROM_INPUT, FROM_OUTPUT, CARRY, NOISE, WEIGHTS = range(8)

# Columns of a sweep's guide. A gain is how the model's output follows its input.
ALPHA, DATA_FROM_INPUT, DATA_FROM_OUTPUT, LEAST_GAIN, MOST_GAIN, USUAL_GAIN, LIMIT, GUIDE_COLUMNS = range(8)

# Rows of a window's cursor: the rounds settled so far, and the nodes that the latest sweep settled and
# that it took to a finite result.
POSITION, SHIFT, USABLE, CURSOR_ROWS = range(4)

# What a sweep found at a node: no finite result, an input that moved past its limit, or neither.
BROKEN, MOVED, STILL = range(3)


class Window(NamedTuple):
    """Consecutive rounds of a sequential plan: W nodes of B samples, each of E elements.

    With bands, elements are the samples' coefficients.
    """

    table: Tensor  # (round, 1 or B or band, column)
    guide: Tensor  # (round, 1 or B, column)
    cursor: Tensor  # (row, B)
    x: Tensor  # (W, B, E): the inputs to evaluate next
    time: Tensor  # (W, B)
    # The rest is what the latest sweep left, for the nodes where the window was then.
    seen_x: Tensor  # (W, B, E)
    seen_output: Tensor  # (W, B, E)
    gain: Tensor  # (W, B)
    swept: Tensor  # (W + 1, B, E): each node's corrected input, and the last one's result
    history: Tensor  # (depth − 1 + W, B, E): stored outputs, oldest first
    verdict: Tensor  # (W, B)
