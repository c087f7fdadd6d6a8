"""What a training run is told, and its defaults."""

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import Self

from diffsamp.support.records import Record

# The others decide what the stored weights and optimizer state mean.
ADJUSTABLE = ("steps", "batch", "lr", "ema", "precision")


class Settings(Record):
    """docs/training.md explains each."""

    objective: Literal["flow", "score"] = "flow"
    optimizer: Literal["adamw", "sgd", "msgd"] = "adamw"
    m: Annotated[float, Field(gt=0)] | None = None
    steps: Annotated[int, Field(ge=1)]
    batch: Annotated[int, Field(ge=1, le=2**20)]
    lr: Annotated[float, Field(gt=0)]
    ema: Annotated[float, Field(ge=0, lt=1)] = 0.999
    label_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    width: Annotated[int, Field(ge=8, le=4096, multiple_of=8)]
    precision: Literal["fp32", "bf16"] = "fp32"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @classmethod
    def for_shape(cls, shape: tuple[int, ...], chosen: dict[str, Any]) -> Self:
        """The `chosen` settings, and for the rest what suits samples of this shape."""
        if len(shape) > 1:
            defaults = {"steps": 20_000, "batch": 64, "lr": 1e-3, "width": 64}
        elif shape[0] > 8:
            defaults = {"steps": 4000, "batch": 256, "lr": 2e-3, "width": 256}
        else:
            defaults = {"steps": 4000, "batch": 1024, "lr": 2e-3, "width": 64}
        if chosen.get("optimizer") in ("sgd", "msgd"):
            defaults["lr"] = 0.03
        settings = cls.checked(defaults | chosen, "bad setting")
        if settings.optimizer == "msgd" and settings.m is None:
            raise ValueError("the msgd optimizer needs m, the batch size whose gradient noise it imitates")
        return settings

    def resumed(self, chosen: dict[str, Any]) -> Self:
        stored = self.model_dump()
        settings = self.checked(stored | chosen, "bad setting")
        for name, value in chosen.items():
            if name not in ADJUSTABLE and value != stored[name]:
                raise ValueError(f"this run has {name} {stored[name]}, which cannot change to {value}")
        return settings
