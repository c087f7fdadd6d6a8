"""`train`: from data to a folder that `load` opens."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from diffsamp.support.devices import default_device
from diffsamp.support.errors import check_positive
from diffsamp.training.checkpoints import claimed
from diffsamp.training.data import Dataset
from diffsamp.training.health import Health
from diffsamp.training.model import TrainedModel
from diffsamp.training.settings import Settings
from diffsamp.training.trainer import Trainer

SAVE_EVERY = 120.0
REPORT_STEPS = 50  # reading the loss waits for the device


def train(
    data: Dataset,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    save_every: float = SAVE_EVERY,
    device: torch.device | str | None = None,
    progress: bool = True,
    **settings: Any,
) -> TrainedModel:
    """Fit a network to `data`, keep it in the folder `out`, and return its moving average.

    Args:
        resume: go on from the checkpoint in `out`, if there is one, with its settings.
        save_every: seconds between checkpoints. Ctrl-C and SIGTERM also save one.
        progress: report on standard error, with a bar on a terminal.
        settings: the fields of `Settings`.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"expected a Dataset, got {type(data).__name__}; use read_data or from_array")
    check_positive("save_every", save_every, or_zero=True)
    folder = Path(out)
    with claimed(folder, resume) as stored:
        if stored is None:
            chosen = Settings.for_shape(data.description.shape, settings)
        elif (same := data.described_as(stored.data)) is None:
            raise ValueError(f"{folder} was trained on other data or labels: {stored.data}")
        else:
            data, chosen = same, stored.settings.resumed(settings)
        trainer = Trainer(data, chosen, torch.device(device or default_device()))
        if stored is not None:
            trainer.restore(folder, stored)
        if trainer.step > chosen.steps:
            raise ValueError(
                f"{folder} is already at step {trainer.step:,}, past the {chosen.steps:,} asked for"
            )
        _run(trainer, folder, save_every, progress)
    return TrainedModel(trainer.average, trainer.manifest())


def _run(trainer: Trainer, folder: Path, save_every: float, progress: bool) -> None:
    def say(text: str) -> None:
        if progress:
            tqdm.write(text, sys.stderr)

    def refusal(what: str) -> FloatingPointError:
        kept = f"{folder} keeps step {saved_step:,}" if saved_step else "nothing was saved"
        return FloatingPointError(
            f"training diverged by step {trainer.step:,} ({what}), so {kept}; try a lower --lr"
        )

    steps, saved_at, losses = trainer.settings.steps, time.monotonic(), []
    health, saved_step = Health(trainer), trainer.step
    size = sum(weight.numel() for weight in trainer.weights)
    say(f"Training {size:,} parameters on {trainer.data.description}.")
    bar = tqdm(
        total=steps, initial=trainer.step, unit="step", leave=False, disable=None if progress else True
    )
    with _signals_held() as interrupted, bar, torch.enable_grad():
        while trainer.step < steps:
            losses.append(trainer.advance())
            bar.update()
            stopping = interrupted()
            saving = stopping or trainer.step == steps or time.monotonic() - saved_at >= save_every
            if not saving and trainer.step % REPORT_STEPS:
                continue
            losses = losses[-REPORT_STEPS:]
            loss = float(torch.stack(losses).mean())
            if health.has_diverged(loss):
                raise refusal(f"the loss is {loss:.3g}")
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            if not saving:
                continue
            if (setback := health.setback()) is None:
                trainer.save(folder)
                saved_step = trainer.step
                say(f"Saved step {trainer.step:,} of {steps:,} in {folder} (loss {loss:.4f}).")
            elif stopping or trainer.step == steps:
                raise refusal(setback)
            else:  # a spike may pass
                say(f"Did not save step {trainer.step:,}, since {setback}.")
            saved_at = time.monotonic()
            if stopping:
                say("Stopped. Add --resume to go on.")
                break


@contextmanager
def _signals_held() -> Iterator[Callable[[], bool]]:
    """Put off Ctrl-C and SIGTERM to the end of the block, which can ask for them. A second acts at once."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) not in (None, signal.SIG_IGN)}
    held: list[int] = []

    def release() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        held.append(number)
        release()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield lambda: bool(held)
    finally:
        release()
    if held:
        signal.raise_signal(held[0])
