"""Scattered columns, whose keys are copied into tiles of their own."""

import random

import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.kernels.attention import reference
from sparsa.kernels.attention.routes import gathered
from sparsa.support.planner import compiled
from sparsa.support.rules.gathered import Gathered
from tests.attention.checking import check, check_counts
from tests.masks.checks import read_tiles
from tests.masks.random_supports import band, box, lines


@pytest.fixture
def always(monkeypatch):
    """Small masks are gathered too. The value lists the calls that were."""
    calls, extend = [], gathered._extend
    monkeypatch.setattr(gathered, "LEAST_SAVING", -(2**20))
    monkeypatch.setattr(gathered, "_extend", lambda *arguments: calls.append(extend(*arguments)))
    return calls


def test_columns_of_each_head(every_setup, always):
    q_len, kv_len, count = every_setup.size((300, 333, 150), interpreted=(20, 25, 6), gpu=(1500, 1601, 150))
    batch, heads = every_setup.size((2, 4), interpreted=(1, 2))
    columns = torch.randint(kv_len, (batch, heads, count))  # with repeats, and many on a diagonal
    mask = masks.vertical_slash(q_len, columns, torch.randint(kv_len // 2, (heads, count // 3)), kv_len=kv_len)
    inputs = every_setup.inputs(q_len, kv_len, batch=batch, heads=heads, key_heads=heads // 2)
    check(*inputs, mask, return_lse=True)
    check_counts(*inputs, mask)
    assert always


@pytest.mark.parametrize("lead", [(), (4,), (2, 1), (2, 4)])
@pytest.mark.parametrize("key_heads", [1, 4])
def test_leading_dimensions_and_strides(device, always, lead, key_heads):
    q, k, v = (torch.randn(2, 70, heads, 32, device=device).transpose(1, 2) for heads in (4, key_heads, key_heads))
    mask = masks.vertical_slash(70, torch.randint(70, (*lead, 9)), [3, 4, 20], causal=len(lead) < 2)
    check(q, k, v, mask, return_lse=True)
    check(q, k, v, (mask | masks.global_tokens(70, [5, 60])) & masks.padding([70, 33], 70))
    assert len(always) == 8


@pytest.mark.parametrize("feature", ["sinks", "softcap", "activation", "alibi_slopes", "dropout_p", "bias"])
def test_features(always, feature):
    q, k, v = torch.randn(3, 1, 2, 50, 32)
    values = {"softcap": 2.0, "activation": "silu", "dropout_p": 0.3, "bias": torch.randn(50, 50)}
    check(q, k, v, masks.vertical_slash(50, [7, 30], [9]), **{feature: values.get(feature, torch.rand(2))})
    assert bool(always) == (feature in ("sinks", "softcap", "activation"))


@pytest.mark.parametrize("in_numpy", [False, True])
def test_each_entry_is_kept_once(monkeypatch, in_numpy):
    if in_numpy:
        monkeypatch.setattr(compiled, "_library", lambda: None)
    rng, checked = random.Random(0), 0
    while checked < 25:
        shape = rng.randint(1, 200), rng.randint(1, 200)
        support, dense = lines(rng, *shape, (4,))
        for _ in range(rng.randint(0, 3)):
            other, of_other = rng.choice([band, box, lines])(rng, *shape, rng.choice([(), (4,)]))
            other, of_other = (~other, ~of_other) if rng.random() < 0.2 else (other, of_other)
            both = rng.random() < 0.4
            support, dense = (support & other, dense & of_other) if both else (support | other, dense | of_other)
        if gathered._columns_in(support.rule):
            longer, keys = gathered._gathering(support, 4, 2, torch.device("cpu"))
            kept = read_tiles(longer.tiles(*rng.choice([(128, 128), (16, 32), (1, 32)])), longer.shape)[0]
            assert torch.equal(read_tiles(longer.mT.tiles(64, 16), longer.mT.shape)[0], kept.mT)
            originals, copies = kept.int().split([shape[1], keys.shape[2]], -1)
            keys = keys[0].mT.repeat_interleave(4 // keys.shape[1], 0).expand(copies.shape)
            assert torch.equal(originals.scatter_add(2, keys, copies), dense.int())
            checked += 1


def test_only_masks_that_save_tiles_are_gathered(monkeypatch):
    supports = []
    monkeypatch.setattr(reference, "forward", lambda problem, out, lse: supports.append(problem.support))
    q, columns = torch.zeros(1, 1, 16384, 1), torch.arange(0, 16384, 100)
    scattered = masks.vertical_slash(16384, columns, [0, 1, 1000])
    others = masks.vertical_slash(16384, range(200), [0]), scattered & masks.sliding_window(16384, 256)
    with sparsa.backend("reference"):
        for mask in scattered, *others:
            sparsa.attention(q, q, q, mask)
        sparsa.attention(q[:, :, :1], q, q, masks.vertical_slash(1, columns, [0], kv_len=16384))
    assert [support.shape[-1] for support in supports] == [16384 + 256, 16384, 16384, 16384]
    assert isinstance(supports[0].rule.parts[0], Gathered)
    tiles = supports[0].tiles(128, 128)
    assert len(tiles.columns) <= 128 * 6 and len(tiles.bitmaps) <= 128 * 2 + 4


@pytest.mark.gpu
def test_a_long_sequence_in_a_cuda_graph():
    length = 6000
    q, k, v = (torch.randn(1, length, heads, 128).cuda().bfloat16().transpose(1, 2) for heads in (2, 1, 1))
    mask = masks.vertical_slash(length, torch.randint(length, (2, 200)), [*range(100), 700, 1999], device="cuda")
    assert gathered._is_worthwhile(mask._support)
    check(q, k, v, mask, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sparsa.attention(q, k, v, mask)
    k.normal_()
    graph.replay()
    assert torch.equal(out, sparsa.attention(q, k, v, mask))
