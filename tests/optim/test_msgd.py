import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

from diffsamp.optim import LAWS, MSGD, attach, msgd_mean, sample_weights
from optim.toy import (
    assert_equals_plain_loop,
    batches,
    flat,
    fresh,
    losses,
    network,
    plain_mean,
    train,
)


def applied_weights(optimizer, size, **options):
    values = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    msgd_mean(values, optimizer, **options).backward()
    return values.grad


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
        {"momentum": 0.9, "dampening": 0.1, "foreach": True, "maximize": True},
        {"momentum": 0.9, "weight_decay": 0.01, "fused": True},
    ],
)
def test_full_m_is_sgd_bit_for_bit(law, options):
    def run(build, mean, **extra):
        model = network(dtype=torch.float32)
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
        return train(model, build(groups, lr=0.01, **options, **extra), batches(n=23).float(), mean=mean)

    assert torch.equal(run(MSGD, msgd_mean, m=23, law=law), run(torch.optim.SGD, plain_mean))


@pytest.mark.parametrize("law", LAWS)
def test_gradient_uses_the_public_weights(law):
    _, optimizer = fresh(law=law)
    for draw in range(20):
        expected = sample_weights(32, 4, law, seed=3, draw=draw, dtype=torch.float64)
        torch.testing.assert_close(applied_weights(optimizer, 32), expected, rtol=0, atol=1e-15)
        optimizer.step()


@pytest.mark.parametrize("last", [0.3, math.inf])
def test_value_is_the_plain_mean(last):
    values = torch.tensor([0.1, 0.7, 2.0, 5.0, last], requires_grad=True)
    assert msgd_mean(values, fresh()[1]) == values.mean()


def test_other_uses_of_the_losses_are_not_weighted():
    values = torch.zeros(8, requires_grad=True)
    (0 * msgd_mean(values, fresh()[1]) + values.sum()).backward()
    assert torch.equal(values.grad, torch.ones(8))


def test_evaluation_draws_nothing():
    model, optimizer = fresh()
    with torch.no_grad():
        msgd_mean(losses(model, batches()[0]), optimizer)
    assert_equals_plain_loop(train(model, optimizer, batches()), batches())


def test_m_is_clamped_on_a_short_batch():
    assert applied_weights(fresh()[1], 2).tolist() == [0.5, 0.5]


def test_losses_stay_on_their_device():
    values = torch.zeros(8, device="meta", requires_grad=True)
    msgd_mean(values, fresh()[1]).backward()
    assert values.grad.is_meta


@pytest.mark.parametrize("by_hand", [False, True])
def test_scheduled_m(by_hand):
    _, optimizer = fresh(law="minibatch", m=1 if by_hand else lambda step: 2**step)
    for step in range(7):
        if by_hand:
            optimizer.param_groups[0]["m"] = 2**step
        assert applied_weights(optimizer, 32).count_nonzero() == min(2**step, 32)
        optimizer.step()


@pytest.mark.parametrize(
    "build",
    [
        lambda params, seed: MSGD(params, lr=0.1, m=4, momentum=0.9, seed=seed),
        lambda params, seed: MSGD(params, lr=0.1, m=lambda step: 2 + step, law="dirichlet", seed=seed),
        lambda params, seed: attach(torch.optim.AdamW(params), m=4, seed=seed),
    ],
)
def test_resume_is_bit_for_bit(build):
    def start(seed):
        model = network(seed)
        optimizer = build(model.parameters(), seed)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)

    data, first, second, file = batches(6), start(0), start(1), io.BytesIO()
    train(*first[:2], data[:3], first[2])
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(*second[:2], data[3:], second[2]), train(*first[:2], data[3:], first[2]))


def test_snapshots_do_not_change():
    model, optimizer = fresh()
    snapshot = optimizer.state_dict()
    before = copy.deepcopy(snapshot)
    train(model, optimizer, batches())
    assert snapshot == before


def test_loading_a_stock_checkpoint_keeps_the_weighting():
    model, optimizer = fresh(lr=1.0)
    optimizer.load_state_dict(torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9).state_dict())
    assert_equals_plain_loop(train(model, optimizer, batches()), batches())


def test_accumulation_setting_is_not_loaded():
    model, optimizer = fresh()
    optimizer.load_state_dict(fresh(accumulate=4)[1].state_dict())
    assert_equals_plain_loop(train(model, optimizer, batches()), batches())


def test_newer_checkpoint_is_refused():
    checkpoint = fresh()[1].state_dict()
    checkpoint["param_groups"][0]["msgd"]["version"] += 1
    with pytest.raises(ValueError, match="newer"):
        fresh()[1].load_state_dict(checkpoint)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_train_and_guard_alike(clone):
    model, optimizer = clone(fresh())
    assert_equals_plain_loop(train(model, optimizer, batches()), batches())
    with pytest.raises(RuntimeError, match="msgd_mean"):
        optimizer.step()


def test_closure_and_hooks_run_once():
    torch.optim.SGD(network().parameters())  # makes torch wrap SGD.step, which must not fire hooks again
    (model, optimizer), calls = fresh(), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    for batch in batches():

        def closure(batch=batch):
            optimizer.zero_grad()
            calls.append(msgd_mean(losses(model, batch), optimizer))
            calls[-1].backward()
            return calls[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is calls[-2]
    assert len(calls) == 8
    assert_equals_plain_loop(flat(model), batches())


def test_repeated_closure_sees_the_same_weights():
    theta, targets = nn.Parameter(torch.zeros(())), torch.arange(8.0)
    optimizer = attach(torch.optim.LBFGS([theta], tolerance_change=0), m=2)

    def closure():
        optimizer.zero_grad()
        loss = msgd_mean((theta - targets).square(), optimizer)
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(theta.detach(), sample_weights(8, 2, seed=0) @ targets)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflow", [0, 6])
def test_grad_scaler_skips_one_step(fused, overflow):
    data, scaler = batches(8).float(), torch.amp.GradScaler("cpu")
    model, optimizer = fresh(torch.float32, fused=fused)
    reference = network(dtype=torch.float32)
    sgd = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.9)
    for step, batch in enumerate(data):
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(msgd_mean(losses(model, batch), optimizer)).backward()
        if step == overflow:
            model[0].bias.grad[0] = math.inf
        else:
            # A fused kernel skips inside `step`, which then counts.
            skipped = step > overflow and not (fused and overflow)
            weights = sample_weights(32, 4, seed=3, draw=step - skipped)
            train(reference, sgd, [batch], mean=lambda values, _, weights=weights: values @ weights)
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(flat(model), flat(reference))


