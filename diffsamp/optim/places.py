"""Where each chunk of losses lies in its step's weight vector. These are pure functions of plain values.

A step has one vector. It is cut into equal slots, one for each micro-batch, unless the caller places the
chunks. A pass goes once through the step's examples; some methods make several before they step.
"""

import math
from typing import Any, NamedTuple

State = dict[str, Any]

# More passes than any method makes, or than a GradScaler skips before it finds its scale.
MOST_PASSES = 100

BETWEEN_STEPS: State = {
    "length": 0,  # of the vector drawn since the last step; 0 if there is none
    "used": 0,  # entries of that vector, in this pass
    "slots": 0,  # that it is cut into; 0 if the caller places the chunks
    "planned": 0,  # micro-batches in a full step; 0 if none is under way
    "passes": 0,
    "held": False,  # whether this pass has left gradients
    "widest": 0,  # micro-batch of this step, over all ranks
}
NEW: State = {
    "steps": 0,
    "draws": 0,
    "width": 0,  # the last step's `widest`
    "early": [-1, 0, 0],  # the last early step, the steps since the one before, and its micro-batches
    **BETWEEN_STEPS,
}


class Place(NamedTuple):
    """The entries `start` to `start + width` are spread over `examples`, and the chunk's begin at `first`."""

    start: int
    width: int
    examples: int
    first: int


def next_pass(state: State) -> State:
    if state["passes"] >= MOST_PASSES:
        raise RuntimeError(
            f"msgd_mean made {MOST_PASSES} passes without a step() of this optimizer, all with the same "
            "weights: call step(), or use sample_weights for independent draws"
        )
    return {**state, "used": 0, "held": False, "passes": state["passes"] + 1}


def _is_through(state: State) -> bool:
    """A step that was expected early and goes on takes its slots again, within the same pass."""
    end = state["length"] // state["slots"] * state["planned"] if state["slots"] else state["length"]
    return 0 < end <= state["used"]


def _opened(state: State, length: int, slots: int, planned: int) -> State:
    draws = state["draws"] + (not state["length"])
    return {**state, "draws": draws, "length": length, "slots": slots, "planned": planned}


def in_turn(state: State, size: int, accumulate: int, rank: int, ranks: int) -> tuple[State, Place]:
    """The state after the next micro-batch, which has `size` examples on each rank, and its place."""
    examples = size * ranks
    if _is_through(state):
        state = next_pass(state)
    if not (state["used"] and state["planned"]):
        last, period, chunks = state["early"]
        # Epochs repeat, so an early step is expected as long after the last as that was after its own.
        slots = min(chunks, accumulate) if state["steps"] == last + period else accumulate
        # A short batch may open the step, and full ones follow.
        width = max(examples, state["width"]) if slots > 1 else examples
        state = _opened({**state, "used": 0}, width * slots, slots, accumulate)
    elif not state["slots"]:
        raise ValueError("pass n= and offset= to msgd_mean for every chunk of a step, or for none")
    width = state["length"] // state["slots"]
    place = Place(state["used"] % state["length"], width, examples, rank * size)
    return {**state, "used": state["used"] + width, "widest": max(state["widest"], examples)}, place


def as_told(
    state: State, size: int, accumulate: int, n: int | None, offset: int | None, ranks: int
) -> tuple[State, Place]:
    """The state after a chunk of `size` examples that starts at `offset` of `n`, and its place."""
    if _is_through(state):
        state = next_pass(state)
    if n is None or offset is None or not 0 <= offset <= n - size or (state["used"] and n != state["length"]):
        raise ValueError(
            f"pass both n= (the same throughout a step) and offset= (at most n − {size}, the size of the "
            f"chunk), but got n={n} and offset={offset}"
        )
    state = _opened(state, int(n), 0, accumulate)
    share = size if ranks == 1 else math.ceil(n / accumulate)  # of this micro-batch, over all ranks
    return {**state, "used": state["used"] + share}, Place(offset, size, size, 0)


def closed(state: State) -> State:
    """The state once the step's gradient is final, which remembers a step that came early."""
    if not state["slots"]:
        return state
    chunks = state["used"] * state["slots"] // state["length"]
    early = [state["steps"], state["steps"] - state["early"][0], chunks]
    return {
        **state,
        "slots": 0,
        "planned": 0,
        "early": early if 0 < chunks < state["planned"] else state["early"],
    }


def stepped(state: State) -> State:
    return {**state, **BETWEEN_STEPS, "steps": state["steps"] + 1, "width": state["widest"]}
