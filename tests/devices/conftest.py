import pytest

from diffsamp.engine.graphs import Graphs
from diffsamp_kernels import OFF_SWITCH


@pytest.fixture
def captures(monkeypatch):
    """A list that grows by one at each capture."""
    made, capture = [], Graphs.capture
    monkeypatch.setattr(Graphs, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


@pytest.fixture
def triton():
    pytest.importorskip("triton")


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setenv(OFF_SWITCH, "0")