def test_autocast():
    model, optimizer = fresh(torch.float32)
    for batch in batches().float():
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            values = losses(model, batch.bfloat16())
            msgd_mean(values, optimizer).backward()
        optimizer.step()
    assert values.dtype == torch.bfloat16
    torch.testing.assert_close(flat(model).double(), train(*fresh(), batches()), rtol=0, atol=0.01)


def embedding_step(sparse, **options):
    torch.manual_seed(0)
    dense, table = nn.Parameter(torch.ones(3)), nn.Embedding(10, 3, sparse=sparse)
    groups = [{"params": [dense]}, {"params": table.parameters(), **options}]
    optimizer = MSGD(groups, lr=0.1, m=2, momentum=0.9)
    msgd_mean((table(torch.tensor([1, 1, 4, 7])) @ dense).square(), optimizer).backward()
    return dense, table.weight, optimizer


def test_sparse_gradients_equal_dense():
    (_, sparse, first), (_, dense, second) = embedding_step(True), embedding_step(False)
    first.step()
    second.step()
    torch.testing.assert_close(sparse, dense)


@pytest.mark.parametrize("option", [{"weight_decay": 0.1}, {"fused": True}])
def test_sparse_gradients_are_refused_before_any_change(option):
    dense, _, optimizer = embedding_step(True, **option)
    with pytest.raises(RuntimeError, match=next(iter(option))):
        optimizer.step()
    assert (dense == 1).all()


def test_accumulation_equals_one_batch():
    model, optimizer = fresh(accumulate=4)
    for batch in batches():
        optimizer.zero_grad()
        for chunk in batch.chunk(4):
            (msgd_mean(losses(model, chunk), optimizer) / 4).backward()
        optimizer.step()
    assert_equals_plain_loop(flat(model), batches())


def test_unequal_chunks_equal_one_batch():
    model, optimizer = fresh()
    for batch in batches():
        optimizer.zero_grad()
        for start, end in (5, 25), (0, 5), (25, 32):
            loss = msgd_mean(losses(model, batch[start:end]), optimizer, n=32, offset=start)
            (loss * (end - start) / 32).backward()
        optimizer.step()
    assert_equals_plain_loop(flat(model), batches())


def test_short_last_chunk_and_unfinished_vector():
    _, optimizer = fresh()
    # The second step is expected to be as short as the first.
    first, second = (sample_weights(n, 4, seed=3, draw=draw).double() for draw, n in enumerate([32, 16]))
    applied_weights(optimizer, 8, accumulate=4)
    torch.testing.assert_close(applied_weights(optimizer, 4, accumulate=4), 4 * first[8:16].view(4, 2).sum(1))
    optimizer.step()
    torch.testing.assert_close(applied_weights(optimizer, 8, accumulate=4), second[:8] * 2)


@pytest.mark.parametrize(
    "options", [{"n": 16}, {"offset": 0}, {"n": 16, "offset": 8}, {"n": 20, "offset": 8}]
)
def test_unequal_chunk_needs_its_place(options):
    _, optimizer = fresh(accumulate=2)
    applied_weights(optimizer, 8)
    with pytest.raises(ValueError, match=r"n=.*offset="):
        applied_weights(optimizer, 9, **options)


def test_unannounced_accumulation_is_an_error():
    model, optimizer = fresh()
    msgd_mean(losses(model, batches()[0]), optimizer).backward()
    with pytest.raises(RuntimeError, match="accumulate=K"):
        msgd_mean(losses(model, batches()[1]), optimizer).backward()


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("build", [lambda p: MSGD(p, m=4), lambda p: attach(torch.optim.AdamW(p), m=4)])
def test_forgotten_weighting_is_refused_before_any_change(build, closure):
    model = network()
    optimizer = build(model.parameters())
    before = train(model, optimizer, batches(1))

    def backward():
        losses(model, batches()[0]).mean().backward()

    with pytest.raises(RuntimeError, match=r"replace losses.mean\(\) by msgd_mean"):
        optimizer.step(backward if closure else backward())
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("shape", [(), (8, 1), (8, 3), (0,)])
def test_losses_must_be_one_an_example(shape):
    with pytest.raises(ValueError, match='reduction="none"'):
        msgd_mean(torch.ones(shape, requires_grad=True), fresh()[1])


def test_misuse_is_named():
    model, optimizer = fresh()
    with pytest.raises(TypeError, match="attach"):
        applied_weights(torch.optim.SGD(model.parameters()), 8)
    with pytest.raises(ValueError, match="already"):
        attach(optimizer, m=2)
    with pytest.raises(ValueError, match="accumulate"):
        fresh(accumulate=0)
    with pytest.raises(ValueError, match="share one m"):
        MSGD([{"params": model.parameters(), "m": 2}], m=4)
    optimizer.add_param_group({"params": network().parameters(), "m": 2})
    with pytest.raises(ValueError, match="share one m"):
        applied_weights(optimizer, 8)
