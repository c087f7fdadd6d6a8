"""Plans whose levels rise: from a run's result to its start.

Their weights are fitted, under `auto`'s prior, to retrace the states of that very run. So its own errors are
undone too. Both runs call the network at the same levels and nearly the same states, and so meet the same
flaws in it. A miss counts by what it does to the data that come back.
"""

import numpy as np

from diffsamp.methods import make_plan
from diffsamp.methods.auto import LONGEST_FIT, fit_round, prior_for
from diffsamp.methods.prior import MEAN, OWN_NOISE, START
from diffsamp.methods.references import unipc
from diffsamp.plans import DENOISED, Plan, TablePlan
from diffsamp.schedules import NoiseSchedule

NEARLY_CLEAN = 0.02  # of the next level; ComfyUI puts 0.0001 in place of zero
POINT_SHARE = 0.01  # of a point mass's usual importance; a run's result says nothing of the noise along it
DEPTH, FEWEST_MOVED = 12, 30
FULLY_FLAWED = 20  # steps; a shorter run's error is mostly from their length
# On `auto`'s constants. `python -m benchmarks.tuning.inverse` sets them.
FACTORS = {
    "roughness": 2.9,
    "network_noise": 2.8,
    "jitter": 5.2,
    "smallest": 0.7,
    "size_tilt": 0.64,
    "sharp_weight": 1.9,
    "fine_weight": 1.8,
    "forgetting": 0.9,
    "curvature": 0.22,
}


def inverse_of(
    forward: Plan, schedule: NoiseSchedule, gain: float = 1.0, anywhere: bool = False
) -> TablePlan:
    """As many calls as `forward` has levels, from `gain` times its result.

    If that run ends at zero, the calls are at its own levels, the last as a corrector. Else one lower.
    If they may be `anywhere`, a long run gives up two high ones to undo the last denoising more fully.
    """
    key = "inverse", schedule, gain, anywhere
    return forward.kept.get(key, lambda: _fitted(forward, schedule, gain, anywhere))


def _fitted(forward: Plan, schedule: NoiseSchedule, gain: float, anywhere: bool) -> TablePlan:
    falling = forward.levels()
    kept = np.unique(falling, return_index=True)[1]
    kept = np.append(kept[1:], 0) if falling[-1] == 0 else kept
    sigmas, steps, scale = falling[kept], len(kept) - 1, schedule.data_scale
    if steps > LONGEST_FIT:
        return _polynomial(sigmas, schedule)
    levels, unit = sigmas / scale, np.eye(OWN_NOISE + 2 * steps + 1)
    prior = prior_for(schedule, np.append(levels[-2::-1], 0), FACTORS)
    mean = prior.constants.mean * schedule.offset * unit[MEAN]
    spacings = np.abs(np.gradient(np.log(levels[:-1]))) if steps > 1 else np.ones(1)

    if anywhere and steps >= FEWEST_MOVED and falling[-1] == 0:
        kept = np.concatenate([kept[[0, 0]], np.delete(kept, [-4, -2])])

    def denoised(state: np.ndarray, level: float) -> np.ndarray:
        place = int(np.searchsorted(levels, level))
        flaw = min(1, steps / FULLY_FLAWED) * prior.output_noise(
            level, spacings[min(place, steps - 1)], 0 * prior.size
        )
        return prior.denoised(state, level, mean) + flaw[:, None] * unit[OWN_NOISE + place]

    states, outputs = [prior.trajectory(levels[-1]) * unit[START]], list[np.ndarray]()
    rounds = forward.at(np.arange(forward.rounds)[:, None])
    for sigma, carry, weights in zip(
        falling, rounds.carry.flatten().tolist(), rounds.weights.flatten(1).numpy(), strict=False
    ):
        data = denoised(states[-1], sigma / scale)
        outputs = [forward.basis[0] * data + forward.basis[1] * (states[-1] - data) / sigma, *outputs][
            : len(weights)
        ]
        states.append(carry * states[-1] + np.tensordot(weights[: len(outputs)], outputs, 1))

    state, outputs, table = gain * states[-1], [], np.zeros((steps, 1 + min(DEPTH, steps)))
    for step in range(steps):
        sigma, following = falling[kept[step : step + 2]] / scale
        output = denoised(state, sigma)
        # Off the run's course, it meets flaws of its own too.
        off_course = (state - states[kept[step]])[:, START]
        output[:, -1 - step] = prior.constants.curvature * prior.slope(sigma)[:, 0] * off_course
        # A flow's velocity. On the way up, a history of estimates alone would make small errors grow.
        outputs = [(state - output) / sigma - output, *outputs[: DEPTH - 1]]
        terms = np.stack([state, *outputs])
        euler = np.pad([1 + following, following - sigma], (0, len(terms) - 2)) / (1 + sigma)
        importance = prior.importance(following)
        importance[-1] *= POINT_SHARE
        weights = fit_round(terms, states[kept[step + 1]], importance, euler, np.zeros(len(outputs)), False)
        table[step, : len(terms)], state = weights, np.tensordot(weights, terms, 1)
    return TablePlan.sequential(falling[kept], table[:, 0], scale * table[:, 1:], (-1 / scale, 1.0))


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
