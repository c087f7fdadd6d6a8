"""Real launches of each kernel, compiled for sm_90. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("stub_driver.py")
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_every_kernel_compiles_in_plain_float32(compiled):
    names = {f"{name}_kernel" for name in ("advance", "gain", "scan", "judge", "settle", "slide", "mixture")}
    assert names <= {each["kernel"] for each in compiled}
    for each in compiled:
        assert each["cubin"]
        assert ".target sm_90" in each["ptx"]
        assert "f64" not in each["ttir"]  # a stray Python float would widen the arithmetic
        assert "tt.dot" not in each["ttir"]  # Triton can turn a sum of products into one, in TF32


def test_large_rounds_load_sixteen_bytes_at_a_time(compiled):
    (large,) = (each for each in compiled if (each["case"], each["kernel"]) == ("large", "advance_kernel"))
    assert large["ptx"].count("ld.global.v4") >= 2 * (2 + 4)  # the input, the output and four terms


def test_other_rounds_seeds_and_step_counts_compile_nothing(compiled):
    assert not [each for each in compiled if each["case"] == "again"]
