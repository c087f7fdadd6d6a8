import multiprocessing
import sys

import accelerate
import lightning
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils.data import DataLoader

from diffsamp.optim import MSGD, attach, msgd_mean
from optim.ddp_rank import run_rank
from optim.toy import SETTINGS, assert_equals_plain_loop, batches, flat, fresh, losses, network, train


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    # Accelerate keeps its settings in singletons, which later tests would inherit.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_accelerate_accumulation(accelerator):
    loader = DataLoader(batches().flatten(0, 1), batch_size=8)
    model, optimizer, loader = accelerator.prepare(*fresh(accumulate=4), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(msgd_mean(losses(model, batch), optimizer))
            optimizer.step()
            optimizer.zero_grad()
    assert_equals_plain_loop(flat(model), batches())
    with pytest.raises(TypeError, match="before Accelerate"):
        attach(accelerator.prepare(torch.optim.AdamW(model.parameters())), m=4)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, batch):
        return msgd_mean(losses(self.model, batch), self.optimizers())

    validation_step = training_step

    def configure_optimizers(self):
        return MSGD(self.parameters(), accumulate=self.trainer.accumulate_grad_batches, **SETTINGS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulate", [1, 4])
def test_lightning(accumulate, tmp_path):
    module, loader = Regression(), DataLoader(batches().flatten(0, 1), batch_size=32 // accumulate)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=accumulate,
        barebones=True,
        default_root_dir=tmp_path,
    )
    trainer.validate(module, loader)
    trainer.fit(module, loader, loader)
    assert_equals_plain_loop(flat(module), batches())


def test_compiled_step_matches_and_does_not_recompile():
    (model, optimizer), data = fresh(), batches(20)
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter)
    def step(batch):
        optimizer.zero_grad()
        msgd_mean(losses(model, batch), optimizer).backward()
        optimizer.step()

    graphs = []
    for batch in data:
        step(batch)
        graphs.append(counter.frame_count)
    assert 0 < graphs[2] == graphs[-1] <= 5
    assert_equals_plain_loop(flat(model), data)
    with pytest.raises(RuntimeError, match="msgd_mean"):
        torch.compile(optimizer.step, backend=counter)()


def test_distributed_checkpoint_helpers():
    model, optimizer = fresh()
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert_equals_plain_loop(train(model, optimizer, batches()), batches())


def test_two_ranks_share_one_weight_vector(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # Fresh interpreters: autograd cannot be used after a fork.
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=run_rank, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join(120)
        assert process.exitcode == 0
        for parameters in torch.load(tmp_path / f"{rank}.pt"):
            assert_equals_plain_loop(parameters, batches())
