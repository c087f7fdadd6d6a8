"""Plans on models that they were not fitted for: `PYTHONPATH=tests python -m promise.unsuited` counts how
often each kind of check refuses them, by how their true error compares with auto's."""

import copy
import warnings
from collections import defaultdict

import numpy as np
import torch

import diffsamp as ds
from diffsamp.engine import Stepper, bind
from diffsamp.evaluation.metrics import errors
from diffsamp.models import targets
from diffsamp.plans.signature import traits_of
from helpers import SCHEDULES

BETAS = SCHEDULES["betas"]


class Labelled(torch.nn.Module):
    """One set of weights, whose label picks one of `models`."""

    def __init__(self, models):
        super().__init__()
        self.models, self.gain, self.rows = models, torch.nn.Parameter(torch.ones(1)), 0

    def forward(self, x, t, label):
        self.rows += len(x)
        return self.gain * self.models[label](x, t, self.models[label].conditioning)

    def model(self, label):
        first = next(iter(self.models.values()))
        return ds.wrap(self, first.schedule, "sample", shape=first.shape, conditioning={"label": label})


def shapes(size):
    """Gaussians and mixtures. A name that starts with another is a slight change of that one."""
    mean, mixture = ds.randn((size,), 0), targets.mixture(size, 0, BETAS)
    moved = mixture.means + 0.05 * ds.randn((16, size), 3)
    return {
        "centred": ds.Gaussian(0 * mean, 0.25, schedule=BETAS),
        "narrow": ds.Gaussian(mean, 0.1, schedule=BETAS),
        "narrow, mirrored": ds.Gaussian(-mean, 0.1, schedule=BETAS),
        "narrow, tuned": ds.Gaussian(1.03 * mean, 0.105, schedule=BETAS),
        "wide": ds.Gaussian(ds.randn((size,), 5), 0.5, schedule=BETAS),
        "modes": mixture,
        "modes, tuned": ds.GaussianMixture(mixture.weights, moved, 1.1 * mixture.variances, schedule=BETAS),
        "other modes": targets.mixture(size, 7, BETAS),
    }


def guided(schedule):
    """Latent-like targets, with guidance that the caller cannot see."""

    def hidden(guidance, seed):
        inner = targets.latent(schedule, guidance, seed)
        return ds.wrap(lambda x, t: inner(x, t, inner.conditioning), schedule, "sample", shape=inner.shape)

    models = {f"guidance {scale}": hidden(scale, 0) for scale in (1, 2, 3, 5, 7.5)}
    return models | {
        f"guidance {scale}, prompt {seed}": hidden(scale, seed) for scale in (1, 5) for seed in (1, 2)
    }


def true_ratio(model, plan, count=256):
    noise = ds.randn((count, *model.shape), 9)
    exact, ours, auto = (
        ds.sample(model, noise=noise, **settings).samples
        for settings in ({"steps": 64}, {"plan": plan.unchecked()}, {"steps": plan.rounds})
    )
    return float(errors(ours, exact).mean() / errors(auto, exact).mean())


def refuses(model, plan, count):
    try:
        ds.sample(model, count=count, seed=11, plan=copy.deepcopy(plan))  # a copy remembers no trial
    except ds.UnsuitedPlanError:
        return True
    return False


def without_the_model(model, plan, count):
    """The shares of batches that the scheduler and k-diffusion would refuse, and refuse or warn about."""
    run = Stepper(bind(plan, model.schedule, model.prediction), ds.randn((64, *model.shape), 11))
    run.finish(model.caller(model.conditioning, 64 * plan.processors))
    outcomes = []
    for trail in zip(*(part.split(count) for part in run.trail()), strict=True):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                plan.signature.check(traits_of(trail))
                outcomes.append((False, bool(warned)))
            except ds.UnsuitedPlanError:
                outcomes.append((True, True))
    return np.mean(outcomes, 0)


def kind(ratio, akin):
    if ratio <= 1.5:
        return "up to 1.5, " + ("akin" if akin else "unrelated")
    return "1.5 to 3" if ratio <= 3 else "3 to 10" if ratio <= 10 else "over 10"


@torch.no_grad()
def main():
    families = [(shapes(size), ("centred", "narrow", "modes")) for size in (2, 64, 1000)]
    families += [
        (guided(schedule), ("guidance 1", "guidance 5"))
        for schedule in (targets.latent_schedule(), ds.NoiseSchedule.flow())
    ]
    found = defaultdict(list)
    for models, fitted in families:
        network = Labelled(models)
        for name in fitted:
            for size in (5, 1), (10, 1), (5, 4):
                plan = ds.calibrate(network.model(name), *size, progress=False)
                for label, other in models.items() if plan.signature else ():
                    model = network.model(label)
                    row = [refuses(other, plan, 1), refuses(model, plan, 1), refuses(model, plan, 16)]
                    row += [*without_the_model(model, plan, 1), *without_the_model(model, plan, 16)]
                    found[kind(true_ratio(model, plan), label.startswith(name))].append(row)
    print(
        "| Ratio | Pairs | Other weights | Other label, 1 | 16 | No model, 1 | or warned | 16 | or warned |"
    )
    for name, rows in sorted(found.items()):
        print(f"| {name} | {len(rows)} |", *(f"{share:.1%} |" for share in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
