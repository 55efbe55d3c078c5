"""Rules, patterns and their combinations against dense definitions, in every form that kernels read."""

import random
import tracemalloc

import pytest
import torch

from sparsa.pattern import Pattern
from sparsa.support import covering
from sparsa.support.rules import Band
from sparsa.support.support import Support
from sparsa.support.tiles import FULL, SPANS
from tests.masks.checks import read_tiles
from tests.masks.random_supports import grid, random_case

CPU = torch.device("cpu")
TILE_SHAPES = [(128, 128), (128, 64), (64, 128), (32, 32), (16, 1), (16, 16), (1, 1), (4, 64)]


@pytest.mark.parametrize("seed", range(8))
def test_tiles_hold_exactly_the_entries(seed):
    rng = random.Random(seed)
    for _ in range(30):
        support, expected = random_case(rng)
        assert support.shape == expected.shape
        for height, width in rng.sample(TILE_SHAPES, 2):
            tiles = support.tiles(height, width)
            dense, counts, areas = read_tiles(tiles, support.shape)
            assert torch.equal(dense, expected)
            assert (counts > 0).all()
            assert torch.equal(tiles.kinds == FULL, counts == areas)
            assert support.tile_count(height, width) >= len(counts)


@pytest.mark.parametrize("seed", range(4))
def test_patterns_counts_and_round_trips(seed):
    rng = random.Random(100 + seed)
    for _ in range(30):
        support, expected = random_case(rng)
        size = rng.choice([1, 8, 32, 128])
        pattern = support.pattern(size)
        assert pattern == Pattern._from_dense(expected, size)
        assert len(pattern._bitmaps) == len(Pattern._from_dense(expected, size)._bitmaps)
        assert support.count() == expected.sum()
        copy = Support.from_tensors([tensor.clone() for tensor in support.to_tensors(CPU)], support.shape)
        assert torch.equal(read_tiles(copy.tiles(32, 32), copy.shape)[0], expected)

        start = rng.randint(0, expected.shape[-2])
        i = grid(*expected.shape[-2:])[0]
        part = support.rows(start, start + 50)
        assert torch.equal(read_tiles(part.tiles(16, 32), part.shape)[0], expected & (start <= i) & (i < start + 50))


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0)])
def test_empty_shapes(shape):
    explicit = Support.of(Pattern._from_dense(torch.ones(shape, dtype=torch.bool), 16))
    documents = Support.of_documents([shape[0]], [shape[1]], causal=True)
    for support in Support.everything(*shape), documents, ~documents, explicit, explicit & documents:
        assert len(support.tiles(16, 16).columns) == support.tile_count(16, 16) == support.count() == 0
        assert support.pattern(16).to_dense().shape == shape


def test_bands_and_documents_need_no_bitmaps():
    support = Support.of_documents([100, 0, 200, 33], causal=True) & Support.of_band(333, 333, -50, 0)
    for tiles in support.tiles(32, 32), support.mT.tiles(64, 16):
        assert len(tiles.bitmaps) == 0 and SPANS in tiles.kinds
    assert support.tile_count(32, 32) == len(support.tiles(32, 32).columns)


def test_band_describes_only_pure_bands():
    causal = Support.of_band(100, 100, -1000, 0)
    assert causal.band == (-100, 0, 1)
    assert (causal & Support.of_band(100, 100, -33, 40, step=8)).band == (-33, -1, 8)
    assert Support.everything(3, 5).band == (-3, 5, 1)
    assert (causal & Support.of_documents([100])).band is None
    assert (causal & Support.of_band(100, 100, 5, 9)).band is None


def test_equal_supports_share_their_tables():
    pattern = Pattern.from_layout(torch.eye(3), 16)
    for build in (lambda: Support.of_band(48, 48, -7, 0), lambda: Support.of(pattern) & Support.of_band(48, 48, -7, 0)):
        table = build()._cached("table", object)
        assert build()._cached("table", object) is table
        assert Support.from_tensors(build().to_tensors(CPU), (48, 48))._cached("table", object) is table
    assert Support.of_band(48, 48, -8, 0)._cached("table", object) is not table


def test_a_live_support_keeps_its_tables_when_others_come_and_go():
    support = Support.of_band(77, 77, -7, 0)
    table = support._cached("table", object)
    for length in range(100):
        Support.everything(length, length)._cached("table", object)
    assert Support.from_tensors(support.to_tensors(CPU), (77, 77))._cached("table", object) is table


def test_a_million_tokens_take_little_memory():
    length = 1 << 20
    tracemalloc.start()
    support = Support.of_band(length, length, -length, 0) & Support.of_band(length, length, -4096, 0)
    counts = [len(support.tiles(128, 128).columns), len(support.mT.tiles(128, 64).columns)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [8192 * 33 - 32 * 33 // 2, 2 * (8192 * 33 - 32 * 33 // 2)]
    assert peak < 10e6


@pytest.mark.parametrize("entries", [1, 3])
@pytest.mark.parametrize("length", [128, 120])
def test_banded_tiles_of_a_device_pattern(device, entries, length):
    torch.manual_seed(0)
    pattern = Pattern.from_layout(torch.rand(4, 4, device=device) < 0.7, 32, (length, length))
    i, j = grid(length, length)
    expected = (pattern.to_dense().cpu() & (j - i >= -70) & (j <= i)).expand(entries, -1, -1)
    for height, width in (32, 32), (16, 32), (64, 16):
        tiles = covering.banded_tiles(pattern, Band(-70, 0), entries, height, width)
        assert torch.equal(read_tiles(tiles, expected.shape)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("remembers_host", [False, True])
def test_tiles_of_patterns_on_a_gpu(remembers_host):
    rng, cuda = random.Random(7), torch.device("cuda", 0)
    for _ in range(60):
        support, expected = random_case(rng)
        if support.explicit is None:
            continue
        support = (
            support.to(cuda) if remembers_host else Support(support.shape, support.rule, support.explicit.to(cuda))
        )
        assert support.tiles(16, 16).columns.is_cpu == support.mT.tiles(16, 16).columns.is_cpu == remembers_host
        for side, dense in (support, expected), (support.mT, expected.mT):
            tiles = side.tiles(*rng.choice(TILE_SHAPES))
            assert tiles.columns.is_cpu == remembers_host
            assert torch.equal(read_tiles(tiles, side.shape)[0], dense)
            assert torch.equal(side.pattern(16).to_dense().cpu(), dense)
