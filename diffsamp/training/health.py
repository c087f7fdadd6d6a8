"""Tells weights that are worth saving from those that have diverged, or got clearly worse."""

import math

from diffsamp.training.trainer import Trainer

# How far a loss may rise above the best saved one: a factor, then an amount. Targets have unit scale.
AVERAGE_SLACK = 1.1, 0.02
RAW_SLACK = 2.0, 0.2  # raw weights are noisier, and so is a short average
LONG_EMA = 0.99
HOPELESS = 100.0  # times the starting loss


class Health:
    """Compares losses on one fixed set of examples, so that no luck of the batch enters."""

    def __init__(self, trainer: Trainer):
        self.trainer = trainer
        self.best = trainer.probe_losses()
        self.ceiling = HOPELESS * max(1.0, *self.best)

    def has_diverged(self, batch_loss: float) -> bool:
        """Quick enough to ask often. One outlier can raise a batch's loss, so the probe decides."""
        if not (math.isfinite(batch_loss) and self.trainer.is_finite()):
            return True
        return batch_loss > self.ceiling and not max(self.trainer.probe_losses()) < self.ceiling

    def setback(self) -> str | None:
        """What speaks against saving now. If nothing does, later weights must match these."""
        losses = self.trainer.probe_losses()
        slacks = AVERAGE_SLACK if self.trainer.settings.ema >= LONG_EMA else RAW_SLACK, RAW_SLACK
        for loss, best, (factor, amount) in zip(losses, self.best, slacks, strict=True):
            if not loss <= factor * best + amount:
                return f"the loss rose from {best:.3g} to {loss:.3g}"
        self.best = [min(pair) for pair in zip(losses, self.best, strict=True)]
        return None
