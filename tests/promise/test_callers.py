"""What callers hand over is used as they expect, or refused."""

import json

import pytest
import torch
from torch import nn

import diffsamp as ds
from diffsamp.k_diffusion import sample_diffsamp
from helpers import SCHEDULES, need_tracing

NOISE = ds.randn((8, 3), 0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout().eval())

    def forward(self, x, time):
        return self.layers(x)


ENTRIES = {
    "sample": lambda model: ds.sample(model, noise=NOISE, steps=4).samples,
    "sweeps": lambda model: ds.sample(model, noise=NOISE, steps=4, processors=2).samples,
    "module": lambda model: ds.as_module(model, steps=4)(NOISE),
    "compiled": lambda model: torch.compile(ds.as_module(model, steps=4), backend="eager", fullgraph=True)(
        NOISE
    ),
    "exported": lambda model: torch.export.export(ds.as_module(model, steps=4), (NOISE,)).module()(NOISE),
}


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_network_in_train_mode_gives_evals_result_and_is_left_as_it_was(entry, hidden):
    if entry in ("compiled", "exported"):
        need_tracing()
    network = Network()
    model = ds.wrap((lambda x, t: network(x, t)) if hidden else network, SCHEDULES["flow"], "flow")
    samples = ENTRIES[entry](model)
    assert [layer.training for layer in network.layers] == [True, True, True, False]
    assert network.layers[1].running_var.tolist() == [1, 1, 1]
    network.eval()
    assert torch.equal(samples, ENTRIES[entry](model))


def test_what_inference_mode_prepared_serves_autograd():
    model = ds.wrap(Network().eval(), ds.NoiseSchedule.from_config({}))
    with torch.inference_mode():
        expected, module = ds.sample(model, noise=NOISE, steps=4).samples, ds.as_module(model, steps=4)
        module(NOISE)
    samples = module(noise := NOISE.clone().requires_grad_())
    assert torch.allclose(samples, expected, rtol=1e-4)
    assert torch.autograd.grad(samples.sum(), noise)[0].any()


def test_integer_noise_is_refused_at_every_entry():
    model, whole = ds.wrap(lambda x, t: x, SCHEDULES["edm"]), NOISE.long()
    for run in (
        lambda: ds.sample(model, noise=whole),
        lambda: ds.as_module(model)(whole),
        lambda: sample_diffsamp(lambda x, sigma: x, whole, torch.tensor([1.0, 0])),
    ):
        with pytest.raises(ValueError, match="int64"):
            run()


@pytest.mark.parametrize("count", [10**14, 10**30])
def test_more_samples_than_memory_holds_are_refused_before_any_call(count):
    with pytest.raises(ValueError, match="do not fit in the memory"):
        ds.sample(ds.wrap(lambda x, t: pytest.fail("called"), SCHEDULES["edm"]), (count, 2))


@pytest.mark.parametrize("end", [None, -1])
def test_a_plan_file_with_reversed_levels_is_refused(tmp_path, end):
    record = ds.make_plan(SCHEDULES["edm"], "unipc", sigmas=[9, 3, 1, 0.1]).to_record()
    record["sigmas"][:end] = record["sigmas"][:end][::-1]
    (tmp_path / "plan.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="levels rise"):
        ds.Plan.load(tmp_path / "plan.json")


def test_clip_limits_each_estimate_of_the_data():
    estimates, model = [], ds.wrap(lambda x, t: 0 * x, SCHEDULES["betas"], clip=0.5)
    ds.sample(model, noise=NOISE, steps=5, callback=lambda preview: estimates.append(preview.denoised))
    assert [float(each.abs().max()) for each in estimates] == [0.5] * 5
    assert ds.sample(model, noise=NOISE, steps=5).samples.abs().max() <= 0.5
