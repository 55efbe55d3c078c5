"""Scores so large that a row's log-sum-exp loses the logarithm of its sum."""

import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.kernels.attention.routes import entrywise
from tests.attention.checking import attend, check
from tests.support.accuracy import assert_accurate


def _check_uniform(setup, q_len, kv_len, mask, kept, **options):
    """All scores are equal, so each query takes the mean of its keys' values."""
    q, k = (setup.randn(1, 2, length, setup.width).zero_().requires_grad_() for length in (q_len, kv_len))
    v, grad_out = setup.randn(*k.shape).requires_grad_(), setup.randn(*q.shape)
    out = attend(q, k, v, mask, **options)
    weights = kept.to(setup.device).double()
    weights = weights / (weights.sum(-1, keepdim=True) + ("sinks" in options)).clamp(min=1)
    assert_accurate(out, weights @ v.double(), weights.to(v.dtype) @ v)
    assert_accurate(torch.autograd.grad(out, v, grad_out)[0], weights.T @ grad_out.double(), weights.T.to(v) @ grad_out)


@pytest.mark.parametrize("huge", [-1e9, torch.finfo(torch.float32).min, 1e30])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 512), (1, 1500), (40, 70)])
def test_a_bias_on_every_key(every_setup, huge, q_len, kv_len):
    """With 1500 keys the row is split, into parts of unequal length."""
    bias = torch.full((kv_len,), huge, device=every_setup.device)
    _check_uniform(every_setup, q_len, kv_len, None, torch.ones(q_len, kv_len), bias=bias)


def test_a_sink_as_low_as_the_bias(setup):
    bias, sinks = (torch.full((size,), -1e9, device=setup.device) for size in (7, 2))
    _check_uniform(setup, 3, 7, None, torch.ones(3, 7), bias=bias, sinks=sinks)
    q, k, v = setup.inputs(3, 7)
    out = attend(q * 0, k, v, bias=bias, sinks=sinks.requires_grad_())
    assert_accurate(
        torch.autograd.grad(out.sum(), sinks)[0].to(out.dtype),
        -out.double().sum((0, 2, 3)) / 8,
        -out.sum((0, 2, 3)) / 8,
    )


def test_entry_by_entry(setup, monkeypatch):
    monkeypatch.setattr(entrywise, "FEWEST_TILES", 0)
    kept = torch.rand(9, 14) < 0.15
    mask = sparsa.SparseCSRTensor.from_dense((kept * -1e9).to(setup.device))
    _check_uniform(setup, 9, 14, mask, kept)


def test_alibi_at_a_great_distance(every_setup):
    """Each query sees two keys, as far before it as after."""
    length = every_setup.size(300, interpreted=40)
    kept = (torch.arange(length)[:, None] - torch.arange(length)).abs() == 16
    slopes = torch.full((2,), 2.0**24, device=every_setup.device)
    _check_uniform(every_setup, length, length, masks.from_dense(kept), kept, alibi_slopes=slopes)


def test_padded_rows_beside_ordinary_ones(setup):
    """As in a left-padded batch under an additive mask, whose first queries see only padding."""
    q, k, v = setup.inputs(30)
    bias = torch.zeros(30, device=setup.device).index_fill_(0, torch.arange(8, device=setup.device), -(2.0**100))
    check(q * 0, k, v, "causal", bias=bias)
