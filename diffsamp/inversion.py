"""From data back to noise: `invert`, and `log_likelihood`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from diffsamp.engine import Run, bind, start_run
from diffsamp.engine.binding import state_dtype
from diffsamp.engine.driver import NO_GRADIENTS, Driver
from diffsamp.engine.run import require_finite
from diffsamp.methods import chosen_plan
from diffsamp.methods.density import density_plan
from diffsamp.methods.inverse import inverse_of
from diffsamp.models.base import Call, Model, check_model
from diffsamp.models.conditioning import Conditioning, placed, select, spread
from diffsamp.models.modes import evaluating
from diffsamp.plans import Plan
from diffsamp.sampling.request import check_data, check_shape, pieces
from diffsamp.sampling.results import Result
from diffsamp.schedules.predictions import conversions
from diffsamp.support.devices import true_float32
from diffsamp.support.errors import ModelOutputError, check_integer
from diffsamp.support.seeds import resolve_seed, sample_keys
from diffsamp_kernels.random import normal, split

EXACT_UP_TO = 64  # numbers in a sample; each costs a backward pass
PROBE_STREAM = -4


def _chunks(model: Model, data: Tensor, rows: int) -> Iterator[tuple[range, Tensor, Conditioning]]:
    conditioning, device = spread(model.conditioning, len(data)), model.device or data.device
    for piece in pieces([range(len(data))], max(1, rows // model.rows_per_sample)):
        part = model.encode(data[piece.start : piece.stop].detach())
        own = placed(select(conditioning, slice(piece.start, piece.stop)), device)
        yield piece, part.to(device, state_dtype(part)), own


def _rows(model: Model, data: Tensor, max_rows: int | None, share: int = 1) -> int:
    check_shape(check_model(model), check_data(data, "data").shape)
    check_integer("the number of samples", len(data))
    usual = max(
        model.rows_per_sample, model.default_rows(tuple(data.shape[1:]), model.device or data.device) // share
    )
    return usual if max_rows is None else check_integer("max_rows", max_rows, model.rows_per_sample)


def _start(model: Model, plan: Plan, data: Tensor, plain: bool = False) -> Run:
    alpha = float(model.schedule.alpha(torch.tensor(plan.levels()[0])))
    binding = bind(plan, model.schedule, model.prediction)
    return start_run(binding, alpha * data, scaled=True, input_dtype=model.input_dtype, plain=plain)


@torch.no_grad()
def invert(
    model: Model,
    data: Tensor,
    *,
    steps: int | None = None,
    method: str | None = None,
    plan: Plan | None = None,
    max_rows: int | None = None,
    precision: str = "fp32",
) -> Result:
    """The unit noise, as `samples`, from which `sample` with the same arguments gives `data` back.

    It makes as many model calls as that run does.
    """
    rows, schedule = _rows(model, data, max_rows), model.schedule
    forward = chosen_plan(schedule, plan, method, steps, {})
    if forward.stochastic:
        raise ValueError(
            "a stochastic method or plan cannot be inverted: its samples depend on its fresh noise too"
        )
    if forward.fitted_for is not None or forward.bands or forward.processors > 1:
        raise ValueError("a calibrated plan cannot be inverted; give steps, here and to sample")
    rising = inverse_of(forward, schedule, anywhere=True)
    driver, top = Driver(model, rows // model.rows_per_sample, precision), torch.tensor(forward.levels()[0])
    parts = []
    for _, part, conditioning in _chunks(model, data, rows):
        parts.append(
            driver.finish(_start(model, rising, part), conditioning) / float(schedule.start_scale(top))
        )
        if not parts[-1].isfinite().all():
            driver.finish(_start(model, rising, part), conditioning, watch=require_finite)
            raise ModelOutputError("the inversion overflowed")
    return Result(torch.cat(parts), rising.rounds, rising.rounds, True, None)


def log_likelihood(
    model: Model,
    data: Tensor,
    *,
    steps: int = 40,
    probes: int | None = None,
    seed: int | None = 0,
    max_rows: int | None = None,
) -> Tensor:
    """The log density of each row of `data` under the model's ODE, in nats and in the data's units.

    Args:
        probes: random vectors that estimate the divergence at each call, for a backward pass each. By default
            it is exact for samples of up to 64 numbers, and else has one.
        seed: of the probes. Row i's depend on it and on i alone.
    """
    rows, size = _rows(model, data, max_rows, share=8), math.prod(data.shape[1:])
    if probes is None:
        probes = size if size <= EXACT_UP_TO else 1
    probes, seed, model = min(size, check_integer("probes", probes)), resolve_seed(seed), model.unclipped()
    if model.units is not None and not (model.units[1] > 0).all():
        raise ValueError("the model's data have a constant column, and so no density")
    driver, parts = Driver(model, rows // model.rows_per_sample, graph=False), []
    check_integer("steps", steps, 4, 10_000)
    for piece, part, conditioning in _chunks(model, data, rows):
        keys = split(sample_keys(seed, piece, part.device), PROBE_STREAM)
        with true_float32(), torch.inference_mode(False), torch.no_grad(), evaluating(model.sources()):
            call = driver.caller(conditioning, len(part))
            parts.append(_log_density(model, call, part.clone(), steps, keys, probes).to(part.dtype))
    scales = 0.0 if model.units is None else float(model.units[1].double().log().expand(data.shape[1:]).sum())
    return torch.cat(parts) - scales


def _log_density(model: Model, call: Call, data: Tensor, steps: int, keys: Tensor, probes: int) -> Tensor:
    """On the network's scale."""
    (plan, weights, rest), schedule = density_plan(model.schedule, steps), model.schedule
    run, levels, size = (
        _start(model, plan, data, plain=True),
        torch.from_numpy(plan.levels()),
        data[0].numel(),
    )
    total = data.new_full(data.shape[:1], size * (rest - math.log(2 * math.pi) / 2), dtype=torch.float64)
    for index, sigma in enumerate(levels[:-1]):
        with torch.enable_grad():
            x = run.x.requires_grad_()
            output = call(x.clone(), run.time)
            if not output.requires_grad:
                raise ValueError(NO_GRADIENTS)
            trace = _trace(output, x, _probes(split(keys, index), probes, size))
        require_finite(run, output.detach())
        alpha = schedule.alpha(sigma)
        from_input, from_output = map(float, conversions(model.prediction, sigma, alpha)[0])
        total -= weights[index] * float(alpha) * (from_input * size + from_output * trace)
        run.advance(output.detach())
    noise = run.samples.double().reshape(len(data), -1) / float(schedule.start_scale(levels[-1]))
    return total - noise.square().sum(1) / 2


def _probes(keys: Tensor, count: int, size: int) -> Iterator[Tensor]:
    """Random signs, each on its own share of the entries. With one for each entry, the trace is exact."""
    signs, share = normal(keys, size).sign(), torch.arange(size, device=keys.device) % count
    return (signs * (share == place) for place in range(count))


def _trace(output: Tensor, x: Tensor, probes: Iterator[Tensor]) -> Tensor:
    total = x.new_zeros(len(x), dtype=torch.float64)
    for probe in probes:
        (pulled,) = torch.autograd.grad(output, x, probe.view_as(output).to(output), retain_graph=True)
        total += (pulled.reshape(len(x), -1).double() * probe).sum(1)
    return total
