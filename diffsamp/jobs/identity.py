"""What decides a job's samples. Devices, ranks and batch sizes change only their rounding."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from diffsamp.models.base import Model
from diffsamp.plans import Plan, TablePlan
from diffsamp.sampling import Sampler


def job_settings(
    sampler: Sampler,
    name: str,
    plan: Plan | None,
    method: str | None,
    labels: list[str] | None,
    others: dict[str, Any],
) -> dict[str, Any]:
    """The entries of a folder's manifest. `plan` is the one that was given, if any."""
    model, table = sampler.model, plan if isinstance(plan, TablePlan) else None
    return {
        "model": model_identity(model, name),
        "schedule": f"{model.schedule} predicting {model.prediction}",
        "plan": table and _digest(table.sigmas, table.weights),
        "plan terms": table and _digest(*_other_terms(table)),
        "method": method or "auto",
        "steps": sampler.plan.rounds,
        "processors": "auto" if sampler.measures else sampler.nodes,
        "tolerance": sampler.tolerance,
        "sweeps": sampler.sweeps,
        "label": labels or None,
        "guidance": model.guidance,
        **others,
    }


def model_identity(model: Model, name: str) -> str:
    """A digest of its weights, or `name` if it has none."""
    network = getattr(model, "fn", None)
    if not isinstance(network, torch.nn.Module):
        return name
    return _digest(*(part.cpu().float() for part in network.state_dict().values()))


def _other_terms(plan: TablePlan) -> list[Tensor]:
    bands = [] if plan.bands is None else [plan.bands.axes, torch.tensor(plan.bands.rings)]
    terms, refinement = [plan.carry, torch.tensor(plan.basis, dtype=torch.float64), *bands], plan.refinement
    if refinement is not None:
        terms += [
            refinement.mean,
            refinement.table.sigmas,
            refinement.table.weights,
            *_other_terms(refinement.table),
        ]
        terms += [] if refinement.heads is None else [refinement.heads.weights, refinement.heads.bias]
    return terms


def _digest(*tensors: Tensor) -> str:
    parts = b"".join(hashlib.sha256(tensor.numpy().tobytes()).digest() for tensor in tensors)
    return f"sha256:{hashlib.sha256(parts).hexdigest()[:16]}"
