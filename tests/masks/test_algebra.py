"""Slices, padding, joining and counting of masks, against the same operations on dense ones."""

import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, default_collate

import sparsa
from sparsa import masks
from sparsa.masks import Mask, picture
from sparsa.support import support as supports
from sparsa.support.rules import Band, Blocks, Box, Documents, Sequences, factors
from sparsa.support.rules.logic import is_made_of
from tests.masks.checks import assert_mask, read_tiles
from tests.masks.random_supports import grid, random_support, split
from tests.masks.test_mask import through_file

CASES = int(os.environ.get("SPARSA_TEST_CASES", "30"))


def _leaf(rng, lead, rows, columns, device):
    kind, batch = rng.randrange(8), int(np.prod(lead))
    if kind == 0:
        sides = [[split(rng, n, 3) for _ in range(batch)] for n in (rows, columns)]
        sides = [torch.tensor(side, device=device) for side in sides[: 2 - (rows == columns and rng.random() < 0.7)]]
        mask = masks.documents(sides[0], rng.random() < 0.7, *sides[1:], q_len=rows, kv_len=columns, check=False)
        return mask.view(*lead, rows, columns), mask.to_dense().cpu().view(*lead, rows, columns)
    if kind == 1:
        i, j = grid(rows, columns)
        groups, shift = (
            torch.tensor([rng.randrange(3) for _ in range(batch * columns)]).view(batch, -1),
            rng.randrange(2),
        )
        table = groups.to(device)
        mask = masks.from_function(
            lambda b, h, i, j: (table[h, j] == (i + shift) % 3) | (i == j), (batch, rows, columns), device=device
        )
        dense = (groups[:, None] == (i + shift) % 3) | (i == j)
        return mask.view(*lead, rows, columns), dense.view(*lead, rows, columns)
    support, dense = random_support(rng, rows, columns, rng.choice([0, 0, 0, 1]))
    entries = torch.tensor([rng.randrange(support.entries) for _ in range(batch)]).view(lead)
    return Mask._of(support.select(entries.numpy()), torch.empty(0, device=device).device), dense.reshape(
        -1, rows, columns
    )[entries]


def _length(rng):
    return rng.choice([1, 64, rng.randint(2, 40), rng.randint(2, 150)])


