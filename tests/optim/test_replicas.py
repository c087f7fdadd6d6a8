import io
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from diffsamp.optim import LAWS, MSGD, ReplicaMSGD, Replicas, attach, msgd_mean
from optim.toy import batches, flat, losses, network, train

EACH = {
    "lr": [0.01, 0.05, 0.02],
    "m": [1, 4, 64],
    "momentum": [0.5, 0.9, 0.1],
    "weight_decay": [0.1, 0.0, 0.01],
    "seed": [7, 3, 11],
}


def stack():
    return Replicas(network(seed) for seed in range(3))


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("law", LAWS)
def test_replicas_equal_separate_runs(law, nesterov):
    replicas = stack()
    optimizer = ReplicaMSGD(replicas.parameters(), law=law, nesterov=nesterov, **EACH)
    train(replicas, optimizer, batches(), CosineAnnealingLR(optimizer, 5))
    for index in range(3):
        model, own = network(index), {name: values[index] for name, values in EACH.items()}
        alone = MSGD(model.parameters(), law=law, nesterov=nesterov, **own)
        expected = train(model, alone, batches(), CosineAnnealingLR(alone, 5))
        torch.testing.assert_close(flat(replicas[index]), expected, rtol=0, atol=1e-13)


def test_attached_adam_trains_replicas():
    replicas, model = stack(), network(1)
    train(replicas, attach(torch.optim.Adam(replicas.parameters()), m=[2, 4, 8], seed=5), batches())
    expected = train(model, attach(torch.optim.Adam(model.parameters()), m=4, seed=6), batches())
    torch.testing.assert_close(flat(replicas[1]), expected, rtol=0, atol=1e-13)


def test_divergence_and_clipping_spare_the_others():
    def run(first_lr):
        replicas = stack()
        optimizer = ReplicaMSGD(replicas.parameters(), lr=[first_lr, 0.1, 0.1], m=4, momentum=0.9)
        for batch in batches():
            optimizer.zero_grad()
            msgd_mean(losses(replicas, batch), optimizer).sum().backward()
            replicas.clip_grad_norm_(0.5)
            optimizer.step()
        return torch.stack([flat(replica) for replica in replicas])

    diverged, calm = run(math.inf), run(0.1)
    assert diverged[0].isnan().any()
    assert torch.equal(diverged[1:], calm[1:])


def test_clipping_matches_torch_for_each_replica():
    replicas, limits, batch = stack(), [0.1, 0.5, math.inf], batches()[0]
    losses(replicas, batch).mean(1).sum().backward()
    norms = replicas.clip_grad_norm_(limits)
    for index, model in enumerate(replicas):
        losses(model, batch).mean().backward()
        torch.testing.assert_close(norms[index], nn.utils.clip_grad_norm_(model.parameters(), limits[index]))
        torch.testing.assert_close(replicas.stacked[0].weight.grad[index], model[0].weight.grad)


def test_resume_is_bit_for_bit():
    first, second, file = stack(), stack(), io.BytesIO()
    optimizer, resumed = ReplicaMSGD(first.parameters(), **EACH), ReplicaMSGD(second.parameters(), m=2)
    train(first, optimizer, batches())
    torch.save([first.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    for part, state in zip((second, resumed), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(second, resumed, batches()), train(first, optimizer, batches()))


def test_own_data_buffers_and_tied_weights():
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).double()
        model[2].weight = model[0].weight
        return model

    models, data = [build() for _ in range(4)], batches()
    replicas = Replicas(models)
    for training in True, False:
        expected = torch.stack([model.train(training)(x) for model, x in zip(models, data, strict=True)])
        torch.testing.assert_close(replicas.train(training)(data, in_dims=0), expected)
    assert replicas.stacked[2].weight is replicas.stacked[0].weight


def test_map_batches_the_loss():
    replicas, batch = stack(), batches()[0]
    torch.testing.assert_close(replicas.map(losses, batch), torch.stack([losses(m, batch) for m in replicas]))


@pytest.mark.parametrize("name", EACH)
def test_settings_must_fit_the_replicas(name):
    with pytest.raises(ValueError, match=rf"^{name} .*3"):
        ReplicaMSGD(stack().parameters(), **{**EACH, name: [1, 2]})


def test_misuse_is_named():
    with pytest.raises(ValueError, match="same parameters"):
        Replicas([nn.Linear(2, 2), nn.Linear(2, 3)])
    with pytest.raises(ValueError, match=r"Replicas\(models\)"):
        ReplicaMSGD(network().parameters(), m=4)
    with pytest.raises(ValueError, match=r"\(3, n\)"):
        msgd_mean(torch.ones(3, requires_grad=True), ReplicaMSGD(stack().parameters(), m=4))
