"""Under the defaults, never clearly worse than the sampler that is replaced, at the same number of calls."""

import pytest

from promise.entries import PAIRS
from promise.flawed import FLAWS, MARGIN, distance, flawed, noise_for, sampling_noise
from promise.settings import SETTINGS

STEPS = (1, 2, 3, 5, 9, 10, 20, 50)


def cells(setting, entry, steps=STEPS):
    """(flaw, steps, our distance, the replaced sampler's)."""
    noise = noise_for(setting.clip)
    for flaw in FLAWS:
        if flaw == "whole" and setting.continuous:  # their times are no timesteps
            continue
        network = flawed(setting.schedule, setting.prediction, flaw)
        for count in steps:
            if count <= setting.config.get("num_train_timesteps", 1000):
                yield flaw, count, *(distance(run(setting, network, noise, count)) for run in PAIRS[entry])


def cases():
    for name, setting in SETTINGS.items():
        for entry in PAIRS.keys() - ({"scheduler"} if setting.continuous else set()):
            yield name, entry


@pytest.mark.parametrize(("name", "entry"), sorted(cases()))
def test_no_cell_is_clearly_worse(name, entry):
    setting = SETTINGS[name]
    unseen = sampling_noise(noise_for(setting.clip).shape[1])
    worse = [cell[:2] for cell in cells(setting, entry) if cell[2] > MARGIN * cell[3] + unseen]
    assert not worse
