"""Decides when a calibrated plan must stand trial: on new weights, and when a run looks unfamiliar."""

from collections import deque
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.utils._pytree import tree_leaves

from diffsamp.engine.driver import Driver
from diffsamp.models.base import Model
from diffsamp.models.conditioning import Conditioning
from diffsamp.models.fingerprint import fingerprint
from diffsamp.models.last_layer import layers_of
from diffsamp.models.network import Network
from diffsamp.plans import Plan
from diffsamp.plans.refined import RefinedPlan
from diffsamp.plans.signature import Signature
from diffsamp.sampling.trial import Trial
from diffsamp.support.memo import Memo

REMEMBERED = 64


def best_form(plan: Plan, model: Model) -> Plan:
    """`plan` as refined for the weights that it was fitted on, if `model` is a network that has those."""
    refinement = getattr(plan, "refinement", None)
    if refinement is None or not isinstance(model, Network) or fingerprint(model) != refinement.weights:
        return plan
    if refinement.heads and refinement.heads.layer >= len(layers_of(model.fn)):
        return plan
    return plan.kept.get("refined", lambda: RefinedPlan(refinement))


class Guard:
    """For `plan` on the weights that `model` has now. What passes is remembered while the plan lives."""

    def __init__(self, model: Model, plan: Plan):
        self.plan, self.weights = plan, fingerprint(model)
        # Without weights to go by, a model is known only as an object.
        kept, key = (model.kept, plan) if self.weights is None else (plan.kept, self.weights)
        self._passed: deque[Signature] = kept.get("passed", Memo).get(key, partial(deque, maxlen=REMEMBERED))

    @property
    def known(self) -> list[Signature]:
        """Of runs on these weights in which the plan did well."""
        own = self.plan.signature
        fitted = [own] if own and self.weights is not None and own.weights == self.weights else []
        return [*fitted, *self._passed]

    def admit(self, signature: Signature) -> None:
        self._passed.append(signature)

    def _is_familiar(self, traits: Tensor) -> bool:
        return any(signature.covers(traits) for signature in self.known)

    def check(
        self,
        make_driver: Callable[[], Driver],
        conditioning: Conditioning,
        like: Tensor,
        traits: Tensor | None,
    ) -> None:
        """Refuse the plan if it does not suit a batch. `traits` are that batch's own, where it has run."""
        if traits is not None and self._is_familiar(traits):
            return
        if self.plan.matches_a_run:  # a trial would compare it with the converged solution
            if self.plan.signature is not None and traits is not None:
                self.plan.signature.check(traits)
            return
        # Sweeps leave no traits, and looking for them would cost the rounds that sweeps save.
        if traits is None and self.known and not tree_leaves(conditioning):
            return
        trial = Trial(make_driver(), self.plan, conditioning, like)
        # A few samples can be odd by chance, which a batch of fresh ones shows for less than a trial costs.
        doubtful = traits is None or len(traits) < trial.size
        if not (self.known and doubtful and self._is_familiar(trial.traits())):
            self.admit(Signature.of(self.weights, trial.passed().traits))
