"""Races: contenders that take turns on one workload, at each batch size, precision and execution."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from diffsamp.bench.speed_interfaces import INTERFACES
from diffsamp.bench.speed_peers import speed_peers
from diffsamp.bench.speed_workloads import open_workload
from diffsamp.evaluation import timing
from diffsamp.evaluation.metrics import errors
from diffsamp.evaluation.peers import Loop
from diffsamp.evaluation.testbed import SCREENED, SEED, Testbed
from diffsamp.models.base import Model
from diffsamp.plans import Plan
from diffsamp.sampling import Result
from diffsamp.support import devices
from diffsamp.support.errors import check_choice, check_integer
from diffsamp.support.seeds import randn

BEST_PEER = "best peer"

Record = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    """A peer, or `diffsamp.sample` with a plan or with `options`."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    name: str  # a peer's, or any other for one of ours
    peer: bool = False
    interface: Literal["sample", "module", "calls"] = "sample"  # `as_module`; or the network alone
    plan: str | None = None  # relative to the config file
    options: dict[str, Any] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)  # speed-ups wanted over others, by name

    def loop(self, model: Model, noise: Tensor, folder: Path, execution: dict[str, Any]) -> Loop:
        settings = execution | self.options
        if self.plan:
            settings["plan"] = Plan.load(folder / self.plan).unchecked()  # races have random weights
        return (speed_peers()[self.name] if self.peer else INTERFACES[self.interface])(
            model, noise, **settings
        )


@dataclass(frozen=True)
class Race:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    name: str
    workload: str
    contenders: tuple[Contender, ...]
    size: dict[str, Any] = field(default_factory=dict)
    batch: tuple[int, ...] = (1,)
    precision: tuple[Literal["fp32", "fp16", "bf16"], ...] = ("fp32",)
    execution: tuple[Literal["eager", "graphed", "compiled", "compiled+graphed"], ...] = ("eager",)
    repeats: int = 7
    error: bool = False  # also measure the distance from converged samples

    def __post_init__(self) -> None:
        names = [contender.name for contender in self.contenders]
        if not (names and self.batch) or len(set(names)) < len(names):
            raise ValueError("a race needs a batch size, and contenders with different names")
        check_integer("repeats", self.repeats)
        check_integer("batch", min(self.batch))
        rivals = names + [BEST_PEER] * any(contender.peer for contender in self.contenders)
        for contender in self.contenders:
            if contender.peer:
                check_choice("peer", contender.name, speed_peers())
            for rival in contender.targets:
                check_choice("rival", rival, rivals)


def run_race(race: Race, device: torch.device, folder: Path, bandwidth: float) -> Iterator[Record]:
    """A record for each contender and setting. Off CUDA, settings run without their graphs."""
    model = open_workload(race.workload, race.size, device).on(device)
    if model.shape is None:
        raise ValueError(f"'{race.workload}' does not state its sample size")
    reference = Testbed(model, max(SCREENED, *race.batch)).reference.to(device) if race.error else None
    network = getattr(model, "fn", None)
    weights = sum(part.nbytes for part in network.parameters()) if isinstance(network, nn.Module) else 0
    executions: Any = race.execution
    if device.type != devices.ACCELERATOR:
        executions = dict.fromkeys("compiled" if "compiled" in name else "eager" for name in executions)
    for batch, precision, execution in product(race.batch, race.precision, executions):
        noise, rows = randn((batch, *model.shape), SEED, device=device), model.for_rows(torch.arange(batch))
        settings = {
            "precision": precision,
            "compile": "compiled" in execution,
            "graph": "graphed" in execution,
        }
        if settings["compile"]:
            torch.compiler.reset()  # after a few shapes it would quietly run eagerly
        with torch.no_grad():
            loops = [contender.loop(rows.apart(), noise, folder, settings) for contender in race.contenders]
            measured = list(_measure(loops, device, race.repeats))
        medians = {each.name: times[1] for each, (_, times, _) in zip(race.contenders, measured, strict=True)}
        medians[BEST_PEER] = min((medians[each.name] for each in race.contenders if each.peer), default=0)
        for contender, (result, times, peak) in zip(race.contenders, measured, strict=True):
            # The least that any sampler could move: the weights once a round, and each input and output.
            traffic = result.rounds * weights + 2 * result.evaluations * noise.nbytes
            error = None
            if reference is not None and len(result.samples):
                error = float(errors(result.samples, reference[:batch]).mean())
            yield {
                "race": race.name,
                "batch": batch,
                "precision": precision,
                "execution": execution,
                "contender": contender.name,
                "seconds": times,
                "speed_up": measured[0][1][1] / times[1],
                "samples_a_second": batch / times[1],
                "peak_bytes": peak,
                "rounds": result.rounds,
                "evaluations": result.evaluations,
                "bandwidth_share": traffic / times[1] / bandwidth,
                "error": error,
                "targets": {
                    rival: {"wanted": wanted, "measured": medians[rival] / times[1]}
                    for rival, wanted in contender.targets.items()
                },
            }


def _measure(
    loops: list[Loop], device: torch.device, repeats: int
) -> Iterator[tuple[Result, list[float], int]]:
    results, peaks = zip(*(timing.warm_up(work, device) for work in loops), strict=True)
    return zip(results, timing.quartiles(loops, device, repeats), peaks, strict=True)
