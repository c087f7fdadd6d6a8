"""M-SGD for any optimizer: `attach` gives it weights, and `msgd_mean` applies them to the losses.

All state is plain values in `param_groups[0]`, which checkpoints save and wrappers pass through: `m`, and
the dictionary `msgd`. That one is replaced and never changed in place, since `state_dict()` shares it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from diffsamp.optim import places
from diffsamp.optim.fitting import early_scale, factors_at
from diffsamp.optim.rows import PerRow, Seeds, column, on_host
from diffsamp.optim.weights import checked_m, sample_weights, seeds_for

FORMAT_VERSION = 1

Schedule = Callable[[int], PerRow]
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

# Keeps the counters out of compiled graphs. `torch.compiler.disable` would import the compiler right away.
eager = torch._disable_dynamo

# A small draw costs launches and not arithmetic, so several are made at once and kept for the next steps.
_BLOCK_DRAWS, _BLOCK_WEIGHTS = 16, 16384
_blocks: WeakKeyDictionary[Optimizer, tuple] = WeakKeyDictionary()


def attach(
    optimizer: AnyOptimizer,
    m: PerRow | Schedule,
    law: str = "gaussian",
    *,
    seed: Seeds = 0,
    accumulate: int = 1,
) -> AnyOptimizer:
    """Make `optimizer` train with the noise of batch size `m`, through `msgd_mean`, and return it.

    Args:
        m: The batch size to imitate, or a function from the number of steps taken to it.
        law: One of `LAWS`.
        seed: Fixes the weights. Every rank must pass the same one. A list, one a replica, trains `Replicas`.
        accumulate: The number of micro-batches in a step, on each rank.
    """
    if type(optimizer).__module__.startswith(("accelerate", "lightning", "pytorch_lightning")):
        raise TypeError("call attach() on the optimizer itself, before Accelerate or Lightning wraps it")
    if any("msgd" in group for group in optimizer.param_groups):
        raise ValueError("this optimizer has M-SGD weights already; set param_groups[0]['m'] to change m")
    if any("m" in group for group in optimizer.param_groups):
        raise ValueError("all parameter groups share one m: pass it as an argument, and not in a group")
    sizes = checked_m(m(0) if callable(m) else m, law)
    state = {
        "version": FORMAT_VERSION,
        "law": law,
        "seed": seeds_for(sizes, seed).tolist(),
        "accumulate": _checked_accumulate(accumulate),
        **places.NEW,
    }
    optimizer.param_groups[0].update(m=sizes.tolist(), msgd=state)
    Hooks(m if callable(m) else None).register(optimizer)
    return optimizer


@eager
def msgd_mean(
    losses: Tensor,
    optimizer: Optimizer,
    *,
    accumulate: int | None = None,
    n: int | None = None,
    offset: int | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Use in place of `losses.mean()`: it has the same value, and the M-SGD gradient.

    The micro-batches and ranks of a step take their slices of one weight vector, and further passes
    before `step()` get the same one. Without gradients nothing is drawn.

    Args:
        losses: One loss an example, `(b,)`. For replicas `(R, b)`, and the result is `(R,)`.
        optimizer: An `MSGD`, an attached optimizer, or a wrapper of either.
        accumulate: Overrides the optimizer's setting.
        n, offset: To weigh unequal chunks as one batch: the examples in the step, and this chunk's first.
        group: The data-parallel ranks, if they are not all ranks.
    """
    if losses.ndim == 0:
        raise ValueError('msgd_mean got an already averaged loss: compute it with reduction="none"')
    # Lightning has no optimizer to pass during a test or validation run.
    if not losses.requires_grad and not hasattr(optimizer, "param_groups"):
        return losses.mean(-1)
    state = _state(optimizer)
    replicas = (len(state["seed"]),) if isinstance(state["seed"], list) else ()
    if losses.shape[:-1] != replicas or not losses.numel():
        raise ValueError(
            f"msgd_mean needs one loss an example, shaped {f'({replicas[0]}, n)' if replicas else '(n,)'}, "
            f'but got {tuple(losses.shape)}: use reduction="none", then average over the other dimensions'
        )
    if not (losses.requires_grad and torch.is_grad_enabled()):
        return losses.mean(-1)
    # A copy of an attached optimizer has the state without the hooks, and would never draw again.
    if "_optimizer_step_post_hooks" in vars(optimizer) and "_msgd_hooks" not in vars(optimizer):
        Hooks(None).register(optimizer)

    size = losses.shape[-1]
    accumulate = _checked_accumulate(state["accumulate"] if accumulate is None else accumulate)
    if state["held"] and next(gradients(optimizer), None) is None:  # zero_grad() began the step anew
        state = places.next_pass(state)
    distributed = dist.is_available() and dist.is_initialized()
    rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if distributed else (0, 1)
    if n is None and offset is None:
        after, place = places.in_turn(state, size, accumulate, rank, ranks)
    else:
        after, place = places.as_told(state, size, accumulate, n, offset, ranks)
    vector = _factors(optimizer, after, losses)
    factors = None if vector is None else factors_at(vector, place, size)
    optimizer.param_groups[0]["msgd"] = after
    # A further pass starts from no gradients, unless the caller is accumulating unannounced.
    repeated = accumulate == 1 and after["passes"] > state["passes"]

    @eager
    def weigh(grad: Tensor) -> Tensor:
        if repeated and any(held.any() for held in gradients(optimizer)):
            raise RuntimeError(
                "gradients are being accumulated over several msgd_mean calls, which would imitate a batch "
                "larger than m: pass accumulate=K for K micro-batches a step, or add up the terms of the "
                "loss for each example and call msgd_mean once"
            )
        if accumulate > 1:
            # Runs when the backward pass ends, as DDP's reduction does.
            torch.autograd.Variable._execution_engine.queue_callback(partial(_note_gradients, optimizer))
        return grad if factors is None else (grad * factors).to(grad.dtype)

    # The hook goes on a view, so that other uses of `losses` keep their own gradient.
    view = losses.view_as(losses)
    view.register_hook(weigh)
    if factors is not None and optimizer.param_groups[0].get("line_search_fn"):
        # A line search needs the value whose gradient this is.
        return view.mean(-1) + (losses.detach() * (factors - 1)).mean(-1).to(losses.dtype)
    return view.mean(-1)


