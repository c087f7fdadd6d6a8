"""Many copies of a model, trained at once and independently."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from diffsamp.optim.rows import PerRow, Seeds, checked, column
from diffsamp.optim.streams import as_seeds
from diffsamp.optim.weighting import Attached, Schedule, attach

InDims = int | tuple[int | None, ...] | None


class Replicas(nn.Module):
    """R models of one architecture, whose parameters and buffers are stacked along a new first dimension."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        models = list(models)
        tensors = [_tensors(model) for model in models]
        if len({tuple((name, t.shape) for name, t in named.items()) for named in tensors}) != 1:
            raise ValueError("Replicas needs one or more models, all with the same parameters and buffers")
        self.count = len(models)
        self.stacked = _rebuilt(models[0], lambda name: torch.stack([named[name] for named in tensors]))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> nn.Module:
        """A copy of one replica, as an ordinary model."""
        tensors = _tensors(self.stacked)
        return _rebuilt(self.stacked, lambda name: tensors[name][index].clone())

    def forward(self, *inputs: Any, in_dims: InDims = None, **options: Any) -> Any:
        """Every replica's output, stacked. Inputs are shared; `in_dims=0` gives each replica its own."""
        return self.map(lambda model, *args: model(*args, **options), *inputs, in_dims=in_dims)

    def map(self, function: Callable[..., Any], *inputs: Any, in_dims: InDims = None) -> Any:
        """`function(model, *inputs)` for every replica, stacked: a way to batch the loss as well."""

        def one(tensors: dict[str, Tensor], args: tuple) -> Any:
            return function(lambda *a, **k: torch.func.functional_call(self.stacked, tensors, a, k), *args)

        return torch.vmap(one, (0, in_dims), randomness="different")(_tensors(self.stacked), inputs)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: PerRow) -> Tensor:
        """Clip each replica's gradient by its own norm, and return the R norms."""
        grads = [p.grad for p in self.parameters() if p.grad is not None]
        norms = torch.stack([grad.reshape(self.count, -1).norm(dim=1) for grad in grads]).norm(dim=0)
        scales = (column(checked("max_norm", max_norm, self.count), norms) / (norms + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.mul_(column(scales, grad))
        return norms


class ReplicaMSGD(Attached):
    """`MSGD` for the parameters of `Replicas`. Use `msgd_mean(losses, optimizer).sum().backward()`.

    `lr`, `m`, `momentum`, `weight_decay` and `seed` are one number, or one a replica; a single seed s stands
    for s, s + 1, …. A group's `lr` is kept as the largest rate, and `lr_ratios` as each replica's part of it,
    so that torch's schedulers scale them all.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: PerRow = 1e-3,
        momentum: PerRow = 0.0,
        *,
        m: PerRow | Schedule,
        law: str = "gaussian",
        seed: Seeds = 0,
        accumulate: int = 1,
        weight_decay: PerRow = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        )
        count, seeds = self._count(), as_seeds(seed)
        if seeds.shape not in ((), (count,)):
            raise ValueError(f"seed must be one number or {count} numbers, but has shape {seeds.shape}")
        attach(self, m, law, seed=seeds if seeds.ndim else seeds + np.arange(count), accumulate=accumulate)

    def _count(self) -> int:
        leading = {p.shape[:1] for group in self.param_groups for p in group["params"]}
        if len(leading) != 1 or () in leading:
            raise ValueError(
                "parameters must share their first dimension: pass Replicas(models).parameters()"
            )
        return leading.pop()[0]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group, count = self.param_groups[-1], self._count()
        rates = checked("lr", group["lr"], count)
        group["lr"] = float(rates.max(initial=0, where=np.isfinite(rates)))
        group["lr_ratios"] = (rates / group["lr"]).tolist() if group["lr"] else 1.0
        for name in ("momentum", "weight_decay"):
            group[name] = checked(name, group[name], count).tolist()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            rates = np.multiply(group["lr"], group["lr_ratios"])
            momentum, decay = np.asarray(group["momentum"]), np.asarray(group["weight_decay"])
            for p in group["params"]:
                if p.grad is None:
                    continue
                update = p.grad.addcmul(p, column(decay, p)) if decay.any() else p.grad
                if momentum.any():
                    if not self.state[p]:
                        self.state[p]["momentum_buffer"] = torch.zeros_like(p)
                    beta = column(momentum, p)
                    velocity = self.state[p]["momentum_buffer"].mul_(beta).add_(update)
                    update = update.addcmul(velocity, beta) if group["nesterov"] else velocity
                p.addcmul_(update, column(rates, p), value=-1)
        return loss


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@torch.no_grad()
def _rebuilt(model: nn.Module, replacement: Callable[[str], Tensor]) -> nn.Module:
    """A copy of `model` with other tensors. Seeding deepcopy's memo keeps tied weights tied."""
    memo = {
        id(t): nn.Parameter(replacement(name), t.requires_grad)
        if isinstance(t, nn.Parameter)
        else replacement(name)
        for name, t in _tensors(model).items()
    }
    return copy.deepcopy(model, memo)
