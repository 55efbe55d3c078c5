"""Dilated masks, which run as windows over the tokens of each residue."""

import itertools

import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.kernels.attention import reference
from sparsa.kernels.attention.routes import dilated
from tests.attention.checking import check


@pytest.mark.parametrize(("q_len", "kv_len", "step"), [(96, 96, 4), (101, 101, 3), (50, 77, 4), (1, 90, 8), (9, 3, 5)])
def test_lengths_and_steps(every_setup, q_len, kv_len, step):
    scale = every_setup.size(5, interpreted=1) if min(q_len, kv_len) > step else 1
    q_len, kv_len = q_len * scale, kv_len * scale
    mask = masks.dilated(q_len, 40 * scale, 9, step=step, kv_len=kv_len)
    shape = {"heads": 1} if every_setup.target.interpreted else {"batch": 2, "heads": 4, "key_heads": 2}
    check(*every_setup.inputs(q_len, kv_len, **shape), mask, return_lse=True)


def test_every_small_band():
    with sparsa.backend("reference"):
        for q_len, kv_len, step in itertools.product((2, 7, 9), (2, 7, 9), (2, 3)):
            q, k, v = (torch.randn(1, 1, length, 4, dtype=torch.float64) for length in (q_len, kv_len, kv_len))
            band = masks.dilated(q_len, 6, 3, step=step, kv_len=kv_len)
            for mask in (band, band & ~masks.causal(q_len, kv_len=kv_len)):
                check(q, k, v, mask, return_lse=True)


@pytest.mark.parametrize("feature", ["sinks", "alibi_slopes", "softcap", "dropout_p"])
def test_features(setup, feature):
    q, k, v = setup.inputs(31, 44, batch=2)
    per_head = torch.rand(2, device=q.device)
    value = {"sinks": per_head, "alibi_slopes": per_head / 10, "softcap": 2.0, "dropout_p": 0.3}[feature]
    check(q, k, v, masks.dilated(31, 20, 4, step=2, kv_len=44), return_lse=True, **{feature: value})


@pytest.mark.parametrize("item_by_item", [False, True])
def test_tokens_before_heads(setup, monkeypatch, item_by_item):
    monkeypatch.setattr(dilated, "LARGE_ITEM", 0 if item_by_item else 2**40)
    q, k, v = (x.transpose(1, 2) for x in setup.randn(2, 30, 3, 2, setup.width).unbind(2))
    slopes = torch.rand(2, 2, device=q.device) / 10
    check(q, k, v, masks.dilated(30, 12, step=2), return_lse=True, alibi_slopes=slopes)


def test_a_back_end_gets_a_plain_window_over_views(monkeypatch):
    problems = []
    monkeypatch.setattr(reference, "forward", lambda problem, out, lse: problems.append(problem))
    q = torch.randn(2, 3, 64, 8)
    with sparsa.backend("reference"):
        sparsa.attention(q, q, q, masks.dilated(64, 31, 8, step=8) & masks.causal(64))
    (problem,) = problems
    assert problem.support.band == (-3, 0, 1) and problem.q.shape == (8, 6, 8, 8)
    assert problem.k.data_ptr() == q.data_ptr()