@eager
def _note_gradients(optimizer: Optimizer) -> None:
    """Some trainers keep gradients elsewhere until the step, and their absence then shows nothing."""
    held = next(gradients(optimizer), None) is not None
    optimizer.param_groups[0]["msgd"] = _state(optimizer) | {"held": held}


def _factors(optimizer: Optimizer, state: dict[str, Any], losses: Tensor) -> Tensor | None:
    """n times the current weights, or None at m ≥ n, where they are the plain mean's."""
    m, n, law, seed = _shared_m(optimizer), state["length"], state["law"], state["seed"]
    rows = losses.shape[:-1]
    # Blocks start at fixed draws, so a resumed run repeats the arithmetic exactly.
    count = min(_BLOCK_DRAWS, math.ceil(_BLOCK_WEIGHTS / (n * math.prod(rows))))
    block, index = divmod(state["draws"] - 1, count)
    key = (m, n, law, seed, block, losses.device, losses.dtype)
    cached_key, factors = _blocks.get(optimizer, (None, None))
    if key != cached_key:
        sizes, factors = np.minimum(checked_m(m, law), n), None
        if (sizes < n).any():
            seeds = seeds_for(sizes, seed)
            weights = sample_weights(
                n,
                np.tile(sizes, count) if sizes.ndim else sizes,
                law,
                seed=np.tile(seeds, count),
                draw=np.arange(block * count, (block + 1) * count).repeat(seeds.size),
                device=losses.device,
                dtype=torch.promote_types(losses.dtype, torch.float32),
            )
            factors = weights.mul_(n).view(count, *rows, n).unbind()
        _blocks[optimizer] = key, factors
    return None if factors is None else factors[index]


