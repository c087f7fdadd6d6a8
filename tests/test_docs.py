import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import DDPMScheduler

import diffsamp as ds
from helpers import gaussian_network, need_tracing, relative_error

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECORDS = [ROOT / "CHANGELOG.md", *sorted((ROOT / "benchmarks").rglob("*.md"))]


def examples(page):
    blocks = re.findall(r"(<!-- not run -->\s*)?```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    return [(not skipped, code) for skipped, code in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if "torch.export.export(" in page.read_text(encoding="utf-8"):
        need_tracing()
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch.random.fork_rng(devices=[]):
        for runnable, code in examples(page):
            compiled = compile(code, page.name, "exec")
            if runnable:
                exec(compiled, names)


@pytest.mark.parametrize("page", PAGES + RECORDS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def defined_in(page):
    names = {}
    for runnable, code in examples(ROOT / "docs" / page):
        exec(code if runnable else "", names)
    return names


def test_the_flow_matching_example_agrees_with_that_librarys_solver():
    solver = pytest.importorskip("flow_matching.solver")
    usual, noise = gaussian_network("flow", "flow"), ds.randn((8, 3), 0)

    def velocity(x, t):
        return -usual(x, 1000 * (1 - t.expand(len(x))))

    expected = solver.ODESolver(velocity).sample(noise, step_size=0.01, method="midpoint")
    model = defined_in("getting-started.md")["from_flow_matching"](velocity)
    assert relative_error(ds.sample(model, noise=noise, steps=10).samples, expected) < 0.005


@pytest.mark.traces
def test_the_policy_examples_on_stand_ins_with_lerobots_interfaces():
    names, noise, mean = defined_in("deploying.md"), ds.randn((4, 3, 2), 0), torch.full((4, 1, 1), -0.2)
    expected, noised, flowing = (
        mean + 0.5 * noise,
        gaussian_network("betas", "epsilon"),
        gaussian_network("flow", "flow"),
    )
    diffusion = SimpleNamespace(
        unet=lambda x, t, global_cond: noised(x, t, global_cond),
        noise_scheduler=DDPMScheduler(clip_sample=False),
        config=SimpleNamespace(horizon=3, action_feature=SimpleNamespace(shape=(2,))),
    )
    names["speed_up_diffusion"](diffusion, 10)
    assert relative_error(diffusion.conditional_sample(4, mean, noise=noise), expected) < 0.01
    assert diffusion.conditional_sample(4, mean).shape == noise.shape

    flow = SimpleNamespace(
        denoise_step=lambda x_t, timestep, cache: flowing(x_t, 1000 * timestep, cache),
        config=SimpleNamespace(),
    )
    names["speed_up_flow"](flow, 10)
    actions = noise - flow.denoise_step(x_t=noise, timestep=torch.ones(4), cache=mean) / flow.config.num_steps
    assert relative_error(actions, expected) < 0.01
