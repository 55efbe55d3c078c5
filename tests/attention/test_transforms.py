"""Attention under `torch.func`."""

import pytest
import torch
from torch import func

import sparsa
from sparsa import masks
from tests.support.accuracy import assert_accurate

MASKS = {
    "causal": lambda device: "causal",
    "window": lambda device: masks.sliding_window(9, 3, device=device),
    "for each item": lambda device: masks.padding([9, 4], 9, device=device),
    "blocks": lambda device: masks.from_dense(torch.ones(9, 9, dtype=torch.bool, device=device).tril(2), block_size=4),
}


def _pair(mask, device):
    kept = torch.ones(9, 9, dtype=torch.bool, device=device).tril() if isinstance(mask, str) else mask.to_dense()

    def dense(q, k, v, bias=0, sinks=None):
        scores = (q @ k.mT / q.shape[-1] ** 0.5 + bias).masked_fill(~kept, -torch.inf)
        sinks = scores.new_full((2,), -1e4) if sinks is None else sinks
        return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v

    return lambda q, k, v, bias=None, sinks=None: sparsa.attention(q, k, v, mask, bias=bias, sinks=sinks), dense


def _compare(transform, pair, *inputs):
    found, plain, exact = (
        torch.utils._pytree.tree_leaves(transform(function)(*(x.to(dtype) for x in inputs)))
        for function, dtype in ((pair[0], inputs[0].dtype), (pair[1], inputs[0].dtype), (pair[1], torch.float64))
    )
    for results in zip(found, exact, plain, strict=True):
        assert_accurate(*results)


def _loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


@pytest.mark.parametrize("kind", MASKS)
def test_vmap_grad_and_both(setup, kind):
    pair = _pair(MASKS[kind](setup.device), setup.device)
    q, k, v = setup.randn(2, 3, 2, 9, setup.width), setup.randn(3, 2, 2, 9, setup.width), setup.inputs(9, batch=2)[2]
    _compare(lambda f: func.vmap(f, (1, 0, None)), pair, q, k, v)
    _compare(lambda f: func.grad(_loss(f), (0, 1, 2)), pair, q[:, 0], k[0], v)
    _compare(lambda f: func.vmap(func.grad(_loss(f), (0, 2)), (1, 0, None)), pair, q, k, v)


def test_per_sample_gradients_of_shared_addends(device):
    inputs = (
        *torch.randn(3, 4, 1, 2, 9, 8, device=device),
        torch.randn(9, 9, device=device),
        torch.randn(2, device=device),
    )
    pair = _pair("causal", device)
    _compare(lambda f: func.vmap(func.grad(_loss(f), (3, 4)), (0, 0, 0, None, None)), pair, *inputs)


def test_jacrev(device):
    _compare(
        lambda f: func.jacrev(f, (0, 1, 2)),
        _pair(MASKS["window"](device), device),
        *torch.randn(3, 1, 2, 9, 4, device=device),
    )


def test_a_mask_for_each_mapped_item(device):
    q, kept = torch.randn(3, 1, 2, 9, 8, device=device), torch.rand(3, 9, 9, device=device) < 0.5
    found = func.vmap(lambda q, mask: sparsa.attention(q, q, q, mask, return_lse=True))(q, kept)
    expected = zip(
        *(sparsa.attention(x, x, x, mask, return_lse=True) for x, mask in zip(q, kept, strict=True)), strict=True
    )
    torch.testing.assert_close(found, tuple(map(torch.stack, expected)))


@pytest.mark.parametrize("kind", ["window", "blocks"])
def test_a_mask_that_is_built_inside(device, kind):
    pair = lambda *inputs: _pair(MASKS[kind](device), device)[0](*inputs), _pair(MASKS[kind](device), device)[1]
    _compare(lambda f: func.grad(_loss(f)), pair, *torch.randn(3, 1, 2, 9, 8, device=device))


def test_forward_mode_and_second_derivatives_are_refused():
    q = torch.randn(1, 1, 9, 8)
    with pytest.raises(NotImplementedError):
        func.jvp(lambda q: sparsa.attention(q, q, q), (q,), (q,))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        func.grad(lambda q: func.grad(_loss(sparsa.attention))(q, q, q).sum())(q)
