"""Each family against a definition written entry by entry, or block by block."""

import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

from sparsa import masks
from sparsa.masks import explicit
from tests.masks.checks import assert_mask
from tests.masks.random_supports import dense_documents, grid

LENGTHS = [(150, 150), (70, 201), (131, 40), (1, 90), (0, 9), (9, 0)]


def shifted_grid(q_len, kv_len):
    i, j = grid(q_len, kv_len)
    return i + kv_len - q_len, j


def among(values, indices):
    return torch.isin(values, torch.tensor(indices, dtype=torch.int64))


def enlarged(layout, size, q_len, kv_len=None):
    dense = torch.as_tensor(layout).bool().repeat_interleave(size, -2).repeat_interleave(size, -1)
    return dense[..., :q_len, : q_len if kv_len is None else kv_len]


@pytest.mark.parametrize(("q_len", "kv_len"), LENGTHS)
def test_windows(device, q_len, kv_len):
    i, j = shifted_grid(q_len, kv_len)
    keywords = {"kv_len": kv_len, "device": device}
    assert masks.causal(q_len, **keywords).device.type == device.type
    assert_mask(masks.causal(q_len, **keywords), j <= i)
    for left, right in (0, 0), (37, 5), (10**12, 0):
        window = (-right <= i - j) & (i - j <= left)
        assert_mask(masks.sliding_window(q_len, left, right, **keywords), window)
        for step in 3, 64:
            assert_mask(masks.dilated(q_len, left, right, step=step, **keywords), window & ((i - j) % step == 0))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_documents(causal, form):
    lengths, kv_lengths = [50, 0, 130, 7, 3], [20, 9, 130, 0, 66]
    assert_mask(masks.documents(form(lengths), causal), dense_documents(lengths, lengths, causal))
    assert_mask(masks.documents(form(lengths), causal, form(kv_lengths)), dense_documents(lengths, kv_lengths, causal))


def test_documents_of_two_lengths_and_of_none():
    mask = masks.documents([150, 150], kv_lengths=[70, 110])
    assert mask.shape == (300, 180) and mask.to_dense().sum() == 27_000
    assert masks.documents([]).shape == (0, 0)


def test_a_mask_does_not_follow_later_changes_to_its_arguments():
    lengths = torch.tensor([3, 4])
    built = masks.documents(lengths), masks.padding(lengths, 7), masks.global_tokens(7, lengths)
    lengths[0] = 1
    for mask, again in zip(
        built, (masks.documents([3, 4]), masks.padding([3, 4], 7), masks.global_tokens(7, [3, 4])), strict=True
    ):
        assert torch.equal(mask.to_dense(), again.to_dense())


def test_padding(device):
    lengths = torch.tensor([70, 0, 33], device=device)
    expected = (torch.arange(70) < lengths.cpu()[:, None, None, None]).expand(3, 1, 70, 70)
    mask = masks.padding(lengths, 70)
    assert mask.device == lengths.device
    assert_mask(mask, expected)
    assert_mask(masks.padding(lengths, 2, kv_len=70), expected[:, :, :2])
    assert_mask(masks.padding([], 5), torch.zeros(0, 1, 5, 5, dtype=torch.bool))


@pytest.mark.parametrize(("q_len", "kv_len"), LENGTHS[:5])
def test_prefixes_and_lines(q_len, kv_len):
    i, j = shifted_grid(q_len, kv_len)
    assert_mask(masks.prefix_lm(q_len, 8, kv_len=kv_len), (j <= i) | (j < 8))
    prefixes = torch.tensor([0, kv_len, 5])
    assert_mask(masks.prefix_lm(q_len, prefixes, kv_len=kv_len), (j <= i) | (j < prefixes[:, None, None, None]))
    for indices in [], [0, 1, 2], [kv_len - 1, 3, 3, 7]:
        tokens = among(i, indices) | among(j, indices)
        assert_mask(masks.global_tokens(q_len, indices, kv_len=kv_len), tokens)
        window = ((i - j).abs() <= 22) & ((i - j) % 2 == 0)
        assert_mask(masks.longformer(q_len, 11, indices, step=2, kv_len=kv_len), window | tokens)
    verticals, slashes = [[0, 8], [5, 2]], [[1, 2, kv_len - 1], [7, 1 - q_len, 3]]
    expected = torch.stack([among(j, a) | among(i - j, b) for a, b in zip(verticals, slashes, strict=True)])
    assert_mask(masks.vertical_slash(q_len, verticals, slashes, kv_len=kv_len), expected & (j <= i))
    assert_mask(masks.vertical_slash(q_len, verticals, slashes, causal=False, kv_len=kv_len), expected)


def coordinates(sizes):
    points = torch.tensor(list(itertools.product(*map(range, sizes)))).view(-1, len(sizes))
    return points[:, None], points[None, :]


