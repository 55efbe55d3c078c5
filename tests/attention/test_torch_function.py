"""PyTorch's own function with a sparse mask, against itself with the dense one."""

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa import masks
from tests.attention.checking import check


def _compare(q, k, v, mask, dense=None, **options):
    leaves = [x.requires_grad_() for x in (q, k, v)]
    dense = mask.to_dense() if dense is None else dense
    if options.get("is_causal"):
        dense = dense.tril()
    actual = F.scaled_dot_product_attention(*leaves, attn_mask=mask, **options)
    expected = F.scaled_dot_product_attention(*leaves, attn_mask=dense, **options | {"is_causal": False})
    assert type(actual) is torch.Tensor
    grad_out = torch.randn_like(expected)
    results = [(out, *torch.autograd.grad(out, leaves, grad_out)) for out in (actual, expected)]
    torch.testing.assert_close(*results)


def _randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_it_is_the_same_call(setup):
    q, k, v = setup.inputs(40, heads=4, key_heads=2)
    mask = masks.sliding_window(40, 7)
    expected = check(q, k, v, mask, scale=0.3, dropout_p=0.25)["out"]
    torch.manual_seed(1234)
    assert torch.equal(F.scaled_dot_product_attention(q, k, v, mask, 0.25, scale=0.3, enable_gqa=True), expected)


@pytest.mark.parametrize(
    ("of_q", "of_k", "of_mask"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 3), (1, 3), (3,)),
        ((2, 3), (3,), ()),
        ((2, 2, 3), (2, 2, 3), ()),
        ((2, 2, 3), (2, 2, 3), (2, 2, 1)),
        ((2, 2, 3), (1, 2, 3), (2, 1, 3)),
        ((2, 2, 3), (2, 2, 3), (2, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["Mask", "sparse"])
def test_leading_dimensions(of_q, of_k, of_mask, kind):
    allowed = torch.rand(*of_mask, 9, 11) < 0.5
    mask = masks.from_dense(allowed) if kind == "Mask" else sparsa.SparseCSRTensor.from_dense(allowed)
    _compare(_randn(*of_q, 9, 4), _randn(*of_k, 11, 4), _randn(*of_k, 11, 5), mask)


@pytest.mark.parametrize(("q_len", "kv_len"), [(9, 14), (14, 9)])
def test_is_causal_keeps_its_own_alignment(q_len, kv_len):
    mask = masks.sliding_window(q_len, 7, 7, kv_len=kv_len)
    _compare(_randn(1, 2, q_len, 4), _randn(1, 2, kv_len, 4), _randn(1, 2, kv_len, 4), mask, is_causal=True)


def test_a_sparse_float_mask():
    dense = _randn(9, 9).tril()
    mask = sparsa.SparseCSRTensor.from_dense(dense)
    _compare(*(_randn(2, 2, 9, 4) for _ in range(3)), mask, dense.masked_fill(dense == 0, -torch.inf), scale=0.7)


def test_fewer_key_heads_need_the_flag():
    q, k, v = _randn(1, 4, 9, 4), _randn(1, 2, 9, 4), _randn(1, 1, 9, 4)
    _compare(q, k, v, masks.causal(9), enable_gqa=True)
    with pytest.raises(ValueError, match="enable_gqa"):
        F.scaled_dot_product_attention(q, k, k, masks.causal(9))


def test_inference_mode_then_training():
    q, k, v = (_randn(1, 2, 23, 4) for _ in range(3))
    with torch.inference_mode():
        mask = masks.from_dense(torch.rand(23, 23) < 0.5)
        F.scaled_dot_product_attention(q, k, v, mask)
    _compare(q, k, v, mask)
