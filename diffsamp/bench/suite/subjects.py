"""The models of the suite."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from diffsamp.bench.suite import flows, policy, transformer
from diffsamp.bench.suite.galaxies import galaxies
from diffsamp.bench.suite.imputer import imputer
from diffsamp.evaluation.testbed import SCREENED, SEED, Testbed
from diffsamp.loading import load
from diffsamp.models.base import Model
from diffsamp.models.network import Network
from diffsamp.models.targets import TARGETS
from diffsamp.support.devices import default_device

OUTSIDE, RESERVED, OWN, EXACT, YOURS = "Trained by others", "Reserved", "Trained here", "Exact", "Yours"
CIFAR = "google/ddpm-cifar10-32"


@dataclass(frozen=True)
class Subject:
    """A model to score. To add yours: `Subject("mine", lambda: model)`."""

    name: str
    load: Callable[[], Model]
    count: int = 64  # of test samples
    screened: int = SCREENED  # of those, how many every peer runs on
    group: str = YOURS
    needs: Path | None = None  # a file or folder that the user must fetch

    def testbed(self, count: int | None = None, seed: int = SEED, device: str | None = None) -> Testbed:
        model = self.load().on(device)
        if self.group != YOURS and isinstance(model, Network) and isinstance(model.fn, nn.Module):
            model.fn.to(device or default_device())
            model.replayable = True  # they are pure, so their results can be cached
        return Testbed(model, count or self.count, seed, self.screened)


def subjects(weights: Path, fashion: Path = transformer.DEBIAN_FOLDER) -> dict[str, Subject]:
    """`weights` holds galaxygrad's `.eqx` files and `csdi.safetensors`; `fashion` holds Fashion-MNIST."""

    def galaxy(name: str, count: int, group: str) -> Subject:
        path = weights / f"eqx_{name}.eqx"
        return Subject(name, partial(galaxies, path), count, 16, group, path)

    csdi = weights / "csdi.safetensors"
    found = [
        Subject("cifar10", partial(load, CIFAR), group=OUTSIDE),
        galaxy("hsc_ScoreNet32", 128, OUTSIDE),
        galaxy("ZTF_ScoreNet32", 512, OUTSIDE),  # a few bright samples in a hundred make half of the error
        galaxy("hsc_LogNet32", 128, OUTSIDE),
        Subject("csdi", partial(imputer, csdi), 16, 2, OUTSIDE, csdi),
        *(galaxy(name, 32, RESERVED) for name in ("hsc_ScoreNet64", "quasar_lens72")),
        Subject("transformer", partial(transformer.transformer, fashion), 200, 20, OWN, fashion),
        Subject("policy", policy.policy, 2048, 2048, OWN),
        Subject("flow", flows.flow, 2048, 2048, OWN),
        Subject("reflow", flows.reflow, 2048, 2048, OWN),
        *(Subject(name, make, 1024, group=EXACT) for name, make in TARGETS.items()),
    ]
    return {subject.name: subject for subject in found}
