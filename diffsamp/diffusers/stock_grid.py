"""The grid that the replaced scheduler gives a request, with one call a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffsamp.diffusers import stock
from diffsamp.schedules import NoiseSchedule, is_flow_config


class Request(NamedTuple):
    """The arguments of `set_timesteps`."""

    steps: int
    device: torch.device | str | None
    timesteps: Sequence[float] | None
    sigmas: Sequence[float] | None
    mu: float | None

    @property
    def has_grid(self) -> bool:
        return self.timesteps is not None or self.sigmas is not None

    def arguments_for(self, kind: type, config: Any) -> dict[str, Any] | None:
        """For `set_timesteps` of that stock class, on the host; None if it would not take them."""
        grid = {
            name: values for name in ("timesteps", "sigmas") if (values := getattr(self, name)) is not None
        }
        taken = stock.accepted(kind.set_timesteps, grid | {"mu": self.mu})  # type: ignore[attr-defined]
        respaced = not is_flow_config(config) and any(map(config.get, stock.SPACINGS))
        if not self.steps or grid.keys() - taken.keys() or (grid and respaced):
            return None
        if "sigmas" in taken and is_flow_config(config):
            taken["sigmas"] = listed(taken["sigmas"])
        return taken if grid else taken | {"num_inference_steps": self.steps}


class Grid(NamedTuple):
    times: Tensor
    sigmas: Tensor  # one more; a flow model's are its times, from 1 to 0


def listed(values: Any) -> np.ndarray:
    return np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float64)


def stock_grid(scheduler: Any, schedule: NoiseSchedule, request: Request) -> tuple[Grid, np.ndarray | None]:
    """The grid, and the level that each index stood for where that differs, as PNDM's extra call makes it."""
    config, flow, source, meant = scheduler.config, schedule.kind == "flow", scheduler, None

    def levels_at(times: Tensor) -> Tensor:
        return schedule.sigma(times.double().clamp(0, config.num_train_timesteps - 1))

    replaced = stock.class_of(config.stock_scheduler)
    foreign = any(config[key] and key not in stock.keys_of(replaced.__name__) for key in stock.SPACINGS)
    if (arguments := request.arguments_for(replaced, config)) is not None:
        replaced.set_timesteps(scheduler, **arguments)
        if len(scheduler.timesteps) != request.steps and not (flow or foreign):
            meant = levels_at(scheduler.timesteps)[:: replaced.order].numpy()
    elif not (flow and request.steps):
        if request.timesteps is None:
            sigmas = torch.from_numpy(listed(request.sigmas)) if request.steps else torch.zeros(1)
            return Grid(schedule.seen_time(sigmas[:-1]).float(), sigmas.float()), None
        times = torch.from_numpy(listed(request.timesteps))
        return Grid(times.float(), torch.cat([levels_at(times), torch.zeros(1)]).float()), None
    if arguments is None or foreign or len(scheduler.timesteps) != request.steps:
        source = stock.plain_scheduler(config)
        source.set_timesteps(**request.arguments_for(type(source), config) or {})
    times = source.timesteps.cpu()
    if flow and not times.is_floating_point():  # UniPC cuts its timesteps, but steps between the exact ones
        times = source.sigmas[:-1].cpu() * config.num_train_timesteps
    if flow or config.stock_scheduler in stock.UNSCALED:
        return Grid(times, source.sigmas.cpu()), meant
    if "set_alpha_to_one" in stock.keys_of(replaced.__name__):
        stops_short = not config.set_alpha_to_one
    else:
        stops_short = (
            "final_sigmas_type" in stock.keys_of(replaced.__name__)
            and config.final_sigmas_type == "sigma_min"
        )
    levels = levels_at(times)
    if not scheduler.timesteps.is_floating_point() and torch.equal(times, times.round()):
        times = times.long()
    return Grid(
        times, torch.cat([levels, levels[-1:].clamp(max=schedule.sigma_min) * stops_short]).float()
    ), meant
