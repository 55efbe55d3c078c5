"""Comparing a mask with a dense tensor, in the forms that users and kernels read."""

import math

import numpy as np
import torch

from sparsa.masks import Mask
from sparsa.pattern.bitmaps import unpack
from sparsa.scores.encoding import check_inputs, decode, encode
from sparsa.support.lowering import lowered, plans_on_device
from sparsa.support.rules.encoding import Reader
from sparsa.support.tiles import FULL


def read_tiles(tiles, shape):
    """What a kernel sees, as a dense tensor; and the number of entries in each tile."""
    height, width, (rows, columns) = tiles.height, tiles.width, shape[-2:]
    entries, down, across = math.prod(shape[:-2]), -(-rows // height), -(-columns // width)
    assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in tiles[2:6])
    offsets, tile_columns, kinds, bitmaps = (tensor.cpu().long() for tensor in tiles[2:6])
    if tiles.kinds.is_cuda:  # Counting them would wait for the GPU, so unused ones may follow.
        tile_columns, kinds = tile_columns[: offsets[-1]], kinds[: offsets[-1]]
    assert len(offsets) == entries * down + 1 and offsets[0] == 0 and offsets[-1] == len(kinds) == len(tile_columns)
    assert bitmaps.shape[1:] == (height, -(-width // 32)) and -rows <= tiles.band[0] and tiles.band[1] <= columns
    tile_rows = torch.arange(entries * down).repeat_interleave(offsets.diff())
    assert ((tile_rows * across + tile_columns).diff() > 0).all()

    i = (tile_rows % max(down, 1) * height)[:, None, None] + torch.arange(height)[:, None]
    j = (tile_columns * width)[:, None, None] + torch.arange(width)
    kept = (j < columns) & (tiles.band[0] <= j - i) & (j - i <= tiles.band[1])
    if tiles.spans is not None:
        assert tiles.spans.shape in [(1, rows, 2), (entries, rows, 2)] and tiles.spans.dtype == torch.int32
        spans = tiles.spans.cpu()[(tile_rows // down % len(tiles.spans))[:, None, None], i.clamp(max=rows - 1)]
        kept &= (spans[..., 0] <= j) & (j < spans[..., 1])
    kept[kinds >= 0] &= unpack(bitmaps.int(), width)[kinds[kinds >= 0]]
    assert ((tile_columns[kinds == FULL] + 1) * width <= columns).all()
    kept[kinds == FULL] = True
    kept &= i < rows
    dense = torch.zeros(entries * down, height, across, width, dtype=torch.bool)
    dense[tile_rows, :, tile_columns] = kept
    dense = dense.view(*shape[:-2], down * height, across * width)[..., :rows, :columns]
    return dense, kept.sum((1, 2)), (i < rows).sum((1, 2)) * width


def assert_mask(mask, expected):
    expected = expected.cpu()
    assert type(mask) is Mask and mask.dtype == torch.bool and mask.shape == expected.shape
    dense = mask.to_dense()
    assert type(dense) is torch.Tensor and dense.device == mask.device
    assert torch.equal(dense.cpu(), expected)
    assert mask.density == int(expected.sum()) / max(1, expected.numel())
    if expected.numel():
        assert torch.equal(read_tiles(mask._support.tiles(32, 64), mask.shape)[0], expected)
        assert torch.equal(read_tiles(mask._support.mT.tiles(16, 16), expected.mT.shape)[0], expected.mT)


def assert_lowered(mask, expected=None):
    """The mask is planned on the device, as a predicate with the same entries."""
    support, expected = mask._support, (mask.to_dense() if expected is None else expected).cpu()
    assert plans_on_device(support)
    (lo, hi), _, predicate, _ = lowered(support, mask.device)
    check_inputs(predicate.traced, support.entries, *mask.shape[-2:])
    assert (
        decode(Reader(np.array(encode(predicate.expression, predicate.numbers)), 1, 1, 1).take)[0]
        is predicate.expression
    )
    entry, i, j = (torch.arange(count, device=mask.device) for count in (support.entries, *mask.shape[-2:]))
    kept = predicate.keeps(entry[:, None, None], i[:, None], j).cpu().expand(len(entry), len(i), len(j))
    assert torch.equal(kept.triu(lo).tril(hi).view(mask.shape), expected)
