"""Put one pipeline through the checks, and name the outcome."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

import diffsamp

from .cases import build
from .first_order import identity
from .isolation import Died
from .oracles import CHECKS, Finding, Oracles, StockFailure
from .trial import Trial

WORKS, REFUSED, WRONG, CRASHES, NOT_BUILT = "works", "refused", "wrong", "crashes", "not built"
WORST_FIRST = (CRASHES, WRONG, REFUSED, WORKS, NOT_BUILT)
NO_ORACLE = "no oracle"
Record = dict[str, Any]


def examine(name: str, testers: Iterable[Any], stock_folder: Path) -> Iterator[Record]:
    """A record for each check of each tiny model. Before each step comes what to record if it is the last."""
    torch.use_deterministic_algorithms(
        True, warn_only=True
    )  # uninitialised weights become NaN, and get filled
    seen = set()
    for tester in testers:
        model, stored = {"model": tester.__name__}, stock_folder / f"{name}.{tester.__name__}.pt"
        yield {"if_killed": model | {"verdict": NOT_BUILT}}
        try:
            trial = build(name, tester)
            if not trial.schedulers:
                raise LookupError("it has no scheduler")
            if (signature := _signature(trial, tester.pipeline_class.__name__)) in seen:
                continue
            oracles = Oracles(trial, torch.load(stored) if stored.exists() else None)
            oracles.verify_known()
            oracles.require_dependence()
        except Exception as error:
            yield model | {"verdict": NOT_BUILT} | _described(error)
            continue
        seen.add(signature)
        model["schedulers"] = ", ".join(type(each).__name__ for each in trial.schedulers)
        for check in CHECKS:
            case = model | {"check": check.__name__}
            yield {"if_killed": case | {"verdict": CRASHES}}
            yield case | _outcome(check, oracles)
        torch.save(oracles.known, stored.with_suffix(".partial"))
        stored.with_suffix(".partial").replace(stored)


def collect(messages: Iterator[Record]) -> Record:
    """A pipeline's verdict is the worst of its models' and checks'."""
    records, if_killed = [], {"verdict": NOT_BUILT}
    try:
        for message in messages:
            if "if_killed" in message:
                if_killed = message["if_killed"]
            else:
                records.append(message)
    except Died as death:
        records.append(if_killed | {"message": str(death)})
    if not any(record["verdict"] in WORST_FIRST for record in records):
        reason = "no check has an oracle" if records else "diffusers' tests hold no tiny model for it"
        records.append({"verdict": NOT_BUILT, "message": reason})
    worst = next(each for verdict in WORST_FIRST for each in records if each["verdict"] == verdict)
    return {"verdict": worst["verdict"], "reason": _reason(worst), "checks": records}


def _reason(record: Record) -> str:
    if record["verdict"] == WRONG:
        return f"{record['check']}: error {record['error']:.2g}, allowed {record['bound']:.2g}"
    return record.get("message", "")


def _outcome(check: Callable[[Oracles], Finding], oracles: Oracles) -> Record:
    try:
        finding = check(oracles)
    except StockFailure as error:
        return {"verdict": NO_ORACLE, "note": str(error)}
    except Exception as error:
        return (
            {"verdict": REFUSED, "message": str(error)}
            if is_refusal(error)
            else {"verdict": CRASHES} | _described(error)
        )
    verdict = NO_ORACLE if finding.error is None else WORKS if finding.passed else WRONG
    return {"verdict": verdict} | asdict(finding)


def is_refusal(error: Exception) -> bool:
    """Raised by diffsamp on purpose, and not by a library under it or the pipeline above."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(Path(diffsamp.__file__).parent)
    return isinstance(error, ValueError) and ours and (frame.line or "").startswith("raise")


def _described(error: BaseException) -> Record:
    if isinstance(error, StockFailure):
        error = error.__cause__ or error
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    return {
        "message": f"{type(error).__name__}: {error}"[:400],
        "frames": [f"{Path(each.filename).name}:{each.lineno} {each.name}: {each.line}" for each in frames],
    }


def _signature(trial: Trial, task: str) -> str:
    """Models that agree in this use their scheduler alike, so one of them is enough."""
    networks = [part for part in trial.pipe.components.values() if isinstance(part, nn.Module)]
    channels = {getattr(getattr(each, "config", None), "in_channels", 0) for each in networks}
    switches = {key: value for key, value in trial.pipe.config.items() if isinstance(value, bool | float)}
    return repr((identity(trial.schedulers), switches, sorted(map(str, channels)), task))
