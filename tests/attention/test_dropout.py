import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsa
from sparsa import masks
from tests.attention.checking import attend, check, survivors_after
from tests.support.accuracy import assert_accurate


@pytest.mark.parametrize("dropout_p", [0.1, 0.7])
def test_every_back_end_makes_the_same_draws(setup, dropout_p):
    q_len, kv_len = setup.size((200, 333), interpreted=(40, 70))
    inputs = setup.inputs(q_len, kv_len, batch=2, heads=setup.size(4, interpreted=2), key_heads=1)
    check(*inputs, masks.sliding_window(q_len, kv_len // 2, kv_len=kv_len), dropout_p=dropout_p, return_lse=True)


def test_the_backward_pass_repeats_the_draws(setup):
    zeros = torch.zeros(1, 1, 16, setup.width, dtype=setup.dtype, device=setup.device)
    identity = torch.eye(16, setup.width).to(zeros)[None, None]
    v = identity.clone().requires_grad_()
    out = attend(zeros, zeros, v, dropout_p=0.5)
    weights = out[..., :16]
    assert weights.unique().tolist() == pytest.approx([0, 1 / 8])
    out.backward(identity)
    torch.testing.assert_close(v.grad[..., :16], weights.mT)


def test_draws_follow_the_generator(setup):
    inputs = setup.inputs(20, heads=1)
    torch.manual_seed(5)
    first, second = (attend(*inputs, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(attend(*inputs, dropout_p=0.5), first) and not torch.equal(first, second)


def test_no_dropout_leaves_the_generator_alone():
    q = torch.randn(1, 1, 8, 8)
    state = torch.get_rng_state()
    attend(q, q, q, dropout_p=0.0)
    assert torch.equal(torch.get_rng_state(), state)


def test_dropping_everything(setup):
    inputs = [x.requires_grad_() for x in setup.inputs(20, heads=1)]
    out = attend(*inputs, dropout_p=1.0)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(setup, reentrant):
    inputs, mask = setup.inputs(30, heads=1), masks.causal(30)

    def layer(q, k, v):
        with sparsa.backend(setup.target.backend):
            return attend(q, k, v, mask, dropout_p=0.5).square()

    def gradients(run):
        torch.manual_seed(1)
        leaves = [x.clone().requires_grad_() for x in inputs]
        run(*leaves).sum().backward()
        return torch.stack([x.grad for x in leaves])

    assert_accurate(gradients(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), gradients(layer))


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_the_draws_look_independent(dropout_p):
    """Each statistic is a standard normal variable for independent draws."""
    survivors = survivors_after(0, (1, 4, 512, 512), dropout_p, "cpu")[0].float()
    x = (survivors - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5
    statistics = {"mean": x, "heads": x * x.roll(1, 0), "transpose": (x * x.mT).triu(1)}
    for lag in (1, 2, 3, 8, 64):
        down, across = x.roll(lag, 1), x.roll(lag, 2)
        diagonal = down.roll(lag, 2)
        statistics |= {f"queries {lag}": x * down, f"keys {lag}": x * across, f"diagonal {lag}": x * diagonal}
        statistics[f"rectangle {lag}"] = x * down * across * diagonal
    for name, products in statistics.items():
        assert abs(products.sum() / products.count_nonzero().sqrt()) < 5, name
    for dim in (1, 2):
        variances = x.sum(dim).square() / 512
        assert abs(variances.mean() - 1) / (2 / variances.numel()) ** 0.5 < 5, f"sums over dimension {dim}"
    overlaps = (x @ x.mT).triu(1) / 512**0.5
    assert overlaps.abs().max() < 7, "two queries drop the same keys"