def _random_mask(rng, shape, depth, device):
    """A mask of this shape, made by random operations, and its dense twin."""
    *lead, rows, columns = shape

    def inner(shape):
        return _random_mask(rng, tuple(shape), depth - 1, device)

    def both(operation, *pairs):
        return tuple(operation(*operands) for operands in zip(*pairs, strict=True))

    kind = rng.choice(["slice", "slice", "pad", "pad", "cat", "cat", "stack", "expand", "logic", "not"])
    if depth == 0 or (kind == "stack" and not lead):
        return _leaf(rng, tuple(lead), rows, columns, device)
    if kind == "slice":
        steps = rng.choice([(1, 1), (1, 1), (2, 2), (3, 3), (1, 2), (5, 1)])
        starts = rng.choice([(0, 0), (64, 64), (7, 7), (rng.randrange(40), rng.randrange(40))])
        index = [slice(a, a + (n - 1) * s + 1, s) for a, n, s in zip(starts, (rows, columns), steps, strict=True)]
        spare = rng.choice([0, 9])
        return both(lambda x: x[..., index[0], index[1]], inner([*lead, *(part.stop + spare for part in index)]))
    if kind == "pad":
        sizes, pad, value = list(shape), [], rng.random() < 0.4
        for dim in range(-1, -rng.randint(1, len(shape)) - 1, -1):
            before, after = (rng.choice([0, rng.randint(-3, (shape[dim] - 1) // 2)]) for _ in range(2))
            sizes[dim] -= before + after
            pad += [before, after]
        return both(lambda x: F.pad(x, pad, value=value), inner(sizes))
    if kind == "cat":
        dim = rng.randrange(len(shape))
        parts = [inner([*shape[:dim], n, *shape[dim + 1 :]]) for n in split(rng, shape[dim], 3) if n]
        return both(lambda *x: torch.cat(x, dim), *parts)
    if kind == "stack":
        dim, seed = rng.randrange(len(lead)), rng.random()
        part = (*shape[:dim], *shape[dim + 1 :])
        parts = [
            _random_mask(rng.choice([rng, random.Random(seed)]), part, depth - 1, device) for _ in range(shape[dim])
        ]
        return both(lambda *x: torch.stack(x, dim), *parts)
    thin = [rng.choice([1, size]) for size in shape]
    if kind == "expand":
        return both(lambda x: x.expand(shape), inner(thin))
    if kind == "not":
        return both(torch.logical_not, inner(shape))
    return both(rng.choice([torch.logical_and, torch.logical_or]), inner(rng.choice([thin, shape])), inner(shape))


@pytest.mark.parametrize("lists_blocks", [False, True])
def test_random_programs(device, monkeypatch, lists_blocks):
    monkeypatch.setattr(supports, "_MOST_LISTED_BLOCKS", lists_blocks << 20)
    for seed in range(lists_blocks, 2 * CASES, 2):
        rng = random.Random(seed)
        rows = _length(rng)
        shape = (*rng.choice([(), (), (3,), (2, 2)]), rows, rng.choice([rows, _length(rng)]))
        mask, dense = _random_mask(rng, shape, rng.choice([1, 2, 2, 3]), device)
        assert_mask(mask, dense)
        again = pickle.loads(pickle.dumps(mask))
        assert torch.equal(read_tiles(again._support.tiles(4, 8), shape)[0], dense), seed
        assert torch.equal(mask, again) and torch.equal(mask, masks.from_dense(dense.to(device))), seed
        other = dense.roll(1, -1)
        assert torch.equal(mask, masks.from_dense(other.to(device))) == torch.equal(dense, other), seed
        shares, side = picture.shares(mask._support, rng.choice([2, 5, 16]))
        first = dense.flatten(0, -2)[:rows].double()
        np.testing.assert_allclose(shares, [[x.mean() for x in strip.split(side, 1)] for strip in first.split(side)])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[..., :30, :30],
        lambda m: m[1, :, -20:, 5:1000],
        lambda m: m[..., 9:3, :],
        lambda m: m[..., ::4, 1::4],
        lambda m: m[..., 7:8:5, 70:],
        lambda m: m.narrow(-1, -9, 5).narrow(dim=2, start=3, length=40),
        lambda m: m.split([30, 0, 40], -2)[2],
        lambda m: torch.cat(torch.chunk(m, 3, dim=3)[::-1], axis=3),
        lambda m: torch.concat([m.split(1)[1], torch.eye(70, dtype=torch.bool, device=m.device)[None, None]]),
        lambda m: torch.cat([m[..., :0], m, m[..., :0]], -1),
        lambda m: F.pad(m[..., :0], (2, 1), value=1.0),
        lambda m: F.pad(m, (-70, 4, 0, 0, 1, 0, -1, 2), value=True),
        lambda m: torch.constant_pad_nd(m, (1, 2, 3, 4)),
        lambda m: m[..., :1, :1].expand(2, 3, 5, 7),
    ],
)
def test_spellings_and_edges(device, change):
    described = masks.padding([70, 20], 70, device=device) & masks.dilated(70, 50, 9, step=3)
    for mask in described, described | masks.random_blocks(70, 0.3, block_size=16):
        result = change(mask)
        assert_mask(result, change(mask.to_dense()))
        assert result.block_size == mask.block_size and result.device == mask.device


def test_bad_arguments():
    mask = masks.causal(8)
    for error, message, operation in [
        (ValueError, r"\(8, 8\), \(9, 9\).*pad", lambda: torch.stack([mask, masks.causal(9)])),
        (ValueError, r"\(8, 8\), \(9, 9\)", lambda: torch.cat([mask, masks.causal(9)])),
        (ValueError, r"\(8, 8\), \(1, 8, 8\)", lambda: torch.cat([mask, mask[None]])),
        (IndexError, "got 2", lambda: torch.cat([mask, mask], 2)),
        (ValueError, "step", lambda: mask[::-1]),
        (RuntimeError, "exceeds", lambda: mask.narrow(0, 5, 5)),
        (RuntimeError, "expand", lambda: mask.expand(9, 8)),
        (RuntimeError, "divisible by 2|even", lambda: F.pad(mask, (1, 2, 3))),
        (ValueError, "at most", lambda: F.pad(mask, (0, 2**31))),
        (NotImplementedError, "to_dense", lambda: F.pad(mask[None], (1, 1), "reflect")),
        (NotImplementedError, "to_dense", lambda: torch.stack([mask, mask], -1)),
        (NotImplementedError, "to_dense", lambda: torch.cat([mask, torch.ones(8, 8)])),
        (NotImplementedError, "to_dense", lambda: mask[[0, 1]]),
    ]:
        with pytest.raises(error, match=message):
            operation()


def _kinds(mask):
    assert mask._support.explicit is None
    return [type(factor) for factor in factors(mask._support.rule)]


def _padded(mask, length):
    return F.pad(mask, (0, length - mask.shape[-1]) * 2)


def test_results_are_the_rules_that_kernels_know(device):
    n = 1 << 20
    causal, packed = masks.causal(n, device=device), masks.documents([5, n - 5], True, device=device)
    assert _kinds(causal[-512:, 100:]) == _kinds(causal[::2, ::2]) == _kinds(torch.stack([causal] * 9)) == [Band]
    assert _kinds(packed[:900, :900]) == [Band, Documents] and _kinds(F.pad(packed, (1, 2, 3, 4))) == [Documents]
    assert _kinds(torch.stack([_padded(masks.causal(k, device=device), n) for k in (7, 900, n - 1)])) == [Band, Box]
    assert _kinds(masks.padding([3, 9], 1, kv_len=n, device=device).expand(2, 1, n, n)) == [Box]
    batch = torch.stack([packed, _padded(masks.documents([4, 9, 2], True, device=device), n)])
    assert _kinds(batch) == [Sequences] and batch.nbytes < 1000


def _from_unread_tensors(lengths, groups):
    packed = masks.documents(lengths, causal=True, q_len=40, check=False)
    grouped = masks.from_function(lambda b, h, i, j: groups[i] == groups[j], (40, 40))
    keys = masks.padding(lengths[:1], 1, kv_len=40, check=False)[0, 0]
    return packed, grouped, keys


def _rearranged(packed, grouped, keys):
    first = torch.stack([packed, grouped & keys, packed.mT, grouped])[..., 3:, :35]
    return F.pad(torch.cat([first, first[..., ::2]], -1), (1, 2, 3, 0), value=True)


@pytest.mark.gpu
def test_tensors_on_a_gpu_are_not_waited_for():
    tensors = torch.tensor([9, 20, 11], device="cuda"), torch.arange(40, device="cuda") % 3
    expected = _rearranged(*(mask.to_dense() for mask in _from_unread_tensors(*tensors)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = _rearranged(*_from_unread_tensors(*tensors))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert mask._support.explicit is None and torch.equal(mask.to_dense(), expected)


def test_in_one_graph(device):
    def step(lengths, mask, q):
        n = q.shape[2]
        packed = masks.documents(lengths, causal=True, q_len=n, check=False)
        packed |= masks.segments(torch.arange(2 * n, device=q.device) % 3)[::2, n:]
        both = torch.stack([packed, F.pad(mask[2:n, 2:n], (0, 2, 2, 0), value=True)])
        joined = torch.cat(both.chunk(2, -1)[::-1], -1)
        return joined.to_dense(), sparsa.attention(q, q, q, joined[:, -1:])

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, mask in ([9, 11], masks.causal(30)), ([20, 6], masks.bigbird(40, block_size=4)):
        arguments = (
            torch.tensor(lengths, device=device),
            mask.to(device),
            torch.randn(1, 2, sum(lengths), 16).to(device),
        )
        torch.testing.assert_close(compiled(*arguments), step(*arguments))


def _samples():
    lengths = [[3, 9], [5, 5, 10], [20], [1, 1, 4]]
    return [{"x": torch.ones(2), "mask": _padded(masks.documents(x, causal=True), 20)[None]} for x in lengths]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_data_loaders(device, workers):
    samples, pins = _samples(), device.type == "cuda"
    batches = [batch["mask"] for batch in DataLoader(samples, 2, num_workers=workers, pin_memory=pins)]
    assert all(_kinds(mask) == [Sequences] and mask.is_pinned() == pins for mask in batches)
    expected = default_collate([sample["mask"].to_dense() for sample in samples])
    assert_mask(torch.cat([mask.to(device, non_blocking=True) for mask in batches]), expected)


@pytest.mark.gpu
def test_a_pinned_mask_moves_without_a_wait():
    for mask in masks.causal(70), masks.bigbird(70, block_size=4, causal=True), default_collate(_samples())["mask"]:
        pinned = mask.pin_memory()
        assert pinned.is_pinned() and not mask.is_pinned() and pinned.pin_memory() is pinned
        torch.cuda.set_sync_debug_mode("error")
        try:
            moved = pinned.to("cuda", non_blocking=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert moved.is_cuda and not moved.is_pinned() and torch.equal(moved.to_dense().cpu(), mask.to_dense())


def _check_attention(mask, dense, q_len, kv_len, heads=2, key_heads=2):
    q, k, v = (
        torch.randn(2, count, length, 16, device=mask.device, requires_grad=True)
        for count, length in ((heads, q_len), (key_heads, kv_len), (key_heads, kv_len))
    )
    if dense.dim() > 2 and dense.shape[-3] == key_heads:
        dense = dense.repeat_interleave(heads // key_heads, -3)
    dense = dense.to(mask.device).expand(2, heads, q_len, kv_len)
    keys, values = (x.double().repeat_interleave(heads // key_heads, 1) for x in (k, v))
    weights = (q.double() @ keys.mT / 4).masked_fill(~dense, -1e30).softmax(-1) * dense
    out, expected, grad_out = sparsa.attention(q, k, v, mask), (weights @ values).float(), torch.randn_like(q)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (q, k, v), grad_out) for y in (out, expected)))
    with torch.no_grad():
        torch.testing.assert_close(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), expected)


def test_attention_broadcasts_a_mask(device):
    lengths = torch.tensor([30, 0], device=device)
    for mask in (
        masks.padding(lengths, 1, kv_len=37),
        masks.padding(lengths, 1, kv_len=37, check=False),
        masks.from_dense(torch.rand(2, 2, 1, 37, device=device) < 0.5),
        masks.from_dense(torch.rand(2, 21, 1, device=device) < 0.5),
        masks.causal(1, device=device),
    ):
        _check_attention(mask, mask.to_dense(), 21, 37, heads=4)
    q = torch.randn(2, 3, 2, 5, 16, device=device)
    mask = masks.padding([1, 2, 3, 4, 5, 2], 1, kv_len=5, device=device).view(2, 3, 1, 1, 5)
    torch.testing.assert_close(*(F.scaled_dot_product_attention(q, q, q, x) for x in (mask, mask.to_dense())))
    with pytest.raises(ValueError, match=r"\(1, 4\), but there are 5 queries and 5 keys"):
        sparsa.attention(q[0], q[0], q[0], masks.causal(1, kv_len=4))


@pytest.mark.parametrize("repeats", [True, False])
def test_a_thousand_rounds(device, repeats):
    n, rng, (i, j) = 50, random.Random(0), grid(50, 50)
    mask, dense = masks.sliding_window(n, 3, device=device), (j <= i) & (i - j <= 3)
    for _ in range(1000):
        token, cut = (7, 20) if repeats else (rng.randrange(n), rng.choice([0] * 50 + [rng.randrange(n)]))
        mask = (mask | masks.global_tokens(n, [token])) & masks.documents([cut, n - cut], causal=True)
        dense = (dense | (i == token) | (j == token)) & (j <= i) & ((i < cut) == (j < cut))
    assert_mask(mask, dense)
    assert_mask(through_file(mask), dense)
    assert str(mask) == str(masks.from_dense(dense.to(device))) and (mask.nbytes < 4000 or not repeats)
    _check_attention(mask, dense, n, n)


def test_a_description_that_doubles():
    mask, window = masks.global_tokens(40, [3]), masks.sliding_window(40, 9, 2)
    dense, dense_window = mask.to_dense(), window.to_dense()
    for _ in range(40):
        mask, dense = (mask.mT & window) | (~mask & ~window), (dense.mT & dense_window) | (~dense & ~dense_window)
    assert_mask(mask, dense)


def test_what_is_too_large_is_refused():
    n = 1 << 24
    mask = causal = masks.causal(n)
    with pytest.raises(ValueError, match=r"32 levels.*got \d+ parts, 33 levels"):
        for token in range(20):
            mask = (mask | masks.global_tokens(n, [token])) & masks.sliding_window(n, n // 2 - token)
    with pytest.raises(ValueError, match=r"dense \(16777216, 16777216\) mask needs 281475 GB"):
        causal.to_dense()
    with pytest.raises(ValueError, match="at most 2147483647 blocks"):
        _ = causal.pattern
    state = causal.__reduce_ex__(2)[1][0]
    with pytest.raises(ValueError, match="nested too deeply"):
        Mask(state | {"rule": torch.tensor([7, 1] * 5000 + [5, 0])})


def test_long_masks_take_little_memory():
    n = 400_000
    window, blocks = masks.sliding_window(n, 255, 255), masks.bigbird(n, random_blocks=0, global_blocks=0)
    in_window, in_blocks = 511 * n - 255 * 256, (3 * n // 64 - 2) * 64 * 64
    tracemalloc.start()
    assert (~window).density == (n * n - in_window) / n**2 and str(~window).count("\n") == 26
    assert (window & ~blocks).density == (in_window - in_blocks) / n**2
    assert (~window | blocks).density == (n * n - in_window + in_blocks) / n**2
    assert torch.equal(masks.causal(n), masks.causal(n + 5)[5:, 5:] | masks.sliding_window(n, 9))
    assert not torch.equal(masks.causal(n), masks.causal(n).mT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_saved_blocks_inside_a_rule():
    def restored(*rule):
        state = masks.causal(40).__reduce_ex__(2)[1][0]
        return Mask(state | {"rule": torch.tensor(rule)})

    # Not, then the two diagonal blocks of 32; the first has a bitmap.
    head, (i, j) = (7, 1, 9, 32, 1, 2, 2, 1), grid(40, 40)
    mask = restored(*head, 0, 1, 2, 0, 1, 0, -1, *[5] * 32)
    assert is_made_of(mask._support.rule, (Blocks,))
    assert_mask(mask, ~(((i < 32) & ((j == 0) | (j == 2))) | ((i >= 32) & (j >= 32))))
    for damaged in (0, 3, 2, 0, 1, 0, -1), (0, 1, 2, 0, 2, 0, -1), (0, 1, 2, 0, 1, 1, -1):
        with pytest.raises(ValueError):
            restored(*head, *damaged, *[5] * 32)
