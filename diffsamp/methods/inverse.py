"""Plans whose levels rise: from a run's result to its start.

Their weights are fitted, under `auto`'s prior, to retrace the states of that very run. So its own errors are
undone too. A miss counts by what it does to the data that come back.
"""

import numpy as np

from diffsamp.methods import make_plan
from diffsamp.methods.auto import DEPTH, LONGEST_FIT, fit_round, prior_for
from diffsamp.methods.constants import family
from diffsamp.methods.grids import snapped
from diffsamp.methods.prior import MEAN, OWN_NOISE, START
from diffsamp.methods.references import unipc
from diffsamp.plans import DENOISED, Plan, TablePlan
from diffsamp.schedules import NoiseSchedule

NEARLY_CLEAN = 0.02  # of the next level; ComfyUI puts 0.0001 in place of zero
# Both runs meet much the same flaws in the network, the more so the fewer their calls. So below this many,
# the prior's allowance for flaws shrinks.
FULLY_FLAWED = 20
POINT_SHARE = 0.1  # of a point mass's usual importance; a run's result says nothing of the noise along it
# Where a run thins out at its lowest levels, its inverse needs more calls there. Flows lose by that.
FEWEST_MOVED, THIN, CROWDING, FINE_FACTOR = 16, 1.5, 1.4, 5


def _crowded(rising: np.ndarray, schedule: NoiseSchedule) -> np.ndarray | None:
    """As many levels, with the same ends, and more of them low down; or None if these will do."""
    logs, calls = np.log(rising[:-1]), len(rising) - 1
    if (
        calls < FEWEST_MOVED
        or family(schedule) == "flow"
        or logs[1] - logs[0] < THIN * np.median(np.diff(logs))
    ):
        return None
    places = np.linspace(0, 1, calls) ** CROWDING * (calls - 2)
    falling = np.append(rising[-1], np.exp(np.interp(places, np.arange(calls), logs))[::-1])
    levels = snapped(np.append(falling, 0), schedule, spread=True)[-2::-1]
    return levels if (np.diff(levels) > 0).all() else None


def inverse_of(
    forward: Plan, schedule: NoiseSchedule, gain: float = 1.0, anywhere: bool = False
) -> TablePlan:
    """As many calls as `forward` has levels, from `gain` times its result.

    If that run ends at zero, the calls are at its own levels, the last as a corrector. Else one lower.
    If they may be `anywhere`, they are where they gain most.
    """
    falling = forward.levels()
    kept = np.unique(falling, return_index=True)[1]
    kept = np.append(kept[1:], 0) if falling[-1] == 0 else kept
    sigmas, steps, scale = falling[kept], len(kept) - 1, schedule.data_scale
    if steps > LONGEST_FIT:
        return _polynomial(sigmas, schedule)
    levels, unit = sigmas / scale, np.eye(OWN_NOISE + steps)
    moved = _crowded(sigmas, schedule) if anywhere and falling[-1] == 0 else None
    prior = prior_for(schedule, np.append(levels[-2::-1], 0), 1 if moved is None else FINE_FACTOR)
    mean = prior.constants.mean * schedule.offset * unit[MEAN]

    states, outputs = [prior.trajectory(levels[-1]) * unit[START]], list[np.ndarray]()
    rounds = forward.at(np.arange(forward.rounds)[:, None])
    for sigma, carry, weights in zip(
        falling, rounds.carry.flatten().tolist(), rounds.weights.flatten(1).numpy(), strict=False
    ):
        data = prior.denoised(states[-1], sigma / scale, mean)
        outputs = [forward.basis[0] * data + forward.basis[1] * (states[-1] - data) / sigma, *outputs][
            : len(weights)
        ]
        states.append(carry * states[-1] + np.tensordot(weights[: len(outputs)], outputs, 1))

    wanted = [states[place] for place in kept]
    if moved is not None:
        nearest = np.abs(np.log(moved[:, None] / sigmas)).argmin(1)
        wanted = [
            mean + (wanted[place] - mean) * prior.trajectory(sigma / scale) / prior.trajectory(levels[place])
            for sigma, place in zip(moved, nearest, strict=True)
        ]
        sigmas, levels = moved, moved / scale

    state, outputs, table = gain * states[-1], [], np.zeros((steps, 1 + min(DEPTH, steps)))
    spacings = np.abs(np.diff(np.log(levels[:-1]))) if steps > 1 else np.ones(1)
    for step in range(steps):
        (sigma, following), output = levels[step : step + 2], prior.denoised(state, levels[step], mean)
        off_course = (state - wanted[step])[:, START, None]
        output[:, OWN_NOISE + step] = min(1, steps / FULLY_FLAWED) * prior.output_noise(
            sigma, spacings[max(step - 1, 0)], off_course
        )
        # A flow's velocity. On the way up, a history of estimates alone would make small errors grow.
        outputs = [(state - output) / sigma - output, *outputs[: DEPTH - 1]]
        terms = np.stack([state, *outputs])
        euler = np.pad([1 + following, following - sigma], (0, len(terms) - 2)) / (1 + sigma)
        importance = prior.importance(following)
        importance[-1] *= POINT_SHARE
        weights = fit_round(terms, wanted[step + 1], importance, euler, np.zeros(len(outputs)), False)
        table[step, : len(terms)], state = weights, np.tensordot(weights, terms, 1)
    return TablePlan.sequential(sigmas, table[:, 0], scale * table[:, 1:], (-1 / scale, 1.0))


def inverse_on(rising: np.ndarray, schedule: NoiseSchedule, method: str) -> TablePlan:
    """Of that method's run on these levels, backwards. A first level that is next to nothing means zero."""
    lowest = rising[0] if rising[0] >= NEARLY_CLEAN * rising[1] else 0
    return inverse_of(make_plan(schedule, method, sigmas=np.append(rising[:0:-1], lowest)), schedule)


def _polynomial(sigmas: np.ndarray, schedule: NoiseSchedule) -> TablePlan:
    if sigmas[-1] > sigmas[-2]:
        return unipc(sigmas, schedule, order=3)
    plan = unipc(sigmas[:-1], schedule, order=3)
    carry, weights = np.append(plan.carry, 1), np.pad(plan.weights[:, 0, :, 0], ((0, 1), (0, 0)))
    return TablePlan.sequential(sigmas, carry, weights, DENOISED)
