"""The C++ planner against the one in numpy, and what happens when it cannot serve."""

import functools
import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.pattern import Pattern
from sparsa.runtime.build import cpp
from sparsa.runtime.build.sources import BuildError
from sparsa.support.planner import compiled, reference
from sparsa.support.rules import Band, Box, Lines, all_of, negation
from sparsa.support.support import Support
from tests.attention.checking import check
from tests.masks.checks import read_tiles
from tests.masks.random_supports import random_case, random_support

needs_compiler = pytest.mark.skipif(not cpp.compiler_available(), reason="needs a C++ compiler")
SIDES = [1, 4, 16, 16, 32, 32, 64, 128]


def assert_planners_agree(support, height, width):
    arguments = support._outline(), support.entries, height, width
    if not compiled.serves(arguments[0].rest):
        return
    ours, theirs = (planner.listing(*arguments, support.explicit, True) for planner in (compiled, reference))
    assert np.array_equal(ours.row_offsets, theirs.row_offsets) and np.array_equal(ours.columns, theirs.columns)
    assert np.array_equal(ours.kinds.clip(max=0), theirs.kinds.clip(max=0))
    partial = ours.kinds >= 0
    assert np.array_equal(ours.bitmaps[ours.kinds[partial]], theirs.bitmaps[theirs.kinds[partial]])
    assert len(ours.bitmaps) == len(theirs.bitmaps)
    assert min(compiled.count(*arguments), reference.count(*arguments)) >= len(ours.columns)


@needs_compiler
def test_small_masks():
    rng = random.Random(0)
    for _ in range(int(os.environ.get("SPARSA_TEST_CASES", 150))):
        assert_planners_agree(random_case(rng)[0], rng.choice(SIDES), rng.choice(SIDES))


@needs_compiler
def test_long_masks_on_several_threads(monkeypatch):
    """Only here do tiles on one diagonal repeat, and threads have bitmaps to merge."""
    rng = random.Random(1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for _ in range(int(os.environ.get("SPARSA_TEST_CASES", 150)) // 25):
        assert_planners_agree(random_support(rng, 700, 650, 2)[0], rng.choice(SIDES[2:]), rng.choice(SIDES[2:]))
    mask = masks.vertical_slash(4100, [[5, 1500], [900, 4000], [0, 1]], [0, 1, 77, 300]) & ~masks.documents([90, 4010])
    for support in mask._support, (mask | masks.dilated(4100, 200, step=3))._support.mT:
        assert_planners_agree(support, 32, 64)


@needs_compiler
@pytest.mark.parametrize(("field", "place"), [(0, 0), (0, 2), (0, -1), (1, 3), (2, 3)])
@pytest.mark.parametrize("value", [2**31 - 1, 1000])
def test_indices_that_were_overwritten(field, place, value):
    pattern = Pattern._from_dense(torch.rand(64, 64) < 0.5, 16)
    pattern._tensors[field][place] = value
    with pytest.raises(ValueError, match="64 x 64 mask are out of order or out of range"):
        Support.of(pattern).tiles(32, 32)


@needs_compiler
def test_a_rule_for_too_few_entries():
    with pytest.raises(ValueError, match="out of range"):
        Support((3, 20, 20), Lines(np.array([[1, 9], [2, 7]]), Lines.COLUMNS)).tiles(16, 16)


def test_the_longest_rows():
    last = 2**31 - 2
    rule = all_of([Band(0, 4 * (2**29 - 1), 2**29 - 1), negation(Box(np.array([[0, 2, 1, 2**29 + 1]])))])
    assert Support((2, last + 1), rule).tiles(16, 128).columns.tolist() == [0, 2**23 - 1, 3 * 2**22 - 1, 2**24 - 1]


def test_a_rule_of_another_kind_is_asked_itself():
    @dataclass(eq=False)
    class Mirrored(Lines):
        def words(self, entry, i, j):
            return super().words(entry, 99 - i, j)

        def covers(self, entry, top, bottom, left, right):
            return super().covers(entry, 99 - bottom, 99 - top, left, right)

    support = Support((100, 100), Mirrored(np.array([[0, 7]]), Lines.DIAGONALS)) & Support.up_to(100, 100, 0)
    expected = (torch.eye(100) + torch.ones(93).diag(7)).flip(0).tril().bool()
    assert torch.equal(read_tiles(support.tiles(16, 32), support.shape)[0], expected)


@needs_compiler
def test_a_failed_build_warns_once(monkeypatch):
    def fail(*_):
        raise BuildError("no such flag")

    monkeypatch.setattr(cpp, "load_library", fail)
    monkeypatch.setattr(compiled, "_library", functools.cache(compiled._library.__wrapped__))
    with pytest.warns(RuntimeWarning, match="no such flag") as warned, sparsa.backend("reference"):
        for length in 41, 43:
            check(*torch.randn(3, 1, 1, length, 8), masks.vertical_slash(length, [3, 20], [0, 9]))
    assert len(warned) == 1
