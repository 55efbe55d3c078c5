"""FlashAttention's arguments and conventions, against dense float64."""

import itertools

import pytest
import torch

from sparsa import masks
from sparsa.compat import flash_attn
from tests.attention.oracle import dense_attention
from tests.support.accuracy import assert_accurate

SETTINGS = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"window_size": (3, 2), "softcap": 4.0},
    {"window_size": (3, 5), "causal": True},
    {"window_size": (-1, 1)},
]


def _dense(q, k, v, slopes=None, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=None):
    """For one sequence, `(tokens, heads, head size)`."""
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    left, right = (10**6 if side < 0 else side for side in window_size)
    out, lse = dense_attention(
        *(x.transpose(0, 1)[None] for x in (q, k, v)), (ahead >= -left) & (ahead <= (0 if causal else right)),
        scale=softmax_scale, softcap=softcap, alibi_slopes=None if slopes is None else slopes[:, None, None],
    )  # fmt: skip
    return out[0].transpose(0, 1), lse[0].nan_to_num(neginf=torch.inf)


def _check(found, leaves, sequences, setting):
    """`found` is the packed output and `lse`, and `sequences` gives each one's arguments from the leaves."""
    results, grad = [found], torch.randn_like(found[0])
    for dtype in torch.float64, torch.float32:
        outs, lses = zip(*(_dense(*x, **setting) for x in sequences(*(x.to(dtype) for x in leaves))), strict=True)
        results.append((torch.cat(outs), torch.cat(lses, 1)))
    if found[0].requires_grad:
        results = [(*x, *torch.autograd.grad(x[0], leaves, grad.to(x[0]))) for x in results]
    for each in zip(*results, strict=True):
        assert_accurate(*each)


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 21), (21, 5)])
def test_batches(device, setting, q_len, kv_len):
    q, kv = (torch.randn(2, *shape, 32, device=device, requires_grad=True) for shape in ((q_len, 4), (kv_len, 2, 2)))
    slopes = torch.rand(2, 4, device=device)
    out, lse, _ = flash_attn.flash_attn_kvpacked_func(q, kv, alibi_slopes=slopes, return_attn_probs=True, **setting)
    found = out.flatten(0, 1), torch.cat(list(lse), 1)
    _check(found, [q, kv], lambda q, kv: zip(q, *kv.unbind(2), slopes, strict=True), setting)


@pytest.mark.parametrize("with_alibi", [False, True])
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_packed_sequences(device, setting, with_alibi):
    lengths = [3, 0, 9, 20], [11, 4, 2, 20]
    offsets = [torch.tensor([0, *itertools.accumulate(x)], dtype=torch.int32, device=device) for x in lengths]
    q, kv = (torch.randn(*shape, 32, device=device, requires_grad=True) for shape in ((32, 4), (37, 2, 2)))
    slopes = torch.rand(4, 4, device=device) if with_alibi else None
    found = flash_attn.flash_attn_varlen_kvpacked_func(
        q, kv, *offsets, 20, 20, alibi_slopes=slopes, return_attn_probs=True, **setting
    )

    def sequences(q, kv):
        keys, values = (x.split(lengths[1]) for x in kv.unbind(1))
        return zip(q.split(lengths[0]), keys, values, slopes if with_alibi else [None] * 4, strict=True)

    _check(found[:2], [q, kv], sequences, setting)


@pytest.mark.gpu
@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (True, (37, 0)), (False, (5, 70))])
def test_pytorchs_flash_attention_agrees(causal, window):
    starts = [torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([0, 1, 200, 330], [0, 300, 499, 800])]
    shapes = (330, 8, 64), (800, 2, 64), (800, 2, 64)
    leaves = [torch.randn(shape, device="cuda", dtype=torch.float16, requires_grad=True) for shape in shapes]
    ours = flash_attn.flash_attn_varlen_func(*leaves, *starts, 199, 301, causal=causal, window_size=window)
    theirs = torch.ops.aten._flash_attention_forward(
        *leaves, *starts, 199, 301, 0.0, causal, False, window_size_left=window[0], window_size_right=window[1]
    )[0]
    sequences = zip(*(x.double().split(starts[n > 0].diff().tolist()) for n, x in enumerate(leaves)), strict=True)
    exact, grad = (
        torch.cat([_dense(*x, causal=causal, window_size=window)[0] for x in sequences]),
        torch.randn_like(ours),
    )
    for results in zip(*((x, *torch.autograd.grad(x, leaves, grad.to(x))) for x in (ours, exact, theirs)), strict=True):
        assert_accurate(*results)


