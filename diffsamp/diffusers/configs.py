"""DiffsampScheduler's config: read from a stock one, or from any version of its own."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from diffsamp.diffusers import stock
from diffsamp.plans import Plan, TablePlan

NAME, VERSION = "DiffsampScheduler", 2
OPTIONS: dict[str, Any] = {
    "method": None,
    "plan": None,
    "segments": None,
    "eta": None,
    "seed": 0,
    "keep_grid": None,
    "clip_every_step": None,
    "integer_timesteps": False,
}
DEFAULTS: dict[str, Any] = stock.KEYS_READ | {"stock_scheduler": None, "diffsamp_version": VERSION}


def settled(given: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's keys other than `OPTIONS`, with all that they imply."""
    config = DEFAULTS | dict(given)
    if config["diffsamp_version"] != VERSION:
        found = config["diffsamp_version"]
        raise ValueError(f"the config's format version is {found!r}; this release reads up to {VERSION}")
    flow = config["use_flow_sigmas"] or config["use_dynamic_shifting"] or config["shift"] != 1
    config["shift"] = config["flow_shift"] = config["flow_shift" if config["use_flow_sigmas"] else "shift"]
    config["prediction_type"] = config["prediction_type"] or ("flow_prediction" if flow else "epsilon")
    config["stock_scheduler"] = config["stock_scheduler"] or stock.usual(config)
    return config


def stock_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the replaced scheduler's constructor, with their defaults."""
    return stock.keys_of(stock.class_of(config.get("stock_scheduler") or stock.usual(config)).__name__)


def read(
    config: Mapping[str, Any], options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The constructor's arguments, the keys to keep beside them, and the options that mean nothing."""
    # Without a class name only the order tells, since a scheduler lists its own keys first.
    if config.get("_class_name", NAME if next(iter(config), "") == "diffsamp_version" else "") == NAME:
        full = _migrated(config)
    else:  # a stock scheduler that replaced ours still carries our keys, which then describe nothing
        ours = {*OPTIONS, "stock_scheduler", "diffsamp_version"}
        config = {key: value for key, value in config.items() if key not in ours}
        full = stock.spelled_out(config, options.get("stock_scheduler"))
    known = stock_keys(full) | DEFAULTS | OPTIONS
    unused = {key: options.pop(key) for key in list(options) if key not in known and key not in full}
    if options.get("plan") is not None:
        full |= {"method": None, "segments": None, "eta": None, "keep_grid": None}
    elif options.get("method") is not None:
        full |= {"plan": None, "segments": None, "eta": None}
    for name in options.keys() & {"shift", "flow_shift"}:
        full["shift"] = full["flow_shift"] = options[name]
    full |= options
    stock.check_supported(full)
    # Pipelines read the other keys, and the next scheduler must see which ones nobody chose.
    others = {key: value for key, value in full.items() if key not in known and key in {*config, *options}}
    unchosen = {*others.get("_use_default_values", ()), *(known.keys() - config.keys())} - options.keys()
    others |= {"_use_default_values": sorted(unchosen)} | (
        {"_class_name": NAME} if "_class_name" in others else {}
    )
    return {key: full.get(key, default) for key, default in known.items()}, others, unused


def _migrated(config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("diffsamp_version") != 1:
        return dict(config)
    # False was the default of these two, and said nothing of the user's wishes.
    unset = {key: config.get(key) or None for key in ("keep_grid", "clip_every_step")}
    return {**config, **unset, "diffsamp_version": 2}


def refuse_unknown(names: Collection[str]) -> None:
    if names:
        raise TypeError(f"DiffsampScheduler has no option {', '.join(map(repr, names))}")


def opened_plan(plan: Any) -> TablePlan:
    if isinstance(plan, TablePlan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    try:
        return TablePlan.from_record(plan)
    except ValueError as error:
        raise ValueError(f"the scheduler's plan is not usable: {error}") from error
