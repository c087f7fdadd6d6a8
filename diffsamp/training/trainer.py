"""A network, its moving average and its optimizer."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from diffsamp.optim import MSGD, attach, msgd_mean
from diffsamp.support.devices import upload
from diffsamp.support.seeds import sample_keys
from diffsamp.training import checkpoints
from diffsamp.training.checkpoints import Manifest
from diffsamp.training.data import Dataset
from diffsamp.training.networks import make_network
from diffsamp.training.objectives import OBJECTIVES
from diffsamp.training.settings import Settings

WARMUP_STEPS = 100
MOST_GRADIENT_NORM = 1.0
MOMENTUM = 0.9
PROBE_BATCHES, PROBE_ROWS = 8, 32


def make_optimizer(parameters: list[Tensor], settings: Settings) -> torch.optim.Optimizer:
    if settings.optimizer == "adamw":
        adamw = torch.optim.AdamW(parameters, settings.lr, betas=(MOMENTUM, 0.99), fused=True)
        return adamw if settings.m is None else attach(adamw, settings.m, seed=settings.seed)
    if settings.m is None:
        return torch.optim.SGD(parameters, settings.lr, MOMENTUM)
    return MSGD(parameters, settings.lr, MOMENTUM, m=settings.m, seed=settings.seed)


class Trainer:
    """A step's batch, noise and rates follow from the seed and its number, whatever the run's length."""

    def __init__(self, data: Dataset, settings: Settings, device: torch.device):
        self.data, self.settings, self.device, self.step = data, settings, device, 0
        self.classes = len(data.description.classes)
        network = make_network(data.description.shape, settings.width, self.classes, settings.seed)
        self.average = network.to(device).requires_grad_(False)
        self.network = copy.deepcopy(self.average).train().requires_grad_(True)
        self.weights: list[Tensor] = list(self.network.parameters())
        self.averages: list[Tensor] = list(self.average.parameters())
        self.optimizer = make_optimizer(self.weights, settings)

    def _draw(self, step: int, count: int) -> list[Tensor | None]:
        """A step's batch: input, time, labels and wanted output."""
        key = sample_keys(self.settings.seed, range(step, step + 1))
        generator = torch.Generator().manual_seed(int(key))
        rows = torch.randint(len(self.data.values), (count,), generator=generator)
        data = self.data.batch(rows)
        noise = torch.randn(data.shape, generator=generator)
        jitter, coin = torch.rand(2, count, generator=generator)
        # One level from each of `count` equal strata makes the gradient less noisy.
        x, time, target = OBJECTIVES[self.settings.objective].example(
            data, noise, (torch.arange(count) + jitter) / count
        )
        labels = self.data.labels
        if labels is not None:
            labels = labels[rows].masked_fill(coin < self.settings.label_dropout, self.classes)
        batch = x, time, labels, target
        return [part if part is None else upload(part, self.device) for part in batch]

    def _losses(self, network: nn.Module, batch: list[Tensor | None]) -> Tensor:
        *inputs, target = batch
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.precision == "bf16"):
            output = network(*inputs)
        return (output.float() - target).square().flatten(1).mean(1)

    @torch.no_grad()
    def probe_losses(self) -> list[float]:
        """Of the averaged and of the raw weights, always on the same examples."""
        batches = (self._draw(step, PROBE_ROWS) for step in range(PROBE_BATCHES))
        losses = [
            self._losses(network, batch) for batch in batches for network in (self.average, self.network)
        ]
        return torch.stack(losses).view(-1, 2, PROBE_ROWS).mean((0, 2)).tolist()

    def advance(self) -> Tensor:
        """Take a step, and return its loss."""
        settings, optimizer = self.settings, self.optimizer
        losses = self._losses(self.network, self._draw(self.step, settings.batch))
        loss = losses.mean() if settings.m is None else msgd_mean(losses, optimizer)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, MOST_GRADIENT_NORM, foreach=True)
        self.step += 1
        optimizer.param_groups[0]["lr"] = settings.lr * min(1, self.step / WARMUP_STEPS)
        optimizer.step()
        with torch.no_grad():
            # Early on, the average spans about the last tenth of the steps.
            torch._foreach_lerp_(self.averages, self.weights, max(1 - settings.ema, 10 / (self.step + 9)))
        return loss.detach()

    def is_finite(self) -> bool:
        return bool(torch.nn.utils.get_total_norm(self.weights).isfinite())

    def manifest(self) -> Manifest:
        msgd = self.optimizer.param_groups[0].get("msgd")
        return Manifest(step=self.step, settings=self.settings, data=self.data.description, msgd=msgd)

    def save(self, folder: Path) -> None:
        resume = self.network.state_dict()
        for name, weight in self.network.named_parameters():
            resume |= {f"{name}:{kind}": value for kind, value in self.optimizer.state[weight].items()}
        checkpoints.write(folder, self.manifest(), {"model": self.average.state_dict(), "resume": resume})

    def restore(self, folder: Path, manifest: Manifest) -> None:
        self.step = manifest.step
        self.average.load_state_dict(checkpoints.read_tensors(folder, manifest, "model"))
        resume = checkpoints.read_tensors(folder, manifest, "resume")
        self.network.load_state_dict({name: value for name, value in resume.items() if ":" not in name})
        for key, value in resume.items():
            name, _, kind = key.partition(":")
            if kind:
                weight = self.network.get_parameter(name)
                # Fused updates need the state in the weight's memory layout, which the file does not keep.
                self.optimizer.state[weight][kind] = (
                    torch.empty_like(weight).copy_(value) if value.ndim else value.to(self.device, copy=True)
                )
        if manifest.msgd is not None:
            self.optimizer.param_groups[0]["msgd"] = manifest.msgd
