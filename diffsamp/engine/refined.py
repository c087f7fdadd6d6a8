"""Runs a refined plan: its table, with a first round that needs no model, and with heads."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from diffsamp.engine.binding import Binding
from diffsamp.engine.fused import FusedStepper
from diffsamp.engine.run import Adopt, Run
from diffsamp.engine.stepper import Stepper
from diffsamp.models.base import per_row
from diffsamp.plans.refined import RefinedPlan
from diffsamp.schedules.predictions import convert
from diffsamp.support.errors import UnsuitedPlanError


def table_binding(binding: Binding) -> Binding:
    plan = binding.plan
    assert isinstance(plan, RefinedPlan)
    return binding.kept.get("table", lambda: Binding(plan.table, binding.schedule, binding.prediction))


class RefinedRun(Run):
    """See `Run`. With heads, it takes the outputs of `model.tapped(run.tap)`."""

    def __init__(
        self,
        binding: Binding,
        start: Tensor,
        input_dtype: torch.dtype | None,
        kind: type[Stepper | FusedStepper],
    ):
        super().__init__(binding, start, None, input_dtype)
        assert isinstance(self.plan, RefinedPlan)
        parts = self.plan.parts
        self.tap = None if parts.heads is None else parts.heads.layer
        mean, self._heads = parts.placed(self.device, self.dtype)
        self._run = run = kind(table_binding(binding), start, None, False, input_dtype)
        self.fused, self._size = run.fused, math.prod(self.shape[1:])
        x = run.exact_inputs()
        sigma = per_row(run.sigma, x)
        alpha = binding.schedule.alpha(sigma)
        run.advance(convert("sample", binding.prediction, x, mean.expand_as(x), sigma, alpha))
        self._pending = x.new_zeros(self.shape[0], self._size)  # what the last head adds to this round's
        self._fixed: list[Tensor] | None = None

    @property
    def x(self) -> Tensor:
        return self._run.x

    @property
    def time(self) -> Tensor:
        return self._run.time

    @property
    def sigma(self) -> Tensor:
        return self._run.sigma

    @property
    def position(self) -> int:
        return self.rounds

    @property
    def samples(self) -> Tensor:
        return self._run.samples

    def trail(self) -> list[Tensor]:
        return self._run.trail()

    def _prediction(self, output: Tensor) -> Tensor:
        return output if self._heads is None else output[:, : self._size].reshape(self.shape)

    def denoised(self, output: Tensor) -> Tensor:
        return super().denoised(self._prediction(output))

    def _head(self) -> list[Tensor]:
        return [part[self.rounds] for part in self._heads[1:]] if self._heads else []

    def launch(self, output: Tensor) -> None:
        self._run.launch(self._prediction(output))
        if self._heads is None:
            return
        readout, features = self._heads[0], output[:, self._size :].to(self.dtype)
        if features.shape[1] != math.prod(readout.features):
            raise UnsuitedPlanError("the heads were fitted to another last layer; use plan.without_heads()")
        weights, bias = self._fixed or self._head()
        now, later = readout(weights, bias, features).unbind(1)
        self._run.shift((now + self._pending).view(self.shape))
        self._pending = later if self._fixed is None else self._pending.copy_(later)

    def count_round(self) -> None:
        super().count_round()
        self._run.count_round()
        if self._fixed is not None and not self.done:
            for fixed, part in zip(self._fixed, self._head(), strict=True):
                fixed.copy_(part)

    def graph_key(self) -> Hashable:
        return self._run.graph_key(), self.plan

    def move_into(self, adopt: Adopt) -> None:
        self._run.move_into(adopt)
        self._pending = adopt("pending", self._pending, True)
        self._fixed = [adopt(f"head {place}", part, True) for place, part in enumerate(self._head())]
