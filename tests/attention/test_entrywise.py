"""Masks of single entries that lie too thinly for tiles."""

import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.kernels.attention.routes import entrywise, tiled
from tests.attention.checking import check
from tests.support.accuracy import assert_accurate


@pytest.fixture
def without_tiles(monkeypatch):
    monkeypatch.setattr(entrywise, "FEWEST_TILES", 0)
    monkeypatch.delattr(tiled, "plan_kernel")


def _graph(setup, *lead):
    """Inputs, and a mask with empty rows, a hub of a row and one of a column."""
    q_len, kv_len = setup.size((250, 310), interpreted=(10, 14))
    allowed = torch.rand(*lead, q_len, kv_len) < 0.5 / kv_len
    allowed[..., 3, ::3] = allowed[..., ::3, 5] = True
    return *setup.inputs(q_len, kv_len, batch=2, heads=4, key_heads=2), allowed.to(setup.device)


@pytest.mark.parametrize("lead", [(), (2,), (2, 1), (2, 4)], ids=str)
def test_leading_dimensions(every_setup, without_tiles, lead):
    q, k, v, allowed = _graph(every_setup, *lead)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    check(q, k, v, sparsa.SparseCSRTensor.from_dense(allowed), return_lse=True)


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_features_and_a_float_mask(setup, without_tiles, activation):
    q, k, v, allowed = _graph(setup, 4)
    mask = sparsa.SparseCSRTensor.from_dense(setup.randn(*allowed.shape) * allowed)
    options = {"softcap": 3.0, "dropout_p": 0.3, "alibi_slopes": torch.rand(2, 4, device=q.device) / 100}
    if activation == "softmax":
        options |= {"sinks": torch.randn(4, device=q.device), "return_lse": True}
    check(q, k, v, mask, activation=activation, out_scale=0.5, **options)


def test_under_a_causal_mask(setup, without_tiles):
    q, k, v, allowed = _graph(setup)
    q_len, kv_len = allowed.shape
    for rule in (masks.causal(q_len, kv_len=kv_len), masks.documents([q_len, 0], kv_lengths=[0, kv_len])):
        check(q, k, v, masks.from_dense(allowed, block_size=1) & rule.to(q.device), return_lse=True)


def test_a_large_graph_takes_this_route(device, monkeypatch):
    monkeypatch.delattr(tiled, "plan_kernel")
    nodes = 100_000
    neighbours = (torch.randint(nodes // 4, (nodes, 4)) + torch.arange(4) * (nodes // 4)).to(device)
    offsets = torch.arange(nodes + 1, device=device) * 4
    mask = sparsa.SparseCSRTensor(offsets, neighbours.flatten(), neighbours.flatten() >= 0, (nodes, nodes))
    q, k, v = torch.randn(3, 1, 1, nodes, 8, device=device)

    def gathered(q, k, v):
        return ((q[0, 0, :, None] @ k[0, 0, neighbours].mT / 8**0.5).softmax(-1) @ v[0, 0, neighbours]).view(q.shape)

    assert_accurate(sparsa.attention(q, k, v, mask), gathered(q.double(), k.double(), v.double()), gathered(q, k, v))
