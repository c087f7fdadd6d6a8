"""Steps of several passes, and the uneven steps at the end of an epoch."""

import copy

import pytest
import torch
from torch import nn

from diffsamp.optim import LAWS, MSGD, ReplicaMSGD, attach, msgd_mean, sample_weights


def linear(m=4, rows=(), kind=MSGD, **options):
    """Example i's loss is θᵢ, so a gradient is the weights themselves."""
    theta = nn.Parameter(torch.zeros(*rows, 64, dtype=torch.float64))
    return theta, kind([theta], lr=1.0, m=m, **options)


def one_pass(theta, optimizer, sizes, **options):
    optimizer.zero_grad()
    for chunk in theta[..., : sum(sizes)].split(sizes, -1):
        (msgd_mean(chunk.clone(), optimizer, **options).sum() / len(sizes)).backward(retain_graph=True)
    return theta.grad.clone()


def one_step(theta, optimizer, sizes, **options):
    before = theta.detach().clone()
    one_pass(theta, optimizer, sizes, **options)
    optimizer.step()
    return before - theta.detach()


@pytest.mark.parametrize(("accumulate", "sizes"), [(1, [32]), (4, [8] * 4), (4, [8, 5]), (4, [8])])
def test_both_passes_of_a_step_see_the_same_weights(accumulate, sizes):
    (theta, optimizer), last = linear(accumulate=accumulate), torch.zeros(64).double()
    for _ in range(3):
        first = one_pass(theta, optimizer, sizes)
        assert torch.equal(one_pass(theta, optimizer, sizes), first)
        assert not torch.allclose(first, last)
        optimizer.step()
        last = first


def test_placed_chunks_see_the_same_weights_in_each_pass():
    theta, optimizer = linear()
    first = one_pass(theta, optimizer, [32], n=32, offset=0)
    assert torch.equal(one_pass(theta, optimizer, [32], n=32, offset=0), first)


def test_endless_passes_are_refused():
    theta, optimizer = linear()
    for _ in range(101):
        one_pass(theta, optimizer, [8])
    with pytest.raises(RuntimeError, match="without a step"):
        one_pass(theta, optimizer, [8])


def test_a_copy_of_an_attached_optimizer_goes_on_drawing():
    theta = nn.Parameter(torch.zeros(64))
    theta, optimizer = copy.deepcopy((theta, attach(torch.optim.SGD([theta], lr=1.0), m=4)))
    for draw in range(2):
        torch.testing.assert_close(one_step(theta, optimizer, [64]), sample_weights(64, 4, seed=0, draw=draw))


def test_gradients_that_are_kept_elsewhere_do_not_restart_the_step():
    theta, optimizer = linear(accumulate=2)
    parts = [torch.autograd.grad(msgd_mean(half, optimizer) / 2, theta)[0] for half in theta.chunk(2)]
    torch.testing.assert_close(sum(parts), sample_weights(64, 4, seed=0, dtype=torch.float64))


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("sizes", [[3, 16, 16, 16], [16, 1, 16, 16], [16, 16, 16, 11]])
def test_a_short_batch_anywhere_keeps_the_sum_and_the_noise(law, sizes):
    theta, optimizer = linear(8, (400,), ReplicaMSGD, law=law, accumulate=4)
    one_step(theta, optimizer, [16] * 4)
    weights = one_step(theta, optimizer, sizes)
    torch.testing.assert_close(weights.sum(1), torch.ones(400).double())
    assert weights.square().sum(1).mean() == pytest.approx(1 / 8, rel=0.5 if 1 in sizes else 0.15)
    assert law not in ("minibatch", "dirichlet") or weights.min() > -1e-12


def test_a_short_batch_may_open_the_very_first_step():
    assert one_step(*linear(accumulate=4), [5, 8, 8, 8]).sum() == pytest.approx(1)


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("last", [[16], [16, 16, 8]])
def test_an_early_step_has_the_noise_of_batch_m(law, last):
    theta, optimizer = linear(4, (400,), ReplicaMSGD, law=law, accumulate=4)
    for epoch in range(3):
        *_, weights = (one_step(theta, optimizer, sizes) for sizes in ([16] * 4, [16] * 4, last))
        total, noise = weights.sum(1), weights.square().sum(1).mean()
        if epoch:
            torch.testing.assert_close(total, torch.ones(400).double())
            assert noise == pytest.approx(1 / 4, rel=0.1)
        else:  # nothing has shown yet where an epoch ends
            assert -1e-12 <= total.min() <= total.max() <= 1 + 1e-12
            assert total.mean() > 0.35
            assert 0.5 / 4 < noise < 1.1 / 4


def test_a_step_that_was_expected_early_may_go_on():
    theta, optimizer = linear(accumulate=4)
    one_step(theta, optimizer, [8, 8])
    assert one_step(theta, optimizer, [8] * 4).sum() == pytest.approx(1)


def test_a_line_search_finds_the_weighted_minimum():
    theta, targets = nn.Parameter(torch.full((), 3.5)), torch.arange(8.0)
    optimizer = attach(torch.optim.LBFGS([theta], line_search_fn="strong_wolfe"), m=2)

    def closure():
        optimizer.zero_grad()
        loss = msgd_mean((theta - targets).square(), optimizer)
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(theta.detach(), sample_weights(8, 2, seed=0) @ targets)
