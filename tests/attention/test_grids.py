"""Images and video on tiles that are shaped like the grid."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sparsa import masks
from sparsa.kernels.attention.routes import grid as route
from sparsa.support import bricks
from tests.attention.checking import check, check_counts


def _natten(size, window, stride):
    """A group of queries takes the window of its middle one, or of the last token if the grid ends before that."""
    kept = torch.zeros(size, size, dtype=torch.bool)
    for query in range(size):
        leader = min(query // stride * stride + stride // 2, size - 1)
        start = max(0, min(leader - window // 2, size - window))
        kept[query, start : start + window] = True
    return kept


def test_a_stride_shares_the_window_of_its_centre():
    for size, window, stride in itertools.product((7, 12), range(1, 9), range(1, 6)):
        if stride <= window:
            expected = torch.kron(_natten(size, window, stride), _natten(5, 3, 1))
            assert torch.equal(masks.neighborhood((size, 5), (window, 3), stride=(stride, 1)).to_dense(), expected)


def test_a_window_of_three_strides_is_sliding_tiles():
    tiles = torch.arange(20) // 4
    expected = (tiles.clamp(1, 3)[:, None] - tiles).abs() <= 1
    assert torch.equal(masks.neighborhood(20, 12, stride=4).to_dense(), expected)


def test_bad_strides():
    with pytest.raises(ValueError, match=r"stride must be at most window, got \(2, 4\) and 3"):
        masks.neighborhood((8, 8), 3, stride=(2, 4))
    with pytest.raises(ValueError, match="stride must lie between 1 and"):
        masks.neighborhood((8, 8), 3, stride=0)


def test_bricks_keep_the_same_entries():
    draw, checked = random.Random(0), 0
    for _ in range(25):
        sizes = [draw.randint(2, 11) for _ in range(draw.randint(2, 3))]
        windows = [draw.randint(1, size + 1) for size in sizes]
        mask = masks.neighborhood(sizes, windows, stride=[draw.randint(1, window) for window in windows])
        mask = draw.choice([mask, masks.swin(sizes, windows, [window // 2 for window in windows])])
        mask = F.pad(mask, (0, tail := draw.choice([0, 3, 40]), 0, tail), value=draw.random() < 0.7)
        if (grid := bricks.grid_of(mask._support)) is None:
            continue
        for brick in itertools.islice(bricks.bricks_of(grid, draw.choice([16, 32])), 3):
            sources, real = bricks.numbering(grid, brick)
            assert sorted(sources[real]) == list(range(mask.shape[0]))
            pattern, checked = bricks.renumbered(grid, brick, real), checked + 1
            assert pattern.nnz <= bricks.block_count(grid, brick)
            expected = mask.to_dense().numpy()[np.ix_(sources, sources)] & real[:, None] & real
            assert np.array_equal(pattern.to_dense().numpy(), expected)
    assert checked > 30


def test_other_masks_are_no_grids():
    near = masks.neighborhood((8, 8), 3)
    others = near & masks.causal(64), near | masks.causal(64), F.pad(near, (0, 8, 0, 4)), near[:60, :60], ~near
    for mask in (*others, masks.axial((8, 8)), near & masks.neighborhood((4, 16), 3), masks.neighborhood(64, 3)):
        assert bricks.grid_of(mask._support) is None


@pytest.mark.parametrize(
    ("grid", "window", "stride", "brick"),
    [((24, 32, 48), (12, 12, 24), (4, 4, 8), (4, 4, 8)), ((128, 128), 17, 1, (8, 8))],
)
def test_the_usual_masks_get_bricks_with_text_too(grid, window, stride, brick):
    mask = masks.neighborhood(grid, window, stride=stride)
    assert route._best_brick(mask._support) == route._best_brick(F.pad(mask, (0, 77, 0, 77), value=True)._support)
    assert route._best_brick(mask._support) == brick


@pytest.mark.parametrize(
    ("small", "large", "brick", "text"),
    [
        ((5, 16), (21, 48), (8, 16), 0),  # in place, with holes
        ((3, 3, 8), (6, 10, 24), (2, 4, 8), 21),  # in place, and then text
        ((9, 7), (30, 26), (8, 8), 5),  # copied
    ],
)
def test_attention_on_bricks(every_setup, monkeypatch, small, large, brick, text):
    taken, sizes = [], every_setup.size(small, gpu=large)
    monkeypatch.setattr(route, "_best_brick", lambda support: taken.append(brick) or brick)
    mask = masks.neighborhood(sizes, [size // 2 + 1 for size in sizes], device=every_setup.device)
    mask = F.pad(mask, (0, text, 0, text), value=True)
    inputs = every_setup.inputs(math.prod(sizes) + text, batch=every_setup.size(2, interpreted=1), key_heads=1)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    check(*inputs, mask, return_lse=True)
    check_counts(*inputs, mask)
    assert taken


def test_features_on_a_grid():
    mask, (q, k, v) = masks.neighborhood((8, 256), 5), torch.randn(3, 1, 1, 8 * 256, 8)
    assert route._has_bricks(mask._support)
    check(q, k, v, mask, softcap=2.0, sinks=torch.randn(1))
    check(q, k, v, mask, alibi_slopes=torch.rand(1), dropout_p=0.2)