class Hooks:
    """Checks that each step was weighted, follows the schedule of m, and keeps the state through loads."""

    def __init__(self, schedule: Schedule | None) -> None:
        self.schedule = schedule

    def register(self, optimizer: Optimizer) -> None:
        optimizer.register_step_pre_hook(self.before_step)
        optimizer.register_step_post_hook(self.after_step)
        optimizer.register_load_state_dict_pre_hook(self.before_load)
        vars(optimizer)["_msgd_hooks"] = self

    @eager
    def before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            _close_step(optimizer)
            return None
        start = _state(optimizer)

        @eager
        def checked_closure() -> Any:
            # An optimizer that evaluates the closure again must see the same weights.
            optimizer.param_groups[0]["msgd"] = start
            loss = closure()
            _close_step(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], checked_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked_closure}

    @eager
    def after_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        state, first = _state(optimizer), optimizer.param_groups[0]
        if state["length"]:
            first["msgd"] = places.stepped(state)
            if self.schedule:
                first["m"] = checked_m(self.schedule(state["steps"] + 1), state["law"]).tolist()

    def before_load(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        current = _state(optimizer)
        # A stock optimizer's checkpoint has no M-SGD entries, and would erase ours.
        first = {"m": optimizer.param_groups[0]["m"], "msgd": current, **checkpoint["param_groups"][0]}
        if first["msgd"]["version"] > FORMAT_VERSION:
            raise ValueError("this optimizer checkpoint is from a newer diffsamp; upgrade to load it")
        # How a step is split belongs to the run, which may resume on other hardware.
        first["msgd"] = {**first["msgd"], "accumulate": current["accumulate"]}
        return {**checkpoint, "param_groups": [first, *checkpoint["param_groups"][1:]]}


def gradients(optimizer: Optimizer) -> Iterator[Tensor]:
    return (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)


def _close_step(optimizer: Optimizer) -> None:
    """Check the step's gradient, and tame it if it took only a part of its vector."""
    _check_step(optimizer)
    state = _state(optimizer)
    n, used = state["length"], state["used"]
    if state["slots"] and used % n and (grads := list(gradients(optimizer))):
        m = np.minimum(checked_m(_shared_m(optimizer), state["law"]), n)
        if (m < n).any():
            dtype = torch.promote_types(grads[0].dtype.to_real(), torch.float32)
            weights = sample_weights(
                n,
                m,
                state["law"],
                seed=state["seed"],
                draw=state["draws"] - 1,
                device=grads[0].device,
                dtype=dtype,
            )
            scale = early_scale(weights, used, m)
            for grad in grads:
                grad.mul_(column(scale, grad))
    optimizer.param_groups[0]["msgd"] = places.closed(state)


def _check_step(optimizer: Optimizer) -> None:
    """Refuse a bad step before it changes anything."""
    # torch.distributed.checkpoint creates optimizer state by an unweighted step at lr = 0.
    if (
        not _state(optimizer)["length"]
        and next(gradients(optimizer), None) is not None
        and any(group.get("lr") != 0 for group in optimizer.param_groups)
    ):
        raise RuntimeError(
            "step() was called without M-SGD weights: replace losses.mean() by msgd_mean(losses, optimizer)"
        )
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            for option in ("weight_decay", "fused"):
                if group[option] and any(p.grad is not None and p.grad.is_sparse for p in group["params"]):
                    raise RuntimeError(
                        f"{option} does not work with sparse gradients: "
                        f"put those parameters in a group without {option}, or make them dense"
                    )


def _state(optimizer: Optimizer) -> dict[str, Any]:
    if not hasattr(optimizer, "param_groups") or "msgd" not in optimizer.param_groups[0]:
        raise TypeError(
            f"expected an M-SGD optimizer, but got {type(optimizer).__name__}: "
            "use MSGD(params, lr=..., m=...) or attach(optimizer, m=...)"
        )
    return places.NEW | optimizer.param_groups[0]["msgd"]  # older checkpoints lack some entries


def _shared_m(optimizer: Optimizer) -> PerRow:
    m, *others = (on_host(group["m"]).tolist() for group in optimizer.param_groups if "m" in group)
    if any(other != m for other in others):
        raise ValueError("all parameter groups share one m: set it in param_groups[0] only")
    return m


def _checked_accumulate(accumulate: int) -> int:
    if accumulate < 1 or accumulate % 1:
        raise ValueError(f"accumulate must be a whole number of micro-batches, but is {accumulate}")
    return int(accumulate)


class Attached(Optimizer):
    """Base of the optimizers that attach themselves. torch drops hooks from copies; these keep theirs."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_msgd_hooks": vars(self)["_msgd_hooks"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_msgd_hooks" in state:
            state["_msgd_hooks"].register(self)
