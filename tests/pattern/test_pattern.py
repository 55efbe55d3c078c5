import gc
import io
import pickle
import random
import weakref

import pytest
import torch

from sparsa import Pattern
from sparsa.pattern.algebra import complement, count_entries
from sparsa.pattern.bitmaps import unpack
from sparsa.pattern.retile import count_tiles, retile
from sparsa.pattern.validate import BLOCK_SIZES, ceil_div


def random_entries(rng, shape, device):
    """Solid regions, holes and scattered entries."""
    grain = rng.choice([1, 8, 32, 64])
    coarse = torch.rand(*shape[:-2], ceil_div(shape[-2], grain), ceil_div(shape[-1], grain)) < rng.random()
    solid = coarse.repeat_interleave(grain, -2).repeat_interleave(grain, -1)[..., : shape[-2], : shape[-1]]
    return (solid ^ (torch.rand(shape) < rng.choice([0, 0, 0.002]))).to(device)


def random_shape(rng):
    return (*rng.choice([(), (2,), (2, 1)]), rng.choice([0, 1, 37, 128, 200]), rng.choice([0, 5, 64, 128, 261]))


@pytest.mark.parametrize("seed", range(40))
def test_operations_match_dense(seed, device):
    rng = random.Random(seed)
    shape = random_shape(rng)
    left, right = random_entries(rng, shape, device), random_entries(rng, shape[-2:], device)
    first, second = (Pattern._from_dense(entries, rng.choice(BLOCK_SIZES)) for entries in (left, right))
    other_size = rng.choice(BLOCK_SIZES)
    results = [
        (first, left),
        (first.mT, left.mT),
        (first | second, left | right),
        (first & second, left & right),
        (complement(first), ~left),
        (first.reblock(other_size), left),
    ]
    for pattern, expected in results:
        assert torch.equal(pattern.to_dense(), expected)
        assert pattern == Pattern._from_dense(expected, pattern.block_size)
        assert count_entries(pattern) == expected.sum()
        assert len(pattern._bitmaps) == 0 or len(torch.unique(pattern._bitmaps, dim=0)) == len(pattern._bitmaps)


@pytest.mark.parametrize("seed", range(40))
def test_tiles_of_any_shape_cover_exactly_the_entries(seed, device):
    rng = random.Random(seed)
    shape = (2, rng.choice([37, 128, 200]), rng.choice([64, 128, 261]))
    entries = random_entries(rng, shape, device)
    pattern = Pattern._from_dense(entries, rng.choice(BLOCK_SIZES))
    height, width = rng.choice([1, 16, 64, 128]), rng.choice([1, 16, 32, 128])
    offsets, columns, ids, bitmaps = retile(pattern, height, width)
    rows = torch.repeat_interleave(offsets.diff().long())
    table = torch.cat([unpack(bitmaps, width), torch.ones(1, height, width, dtype=torch.bool, device=device)])
    grid = entries.new_zeros(len(offsets) - 1, height, ceil_div(shape[2], width), width)
    grid[rows, :, columns] = table[ids]
    assert torch.equal(grid.view(2, -1, grid.shape[2] * width)[:, : shape[1], : shape[2]], entries)
    assert table[ids].flatten(1).any(1).all()
    assert count_tiles(pattern, height, width) == len(columns)


def test_layout_round_trip_with_a_ragged_shape():
    layout = torch.tensor([[[1, 0], [0, 1]], [[0, 0], [1, 1]]])
    pattern = Pattern.from_layout(layout, 16, shape=(20, 17))
    assert (pattern.shape, pattern.nnz) == ((2, 20, 17), 4)
    assert pattern.row_offsets.tolist() == [0, 1, 2, 2, 4]
    assert pattern.column_indices.tolist() == [0, 1, 0, 1]
    assert torch.equal(pattern.to_layout(), layout.bool())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 2), 24), "got 24"),
        ((torch.ones(2), 16), r"\(2,\)"),
        ((torch.full((2, 2), 2), 16), "got 2"),
        ((torch.ones(2, 2), 16, (40, 32)), r"\(40, 32\)"),
        ((torch.ones(1, 1).expand(2**25, 1), 128), "at most"),
    ],
)
def test_bad_layouts_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Pattern.from_layout(*arguments)


def test_saving_round_trips_and_checks_indices():
    pattern = Pattern._from_dense(torch.ones(40, 40, dtype=torch.bool).tril(), 16)
    file = io.BytesIO()
    torch.save(pattern, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == pattern
    pattern.column_indices[0] = 7
    with pytest.raises(ValueError, match="got 7"):
        pickle.loads(pickle.dumps(pattern))


def test_derived_tables_are_found_again_until_the_indices_change():
    pattern = Pattern.from_layout(torch.eye(3), 4)
    assert Pattern._from_tensors(pattern._tensors, pattern.shape, 4).mT is pattern.mT
    pattern.column_indices[0] = 1
    assert Pattern._from_tensors(pattern._tensors, pattern.shape, 4).mT.column_indices.tolist() == [0, 1, 2]
    assert Pattern._from_tensors(pattern._tensors, pattern.shape, 4).mT.row_offsets.tolist() == [0, 0, 2, 3]


def test_a_pattern_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        pattern = Pattern.from_layout(torch.eye(3), 4)
        derived = weakref.ref(pattern.mT.reblock(2))
        del pattern
        assert derived() is None
    finally:
        gc.enable()