@pytest.mark.parametrize(
    ("sizes", "window"),
    [((100,), (7,)), ((9, 21), (3, 5)), ((5, 40), (7, 4)), ((4, 6, 7), (3, 2, 5)), ((3, 1, 2), (1, 1, 1))],
)
def test_grids(sizes, window):
    query, key = coordinates(sizes)
    size, width = torch.tensor(sizes), torch.tensor(window)
    # The nearest keys along each axis, with ties going to the earlier one.
    distances = [(torch.arange(n) - torch.arange(n)[:, None] + 0.25).abs() for n in sizes]
    nearest = [d.argsort().argsort()[query[..., a], key[..., a]] < window[a] for a, d in enumerate(distances)]
    assert_mask(masks.neighborhood(sizes, window), torch.stack(nearest).all(0))

    differs = query != key
    assert_mask(masks.axial(sizes), differs.sum(-1) <= 1)
    for axis in range(-1, len(sizes) - 1):
        assert_mask(masks.axial(sizes, axis), differs.sum(-1) == differs[..., axis])
    for shift in 0 * size, width // 2:
        same = (query - shift) // width == (key - shift) // width
        assert_mask(masks.swin(sizes, window, shift.tolist()), same.all(-1))


def test_swin_equals_rolling_and_masking():
    """The published recipe: roll the image, cut it into windows, and keep apart what wrapped around."""
    side, window, shift = 12, 4, 2
    tokens = torch.arange(side * side).view(side, side).roll((-shift, -shift), (0, 1))
    band = torch.tensor([0] * (side - window) + [1] * (window - shift) + [2] * shift)
    regions, expected = band[:, None] * 3 + band, torch.zeros(side * side, side * side, dtype=torch.bool)
    for top, left in itertools.product(range(0, side, window), repeat=2):
        ids, region = (x[top : top + window, left : left + window].flatten() for x in (tokens, regions))
        expected[ids[:, None], ids] = region[:, None] == region
    assert_mask(masks.swin((side, side), window, shift), expected)


def test_grids_of_one_number_and_of_no_tokens():
    assert torch.equal(masks.neighborhood(50, 5), masks.neighborhood([50], [5]))
    assert masks.neighborhood((0, 4), 3).shape == masks.axial((4, 0)).shape == masks.swin(0, 2).shape == (0, 0)


