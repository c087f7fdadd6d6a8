"""Multiplicative SGD as a torch optimizer."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from diffsamp.optim.weighting import Attached, Schedule, attach, eager


class MSGD(Attached, torch.optim.SGD):
    """θ ← θ − lr Σᵢ wᵢ ∇lossᵢ, with random weights w that give the gradient noise of batch size `m`.

    Replace `losses.mean()` by `msgd_mean(losses, optimizer)`; the rest of the loop stays. The update is
    that of `torch.optim.SGD`, which takes every other argument, and at m = n the two agree bit for bit.
    See `attach` for `m`, `law`, `seed` and `accumulate`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *sgd_args: Any,
        m: float | Schedule,
        law: str = "gaussian",
        seed: int = 0,
        accumulate: int = 1,
        **sgd_options: Any,
    ) -> None:
        super().__init__(params, lr, *sgd_args, **sgd_options)
        attach(self, m, law, seed=seed, accumulate=accumulate)
        # torch's fused kernel leaves the momentum uninitialised if it skips its first step for an inf.
        # So a GradScaler does the skipping itself until one step has been taken.
        self._step_supports_amp_scaling = False
        self.register_step_post_hook(_let_fused_kernel_skip)


@eager
def _let_fused_kernel_skip(optimizer: Any, args: tuple, kwargs: dict) -> None:
    optimizer._step_supports_amp_scaling = all(group["fused"] for group in optimizer.param_groups)
