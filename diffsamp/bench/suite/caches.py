"""diffusers' feature caches on the suite's transformer. Their cost is counted in full model calls."""

import ast
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.testbed import FINALISTS, Testbed
from diffsamp.sampling import sample
from diffsamp.support.seeds import randn

STEPS = (7, 10, 14, 20, 28, 40, 56, 80)
# Pipelines use Euler's method; the other gives the caches a better chance.
SOLVERS = {"Euler": 1, "iPNDM-2": 2}
LEAST_SAVING = 0.1  # a setting that skips less is the plain solver, which is a peer already
CALIBRATION_SEED, CALIBRATION_COUNT = 7, 10

Enable = Callable[[Any, int], None]  # (the model, its number of steps)


class Cached(NamedTuple):
    name: str
    cost: float
    errors: Tensor


def _taylor_seer(interval: int, order: int, whole_blocks: bool, model: Any, steps: int) -> None:
    from diffusers.hooks import TaylorSeerCacheConfig, apply_taylorseer_cache

    # Its lite mode looks for a last layer of another name than DiT's.
    lite = {"skip_predict_identifiers": [r"transformer_blocks\.\d+"], "cache_identifiers": ["proj_out_2"]}
    config = TaylorSeerCacheConfig(
        interval, max_order=order, taylor_factors_dtype=torch.float32, **(lite if whole_blocks else {})
    )
    apply_taylorseer_cache(model.fn.dit, config)


def _first_block(threshold: float, model: Any, steps: int) -> None:
    from diffusers.hooks import FirstBlockCacheConfig, apply_first_block_cache

    apply_first_block_cache(model.fn.dit, FirstBlockCacheConfig(threshold))


def _magnitude(settings: dict[str, Any], model: Any, steps: int) -> None:
    from diffusers.hooks import MagCacheConfig, apply_mag_cache

    if "calibrate" not in settings:
        noise = randn((CALIBRATION_COUNT, *model.shape), CALIBRATION_SEED).to(model.device)
        with redirect_stdout(io.StringIO()) as printed:  # its only way of handing over what it measured
            calibrating = partial(_magnitude, {"calibrate": True})
            cached_run(calibrating, 1, steps, model.for_rows(torch.arange(len(noise))), noise)
        settings = settings | {"mag_ratios": ast.literal_eval(printed.getvalue().strip().splitlines()[-1])}
    apply_mag_cache(model.fn.dit, MagCacheConfig(num_inference_steps=steps, **settings))


def settings() -> Iterator[tuple[str, Enable]]:
    for interval, order, whole in (2, 1, False), (3, 2, False), (2, 1, True), (2, 2, True), (4, 2, True):
        name = f"TaylorSeer{' lite' * whole} of order {order}, every {interval}"
        yield name, partial(_taylor_seer, interval, order, whole)
    for threshold in 0.05, 0.1, 0.2:
        yield f"FirstBlockCache {threshold}", partial(_first_block, threshold)
    for threshold in 0.06, 0.2:
        yield f"MagCache {threshold}", partial(_magnitude, {"threshold": threshold})


def cached_run(enable: Enable, order: int, steps: int, model: Any, noise: Tensor) -> Tensor:
    """Each sample, flattened, and then the cost: the linear layers' work over that of the first call."""
    from diffusers.models.cache_utils import CacheMixin

    def count(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        work[-1] += inputs[0].numel() * layer.out_features

    work: list[int] = []
    model = model.apart()
    model.fn = deepcopy(model.fn)
    enable(model, steps)
    model.fn.register_forward_pre_hook(lambda *_: work.append(0))
    for layer in model.fn.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(count)
    options: dict[str, Any] = {"method": "ipndm", "order": order, "grid": "time", "steps": steps}
    with CacheMixin.cache_context(model.fn.dit, "both"):
        # One call must hold every row, since the caches count calls.
        samples = sample(model, noise=noise, graph=False, max_rows=2 * len(noise), **options).samples
    return nn.functional.pad(samples.flatten(1), (0, 1), value=sum(work) / work[0])


def best_caches(testbed: Testbed, budgets: list[int]) -> dict[int, Cached]:
    """For each number of full calls, the best setting that costs no more on the first block."""

    def run(name: str, count: int) -> Cached:
        found = testbed.cached(name, runs[name], count)
        samples, reference = found[:, :-1], testbed.reference[:count].flatten(1)
        return Cached(name, float(found[:, -1].mean()), errors(samples, reference).cpu())

    runs, useful = {}, []
    for (cache, enable), (solver, order) in product(settings(), SOLVERS.items()):
        for steps in STEPS:
            name = f"{cache} on {steps} steps of {solver}"
            runs[name] = partial(cached_run, enable, order, steps)
            screened = run(name, min(testbed.block, len(testbed.noise)))
            if screened.cost > max(budgets):
                break
            useful += [screened] * (screened.cost <= (1 - LEAST_SAVING) * steps)
    useful.sort(key=lambda each: float(each.errors.mean()))
    finalists = {budget: [each for each in useful if each.cost <= budget][:FINALISTS] for budget in budgets}
    return {
        budget: min(
            (run(each.name, len(testbed.noise)) for each in few), key=lambda each: float(each.errors.mean())
        )
        for budget, few in finalists.items()
        if few
    }
