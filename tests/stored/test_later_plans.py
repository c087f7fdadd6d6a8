"""Plans of versions 2 and 3, as those were first written, give what they gave then."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import diffsamp as ds
from networks import SHAPE, telling

FOLDER = Path(__file__).with_name("later-plans")
NOISE = ds.randn((2, *SHAPE), 0)
USES = {
    "whole": {},
    "midway": {"start": 0.5 * NOISE.flip(0), "strength": 0.67},
}


@pytest.mark.parametrize(("version", "use"), [(2, "whole"), (3, "whole"), (3, "midway")])
def test_it_opens_whole(version, use, tmp_path):
    path = FOLDER / f"version-{version}.json"
    plan = ds.Plan.load(path)
    found = ds.sample(telling(), noise=NOISE, plan=plan, **USES[use]).samples
    torch.testing.assert_close(
        found, load_file(FOLDER / "expected.safetensors")[f"{version} {use}"], atol=1e-4, rtol=0
    )
    plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()
