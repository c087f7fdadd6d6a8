import gc
import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

import simulated
from helpers import SIMULATED, need_tracing, tiny_unet

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if SIMULATED:
    simulated.install()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The libraries hold millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("traces"):
        need_tracing()
    met = {"cuda": torch.cuda.is_available(), "simulated": SIMULATED}
    met["device"] = any(met.values())
    for need, present in met.items():
        if item.get_closest_marker(need) and not present:
            pytest.skip(f"needs a device: {need}")


@pytest.fixture(autouse=True)
def placement():
    with simulated.Placement() if SIMULATED else nullcontext():
        yield


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFSAMP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A saved DDPM pipeline with tiny random weights."""
    from diffusers import DDPMPipeline, DDPMScheduler

    folder = tmp_path_factory.mktemp("checkpoint")
    DDPMPipeline(tiny_unet(), DDPMScheduler(prediction_type="v_prediction")).save_pretrained(folder)
    return folder