@pytest.mark.parametrize(("q_len", "kv_len"), [(160, 1600), (150, 150), (70, 201), (131, 40), (0, 9)])
@pytest.mark.parametrize("causal", [False, True])
def test_random_blocks(q_len, kv_len, causal):
    i, j = shifted_grid(q_len, kv_len)
    allowed = (j <= i) | (not causal)
    mask = masks.random_blocks(q_len, 0.07, block_size=16, heads=3, causal=causal, kv_len=kv_len)
    layout = mask.pattern.to_layout()
    assert_mask(mask, enlarged(layout, 16, q_len, kv_len) & allowed)
    visible = masks.from_dense(allowed, block_size=16).pattern.to_layout().sum(-1)
    assert torch.equal(layout.sum(-1), ((visible * 7 + 99) // 100).expand(3, -1))


def test_random_blocks_follow_the_seed_and_fall_anywhere():
    first, again, other = (masks.random_blocks(64, 0.25, block_size=4, heads=200, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert (first.pattern.to_layout().float().mean(0) - 0.25).abs().max() < 0.13


@pytest.mark.parametrize("causal", [False, True])
def test_bigbird(causal):
    r, c = grid(19, 19)
    i, j = grid(150, 150)
    allowed, steady = (j <= i) | (not causal), ((r - c).abs() <= 2) | (r < 2) | (c < 2)
    keywords = {"block_size": 8, "heads": 2, "causal": causal, "seed": 5}
    drawn = masks.variable(150, local_blocks=[1], global_indices=[], random_blocks=3, **keywords).pattern.to_layout()
    assert ((drawn.sum(-1)[:, 3:] - 3.5).abs() == 0.5).all() and not torch.equal(drawn[0], drawn[1])
    for count, layout in (0, steady.expand(2, -1, -1)), (3, steady | drawn):
        mask = masks.bigbird(150, window_blocks=5, global_blocks=2, random_blocks=count, **keywords)
        assert_mask(mask, enlarged(layout, 8, 150) & allowed)


@pytest.mark.parametrize("length", [128, 150, 141, 20, 0])
@pytest.mark.parametrize(("causal", "horizontal"), [(False, False), (False, True), (True, False)])
def test_fixed_and_variable(length, causal, horizontal):
    count, (i, j) = math.ceil(length / 8), grid(length, length)
    r, c = grid(count, count)
    keywords = {"block_size": 8, "causal": causal, "horizontal": horizontal}

    def expected(window_of, chosen):
        layout = (window_of[r] == window_of[c]) | among(c, chosen) | (among(r, chosen) & horizontal)
        return enlarged(layout, 8, length) & ((j <= i) | (not causal))

    heads = []
    for first in 2, 0, 2:
        starts = [min(window + first, count - 2) for window in range(0, count, 4)]
        heads.append(expected(torch.arange(count) // 4, [start + n for start in starts for n in range(2)]))
    assert_mask(masks.fixed(length, global_blocks=2, **keywords), heads[0])
    assert_mask(masks.fixed(length, global_blocks=2, heads=3, global_patterns=2, **keywords), torch.stack(heads))

    window_of = torch.tensor([0, 0, 1, 1, 1, 1, 1] + [2 + n // 3 for n in range(20)])
    mask = masks.variable(length, local_blocks=[2, 5, 3], global_indices=[0, 9, 99], heads=2, **keywords)
    assert_mask(mask, expected(window_of, [0, 9]).expand(2, -1, -1))


@pytest.mark.parametrize(("q_len", "kv_len"), [(128, 128), (70, 201), (131, 40), (1, 90), (0, 9), (9, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_top_blocks(device, q_len, kv_len, causal):
    q, k = torch.randn(2, 4, q_len, 8, requires_grad=True), torch.randn(2, 2, kv_len, 8)
    i, j = shifted_grid(q_len, kv_len)
    allowed, expected = (j <= i) | (not causal), torch.zeros(2, 4, q_len, kv_len, dtype=torch.bool)
    scores = q.detach().double() @ k.double().repeat_interleave(2, 1).mT
    for b, h, top in itertools.product(range(2), range(4), range(0, q_len, 16)):
        blocks = [(slice(top, top + 16), slice(left, left + 16)) for left in range(0, kv_len, 16)]
        ranked = sorted((block for block in blocks if allowed[block].any()), key=lambda at: -scores[b, h][at].mean())
        for block in ranked[:3]:
            expected[b, h][block] = allowed[block]
    mask = masks.top_blocks(q.to(device), k.to(device), 3, block_size=16, causal=causal)
    assert mask.device.type == device.type and not mask.requires_grad
    assert_mask(mask, expected)


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_top_blocks_stay_causal_whatever_the_scores(device, value):
    q = torch.ones(1, 1, 64, 4, device=device)
    layout = masks.top_blocks(q, q * value, 2, block_size=8, causal=True).pattern.to_layout()
    assert layout.sum(-1).flatten().tolist() == [1] + [2] * 7


@pytest.mark.parametrize("block_size", [None, 1, 16, 128])
def test_from_dense(device, block_size):
    dense = torch.rand(2, 3, 150, 70, device=device) < 0.02
    dense[0, 0], dense[1, 1] = True, False
    keys = torch.rand(3, 1, 1, 70, device=device) < torch.tensor([0, 0.5, 1], device=device).view(3, 1, 1, 1)
    repeats = dense[:, :1].expand(4, 2, 3, -1, -1), keys.expand(3, 2, 150, 70), dense[..., :1].expand(dense.shape)
    for given in dense, dense.mT, dense[:0], dense[0, 0, :0], *repeats:
        mask = masks.from_dense(given, block_size=block_size)
        assert mask.device == given.device and mask.block_size == (block_size or 64)
        assert_mask(mask, given)


def test_from_layout(device):
    layout = (torch.rand(2, 5, 3, device=device) < 0.5).int()
    assert_mask(masks.from_layout(layout, 16), enlarged(layout, 16, 80, 48))
    assert_mask(masks.from_layout(layout.tolist(), 16, shape=(70, 33), device=device), enlarged(layout, 16, 70, 33))


@pytest.mark.parametrize("shape", [(150, 333), (3, 150, 70), (2, 3, 40, 200), (2, 0, 5)])
def test_from_function_works_in_pieces(device, monkeypatch, shape):
    monkeypatch.setattr(explicit, "_ENTRIES_AT_ONCE", 4096)
    pieces = []

    def fn(b, h, i, j):
        pieces.append(i.shape[0] * j.shape[1])
        return ((i * 7 + j * (h + 1)) % 11 < b + 2) & (j < i + 30) | (j < 20)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sparsa cannot trace")
        mask = masks.from_function(fn, shape, block_size=16, device=device)
    assert max(pieces, default=0) <= 4096
    assert_mask(mask, fn(*torch.meshgrid(*map(torch.arange, (1, 1, *shape)[-4:]), indexing="ij")).view(shape))


@pytest.mark.parametrize("flex_block", [128, (64, 32), 256, 48])
def test_from_flex(device, flex_block):
    groups = torch.arange(300, device=device) // 170

    def mask_mod(b, h, i, j):
        return (groups[i] == groups[j]) & (j <= i + 20 * b + h)

    block_mask = flex.create_block_mask(mask_mod, 2, 3, 300, 270, device=device, BLOCK_SIZE=flex_block)
    mask = masks.from_flex(block_mask)
    assert mask.device == groups.device
    assert_mask(mask, flex.create_mask(mask_mod, 2, 3, 300, 270, device=device))


def test_from_flex_keeps_only_listed_blocks():
    counts, indices = torch.tensor([[[1, 2]]]), torch.tensor([[[[2, 0, 1], [1, 0, 2]]]])
    block_mask = flex.BlockMask.from_kv_blocks(counts.int(), indices.int(), BLOCK_SIZE=32)
    assert_mask(masks.from_flex(block_mask), enlarged([[[[0, 0, 1], [1, 1, 0]]]], 32, 64, 96))


Q = torch.zeros(1, 4, 8, 2)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: masks.causal(-1), ValueError, "q_len.*-1"),
        (lambda: masks.causal(4.0), TypeError, "q_len.*4.0"),
        (lambda: masks.causal(4, kv_len=2**31), ValueError, "kv_len.*2147483648"),
        (lambda: masks.causal(4, block_size=48), ValueError, "48"),
        (lambda: masks.sliding_window(4, -2), ValueError, "left.*-2"),
        (lambda: masks.dilated(4, 2, step=0), ValueError, "step.*0"),
        (lambda: masks.documents([3, -1]), ValueError, "lengths.*-1"),
        (lambda: masks.documents([1.5]), TypeError, "integers"),
        (lambda: masks.documents([[[1, 2]]]), ValueError, r"\(1, 2\)"),
        (lambda: masks.documents([2**30] * 3), ValueError, "3221225472"),
        (lambda: masks.documents([1, 2], [2, 1]), TypeError, "causal"),
        (lambda: masks.documents([1, 2], kv_lengths=[3]), ValueError, "2 documents.*1"),
        (lambda: masks.documents([1, 2], q_len=4), ValueError, "4.*3"),
        (lambda: masks.padding([9], 8), ValueError, "8, got 9"),
        (lambda: masks.padding(torch.ones(2, dtype=torch.bool), 8), TypeError, "bool"),
        (lambda: masks.global_tokens(8, [8]), ValueError, "7, got 8"),
        (lambda: masks.global_tokens(8, [[1], [1, 2]]), ValueError, "equal length"),
        (lambda: masks.prefix_lm(8, 9), ValueError, "prefix.*9"),
        (lambda: masks.vertical_slash(8, [[0]] * 2, [[0]] * 3), ValueError, "broadcast"),
        (lambda: masks.neighborhood((4, 4), (3, 3, 3)), ValueError, "window"),
        (lambda: masks.neighborhood((2**20, 2**20), 3), ValueError, "tokens"),
        (lambda: masks.axial((4, 4), 2), ValueError, "axis.*2"),
        (lambda: masks.swin((8, 8), 4, 4), ValueError, "shift"),
        (lambda: masks.random_blocks(8, math.nan), ValueError, "nan"),
        (lambda: masks.random_blocks(2**24, 0.5, block_size=16), ValueError, "blocks"),
        (lambda: masks.bigbird(8, window_blocks=2), ValueError, "odd"),
        (lambda: masks.fixed(8, global_blocks=3), ValueError, "divide"),
        (lambda: masks.fixed(8, global_patterns=2), ValueError, "heads"),
        (lambda: masks.fixed(8, causal=True, horizontal=True), ValueError, "horizontal"),
        (lambda: masks.variable(8, local_blocks=[]), ValueError, "local_blocks"),
        (lambda: masks.top_blocks(Q, Q[:, :3], 1, block_size=4), ValueError, r"\(1, 3, 8, 2\)"),
        (lambda: masks.top_blocks(Q, Q, 0, block_size=4), ValueError, "keep"),
        (lambda: masks.from_dense(torch.ones(4, 4)), TypeError, "float32"),
        (lambda: masks.from_dense(torch.ones(4, dtype=torch.bool)), ValueError, "two dimensions"),
        (lambda: masks.from_layout(torch.tensor([[2]]), 4), ValueError, "0 and 1"),
        (lambda: masks.from_function(lambda b, h, i, j: i - j, (4, 4)), TypeError, "int64"),
        (lambda: masks.from_function(lambda b, h, i, j: i.T < 2, (4, 5)), ValueError, r"\(1, 4\)"),
        (lambda: masks.from_flex(None), TypeError, "BlockMask"),
        (lambda: masks.Mask(torch.ones(4, 4)), TypeError, "from_dense"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
