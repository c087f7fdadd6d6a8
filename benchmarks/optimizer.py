"""What M-SGD costs, and what it does to training.

python benchmarks/optimizer.py speed
python benchmarks/optimizer.py quality
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from diffsamp.optim import LAWS, MSGD, ReplicaMSGD, Replicas, attach, msgd_mean
from diffsamp.optim.weighting import Schedule

app = typer.Typer(add_completion=False)
Step = Callable[[], object]

# Weights are drawn for up to this many steps at once. A plain median would hide the steps that pay for that,
# so each place in the cycle gets its own median.
CYCLE = 16


def mlp(*widths: int, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def example_losses(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y, reduction="none")


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd_step(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    return lambda: descend(optimizer, F.cross_entropy(model(x), y))


def msgd_step(model: nn.Module, x: Tensor, y: Tensor, law: str = "gaussian", m: float | Schedule = 8) -> Step:
    optimizer = MSGD(model.parameters(), lr=1e-3, m=m, law=law)
    return lambda: descend(optimizer, msgd_mean(example_losses(model, x, y), optimizer))


def replica_step(models: list[nn.Module], x: Tensor, y: Tensor) -> Step:
    replicas = Replicas(models)
    rates, sizes = torch.linspace(1e-4, 1e-3, len(models)), torch.linspace(4, 16, len(models))
    optimizer = ReplicaMSGD(replicas.parameters(), lr=rates, m=sizes)
    return lambda: descend(optimizer, msgd_mean(replicas.map(example_losses, x, y), optimizer).sum())


def in_turn(steps: list[Step]) -> Step:
    return lambda: [step() for step in steps]


def race(title: str, contenders: dict[str, Step], cycles: int, burst: int = 1) -> None:
    """Print each contender's time for a step, and its ratio to the first one's. Turns last `burst` steps."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(cycles * CYCLE // burst):
        for name, step in random.sample(list(contenders.items()), len(contenders)):
            for _ in range(burst):
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
    medians = {
        name: statistics.mean(statistics.median(taken[phase::CYCLE]) for phase in range(CYCLE))
        for name, taken in times.items()
    }
    print(title)
    for name, median in medians.items():
        print(f"  {name:14}{median * 1e3:9.3f} ms{median / next(iter(medians.values())):9.3f}x")


@app.command()
def speed(cycles: int = 25) -> None:
    """Time whole training steps on one thread, with the contenders interleaved."""
    torch.set_num_threads(1)
    for widths in (784, 512, 512, 10), (64, 64, 10):
        # Sharing the model keeps memory placement out of the comparison.
        model, x, y = mlp(*widths), torch.randn(512, widths[0]), torch.randint(widths[-1], (512,))
        contenders = {"SGD": sgd_step(model, x, y), **{law: msgd_step(model, x, y, law) for law in LAWS}}
        contenders["changing m"] = msgd_step(model, x, y, m=lambda step: 8 + step / 100)
        contenders["SGD, n = 8"] = sgd_step(model, x[:8], y[:8])
        race(f"MLP {widths}, n = 512", contenders, cycles)
    for widths, n, count in ((8, 16, 2), 32, 64), ((64, 64, 10), 32, 64), ((64, 64, 10), 512, 16):
        models = [mlp(*widths, seed=seed) for seed in range(count)]
        x, y = torch.randn(n, widths[0]), torch.randint(widths[-1], (n,))
        contenders = {
            "replicas": replica_step(models, x, y),
            "loop of MSGD": in_turn([msgd_step(model, x, y) for model in models]),
            "loop of SGD": in_turn([sgd_step(model, x, y) for model in models]),
        }
        race(f"{count} replicas of MLP {widths}, n = {n}", contenders, cycles, CYCLE)


def report(title: str, results: Tensor) -> None:
    print(f"  {title:28}{results.mean():8.4f} ± {results.std() / len(results) ** 0.5:.4f}")


def classifier_accuracy(law: str, m: int, lr: float, runs: int, steps: int = 2000) -> Tensor:
    """Ten Gaussian classes in 64 dimensions; 512 training points, a fifth with random labels."""
    replicas = Replicas(mlp(64, 64, 10, seed=seed) for seed in range(runs))
    centres, y = torch.randn(10, 64) / 8, torch.randint(10, (runs, 4608))
    x = centres[y] + 0.25 * torch.randn(runs, 4608, 64)
    noisy = torch.where(torch.rand(runs, 512) < 0.2, torch.randint(10, (runs, 512)), y[:, :512])
    optimizer = ReplicaMSGD(replicas.parameters(), lr=lr, m=m, law=law)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 - 2 * step / steps))
    for _ in range(steps):
        losses = replicas.map(example_losses, x[:, :512], noisy, in_dims=0)
        descend(optimizer, msgd_mean(losses, optimizer).sum())
        decay.step()
    return (replicas(x[:, 512:], in_dims=0).argmax(-1) == y[:, 512:]).float().mean(1)


def denoiser_error(n: int, m: int, runs: int, steps: int = 2000) -> Tensor:
    """Mean squared distance from the exact denoiser of the points ±1, trained on fresh data by AdamW."""
    replicas = Replicas(mlp(2, 64, 64, 1, seed=seed) for seed in range(runs))
    optimizer = attach(torch.optim.AdamW(replicas.parameters(), lr=3e-3), m=[m] * runs)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def examples(count: int) -> tuple[Tensor, Tensor, Tensor]:
        clean, sigma = torch.randn(runs, count).sign(), 0.3 + torch.rand(runs, count)
        x = clean + sigma * torch.randn(runs, count)
        return replicas(torch.stack([x, sigma], -1), in_dims=0)[..., 0], clean, torch.tanh(x / sigma**2)

    for _ in range(steps):
        denoised, clean, _ = examples(n)
        descend(optimizer, msgd_mean((denoised - clean).square(), optimizer).sum())
        decay.step()
    denoised, _, exact = examples(20_000)
    return (denoised - exact).square().mean(1).detach()


@app.command()
def quality(runs: int = 4) -> None:
    """Train a classifier on noisy labels and a denoiser on fresh data; print means ± standard errors."""
    print("Test accuracy")
    for lr in 0.01, 0.03, 0.1, 0.4, 1.0:
        for name, law, m in (
            ("full batch", "gaussian", 512),
            ("batch 8", "minibatch", 8),
            ("M-SGD, m = 8", "gaussian", 8),
        ):
            report(f"lr {lr}, {name}", classifier_accuracy(law, m, lr, runs))
    print("Denoiser error")
    for n, m in (256, 256), (8, 8), (256, 8):
        report(f"n = {n}, m = {m}", denoiser_error(n, m, runs))


if __name__ == "__main__":
    app()
