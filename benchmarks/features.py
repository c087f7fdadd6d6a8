"""Likelihood, masks and fresh noise against closed forms and peers; and the cost of each feature.

python benchmarks/features.py likelihood | masks | noise MODEL... | timing | picture
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from scipy.integrate import solve_ivp
from torch import Tensor

import diffsamp as ds
from diffsamp.bench.suite import flows, transformer
from diffsamp.bench.suite.subjects import subjects
from diffsamp.diffusers import DiffsampInverseScheduler, DiffsampScheduler
from diffsamp.evaluation.distances import interval, measure_for, projections, wasserstein
from diffsamp.evaluation.metrics import mean_interval
from diffsamp.evaluation.testbed import SEED, Entry, Testbed
from diffsamp.evaluation.timing import quartiles
from diffsamp.k_diffusion import sample_diffsamp
from diffsamp.models import targets
from diffsamp.models.masked import Masked
from diffsamp.support.devices import HOST
from diffsamp.support.tables import markdown_table, with_interval

app = typer.Typer()


def draws(mixture: ds.GaussianMixture, count: int, seed: int) -> Tensor:
    mode = torch.multinomial(mixture.weights, count, True, generator=torch.Generator().manual_seed(seed))
    return (
        mixture.means[mode] + mixture.variances[mode, None].sqrt() * ds.randn((count, *mixture.shape), seed)
    ).float()


def log_joint(mixture: ds.GaussianMixture, x: Tensor, mask: Tensor) -> Tensor:
    """Of each mode and the entries `mask`."""
    squares, variances = torch.cdist(x[:, mask].double(), mixture.means[:, mask]) ** 2, mixture.variances
    return (
        mixture.weights.log() - squares / (2 * variances) - mask.sum() / 2 * (2 * math.pi * variances).log()
    )


def rk45(model: ds.Model, data: Tensor, tolerance: float) -> tuple[Tensor, int]:
    """With the batch as one system, as in score_sde, but in log σ and on x̃/√(1+σ²), which suit it."""
    (count, size), schedule = data.shape, model.schedule
    low, high = schedule.sigma_min, min(schedule.sigma_max, 1e4)

    def slope(level: float, state: np.ndarray) -> np.ndarray:
        sigma = math.exp(level)
        scale = math.hypot(1, sigma)
        x = (scale * torch.from_numpy(state.reshape(count, -1)[:, :size])).float().requires_grad_()
        drift = x - model.denoise(x, sigma) - x * (sigma / scale) ** 2
        trace = sum(
            torch.autograd.grad(drift[:, i].sum(), x, retain_graph=True)[0][:, i, None] for i in range(size)
        )
        return torch.cat([drift / scale, torch.as_tensor(trace)], 1).detach().numpy().ravel()

    start = torch.nn.functional.pad(data.double() / math.hypot(1, low), (0, 1)).numpy().ravel()
    found = solve_ivp(slope, np.log([low, high]), start, rtol=tolerance, atol=tolerance)
    end = torch.from_numpy(found.y[:, -1].reshape(count, -1))
    return end[:, size] - (
        end[:, :size].square().sum(1) + size * math.log(2 * math.pi * (1 + low**2))
    ) / 2, found.nfev


@app.command()
def likelihood(count: int = 256) -> None:
    rows = []
    mixtures = {f"Mixture in {size}-D": targets.mixture(size, seed=7) for size in (2, 8)}
    for name, model in {**mixtures, "The suite's flow": flows.flow()}.items():
        if isinstance(model, ds.GaussianMixture):
            data = draws(model, count, SEED)
            wanted = log_joint(model, data, torch.ones(data.shape[1], dtype=torch.bool)).logsumexp(1)
        else:
            data = ds.sample(model, count=count, seed=SEED, steps=40).samples
            wanted = rk45(model, data, 1e-7)[0]
        error = float((ds.log_likelihood(model, data) - wanted).abs().mean())
        peers = (rk45(model, data, tolerance) for tolerance in np.geomspace(0.1, 1e-6, 21))
        calls = next((calls for found, calls in peers if (found - wanted).abs().mean() <= error), "none")
        rows.append([name, f"{error:.2g}", calls])
    print(markdown_table(["Model", "Mean error at 40 calls, nats", "RK45's calls for that error"], rows))


@app.command()
def masks(count: int = 1024) -> None:
    rows: list[list[object]] = []
    for size in 2, 8, 32:
        mixture, mask = targets.mixture(size, seed=7), torch.arange(size) < max(1, size // 4)
        found: dict[tuple[str, bool], list[float]] = {}
        for known in draws(mixture, 16, SEED).split(1):
            weights = log_joint(mixture, known, mask)[0].softmax(0)
            wanted = projections(
                draws(ds.GaussianMixture(weights, mixture.means[:, ~mask], mixture.variances), count, 1)
            )
            for way in ("auto", False), ("auto", True), ("sde", False), ("sde", True):
                ours = ds.sample(
                    Masked(mixture, known, mask[None], way[1]), count=count, seed=0, method=way[0]
                ).samples
                found.setdefault(way, []).append(wasserstein(projections(ours[:, ~mask]), wanted))
        rows.append([f"Mixture in {size}-D", *(f"{np.mean(each):.2f}" for each in found.values())])
    pixels, labels = (part[:32] for part in transformer.read_set(transformer.DEBIAN_FOLDER, "t10k"))
    model, data = transformer.transformer().conditioned({"label": labels}), pixels / 127.5 - 1
    top, cells = (torch.arange(28) < 14)[:, None].expand_as(data), []
    for method, gradients in found:
        ours = ds.sample(Masked(model, data, top, gradients), count=len(data), seed=0, method=method).samples
        cells.append(f"{(ours - data)[~top].square().mean().sqrt():.2f}")
    rows.append(["Transformer, RMS from the hidden half", *cells])
    print(markdown_table(["Model", "Replacement", "Ours", "Replacement, sde", "Ours, sde"], rows))


def _beside_peers(testbed: Testbed, ours: Entry, calls: int) -> list[str]:
    """Error and distance, each over that of the peer which is best at it."""
    measure, peers = measure_for(testbed.reference), testbed.peers(calls, 4)
    wanted = measure.describe(testbed.reference)
    whole = (
        peer.samples for peer in peers if len(peer.samples) == len(wanted) and peer.errors.isfinite().all()
    )
    best = min(map(measure.describe, whole), key=lambda rows: measure.distance(rows, wanted))
    distances = measure.resampled(measure.describe(ours.samples), wanted) / measure.resampled(best, wanted)
    return [
        with_interval(each, 2)
        for each in (mean_interval(ours.errors, peers[0].errors), interval(distances).tolist())
    ]


@app.command()
def noise(models: list[str], count: int = 0, screened: int = 0) -> None:
    """`sde`'s error on the path, and its distance between distributions, over the best noisy peer's.

    The peer has as many calls, and then twice as many.
    """
    rows = []
    for name in models:
        subject = subjects(Path("weights"))[name]
        model = subject.load()
        model.replayable = True
        testbed = Testbed(model, count or subject.count, SEED, screened or subject.screened, noisy=True)
        for calls in 5, 10, 20:
            ours = testbed.ours("sde", method="sde", steps=calls)
            same, twice = (_beside_peers(testbed, ours, n) for n in (calls, 2 * calls))
            rows.append([name, calls, *same, *twice])
    print(markdown_table(["Model", "Calls", "Error", "Distance", "Error, twice", "Distance, twice"], rows))


@app.command()
def picture(path: Path = Path("docs/images/editing.png")) -> None:
    from matplotlib.figure import Figure

    pixels, labels = (part[:10] for part in transformer.read_set(transformer.DEBIAN_FOLDER, "t10k"))
    model, data = transformer.transformer().conditioned({"label": labels}), pixels / 127.5 - 1
    rows = {
        "data": data,
        "strength 0.6": ds.sample(model, start=data, strength=0.6, steps=10, seed=0).samples,
        "top half known": ds.sample(model, known=data, mask=(torch.arange(28) < 14)[:, None], seed=0).samples,
        "inverted and back": ds.sample(
            model, noise=ds.invert(model, data, steps=10).samples, steps=10
        ).samples,
        **{
            f"sde, {n} steps": ds.sample(model, count=10, method="sde", steps=n, seed=0).samples
            for n in (10, 40)
        },
    }
    figure = Figure(figsize=(8, 4.2), dpi=100, layout="constrained")
    for axes, (name, samples) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(torch.cat(list(samples[:, 0]), 1), cmap="gray", vmin=-1, vmax=1)
        axes.set(xticks=[], yticks=[14], yticklabels=[name])
    figure.savefig(path, bbox_inches="tight")


def _scheduler_loop(scheduler: Any, x: Tensor) -> None:
    scheduler.set_timesteps(20)
    for time in scheduler.timesteps:
        x = scheduler.step(x, time, x).prev_sample


@app.command()
def timing() -> None:
    """Milliseconds for 20 calls of a model that costs next to nothing."""
    from diffusers import DDIMInverseScheduler, DPMSolverMultistepScheduler

    model = ds.wrap(lambda x, time: 0.5 * x, ds.NoiseSchedule.from_config({}), "sample")
    sigmas, module = torch.tensor(ds.make_plan(model.schedule).levels()), ds.as_module(model, method="sde")
    works: dict[str, Callable[[Tensor], object]] = {
        "`auto`": lambda x: ds.sample(model, noise=x),
        "diffusers' DPM++ 2M SDE": partial(
            _scheduler_loop, DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++")
        ),
        "`sde`": lambda x: ds.sample(model, noise=x, method="sde"),
        "`sde`, module": module,
        "`sde`, scheduler": partial(_scheduler_loop, DiffsampScheduler(method="sde")),
        "`sde`, k-diffusion": lambda x: sample_diffsamp(model.fn, x, sigmas, disable=True, method="sde"),
        "`sde`, 4 processors": lambda x: ds.sample(model, noise=x, method="sde", processors=4),
        "`start`": lambda x: ds.sample(model, noise=x, start=x, strength=0.6),
        "`mask`": lambda x: ds.sample(model, noise=x, known=x, mask=x > 0),
        "diffusers' inverse DDIM": partial(_scheduler_loop, DDIMInverseScheduler()),
        "`invert`": lambda x: ds.invert(model, x),
        "Inverse scheduler": partial(_scheduler_loop, DiffsampInverseScheduler()),
        "Rising sigmas": lambda x: sample_diffsamp(model.fn, x, sigmas.flip(0), disable=True),
        "`log_likelihood`": lambda x: ds.log_likelihood(model, x, steps=20),
        "Gradients": lambda x: (
            ds.sample(model, noise=x.clone().requires_grad_(), differentiable=True).samples.sum().backward()
        ),
    }
    batches = [ds.randn((count, 4, 64, 64), 0) for count in (1, 10)]
    times = [quartiles([partial(work, x) for work in works.values()], HOST, 5) for x in batches]
    rows = [
        [name, *(f"{1e3 * each[1]:.1f}" for each in found)]
        for name, *found in zip(works, *times, strict=True)
    ]
    print(markdown_table(["Work", "One 4×64×64 latent", "Ten"], rows))


if __name__ == "__main__":
    app()