def test_sparsas_own_keywords_and_the_forms_with_one_tensor(device):
    qkv, offsets = torch.randn(2, 12, 3, 2, 32, device=device), torch.tensor([0, 12, 24], device=device).int()
    own = {"causal": True, "mask": masks.sliding_window(12, 3, 3), "score_mod": lambda s, b, h, i, j: 2 * s}
    expected = flash_attn.flash_attn_func(*qkv.unbind(2), 0.0, 2 * 32**-0.5, True, (3, 0))
    torch.testing.assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, **own), expected)
    packed = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 12, **own)
    torch.testing.assert_close(packed, expected.flatten(0, 1))
    torch.testing.assert_close(flash_attn.flash_attn_with_kvcache(*qkv.unbind(2), **own), expected)


def _turned(x, angles, interleaved):
    """Rotary embedding of the first 16 features, as a product of complex numbers."""
    pairs = x[..., :16].unflatten(-1, (8, 2)) if interleaved else x[..., :16].unflatten(-1, (2, 8)).mT
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles[:, None]))
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 16:]], -1)


@pytest.mark.parametrize("layout", ["rows", "cache_batch_idx", "block_table"])
@pytest.mark.parametrize(("setting", "interleaved"), list(zip(SETTINGS, itertools.cycle([True, False]))), ids=str)
def test_the_cache(device, layout, setting, interleaved):
    with torch.device(device):
        (q, k, v), past = (torch.randn(3, 2, heads, 32) for heads in (4, 2, 2)), torch.randn(2, 3, 12, 2, 32)
        lengths, angles = torch.tensor([0, 10, 3]).int(), torch.rand(12, 8) * 6
        table = {"rows": torch.arange(3), "cache_batch_idx": torch.tensor([4, 0, 2])}.get(layout, torch.randperm(9))
        table, caches = table.view(3, -1).int(), torch.full((2, 9, 36 // len(table), 2, 32), torch.nan)
        past[:, torch.arange(12) >= lengths[:, None]] = torch.nan
    caches[:, table] = past.unflatten(2, (table.shape[1], -1))
    where = {} if layout == "rows" else {layout: table.squeeze(1)}
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), lengths, rotary_interleaved=interleaved, return_softmax_lse=True,
        **where, **setting,
    )  # fmt: skip
    queries = []
    for item, n in enumerate(lengths.tolist()):
        past[0, item, n : n + 2], past[1, item, n : n + 2] = _turned(k[item], angles[n : n + 2], interleaved), v[item]
        queries.append(_turned(q[item], angles[n : n + (2 if setting else 1)], interleaved))
    torch.testing.assert_close(caches[:, table].flatten(2, 3), past, equal_nan=True)

    def sequences(q, past):
        return [(q[item], *past[:, item, : n + 2]) for item, n in enumerate(lengths.tolist())]

    _check((out.flatten(0, 1), torch.cat(list(lse), 1)), [torch.stack(queries), past], sequences, setting)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"cache_seqlens": 8}, ValueError, "holds 8 tokens, but one would go to 8"),
        ({"cache_seqlens": None}, ValueError, "needs k, v and cache_seqlens"),
        ({"cache_leftpad": torch.zeros(1).int()}, NotImplementedError, "cache_leftpad"),
        ({"cache_batch_idx": torch.tensor([2])}, ValueError, "has 2 rows"),
        ({"block_table": torch.tensor([[-1]])}, ValueError, "would go to -1"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, ValueError, "a token is at 3"),
        ({"v": torch.ones(1, 1, 1, 8)}, ValueError, r"\(1, 1, 1, 8\)"),
    ],
)
def test_a_refused_call_leaves_the_cache(keywords, error, message):
    new, cache = torch.ones(1, 1, 2, 8), torch.zeros(2, 8, 2, 8)
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_with_kvcache(new, cache, cache, **{"k": new, "v": new, "cache_seqlens": 3} | keywords)
    assert not cache.any()


def test_what_is_not_served_raises():
    q, offsets = torch.ones(4, 2, 8), torch.tensor([0, 4]).int()
    with pytest.raises(NotImplementedError, match="block_table"):
        flash_attn.flash_attn_varlen_func(q, q, q, offsets, offsets, 4, 4, block_table=offsets[None])
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        flash_attn.flash_attn_func(q[None], q[None], q[None], 0.1, return_attn_probs=True)
