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
CPU = torch.device("cpu")


def _leaf(rng, lead, rows, columns, device):
    kind, batch = rng.randrange(8), int(np.prod(lead))
    if kind == 0:
        sides = [[split(rng, n, 3) for _ in range(batch)] for n in (rows, columns)]
        sides = [torch.tensor(side, device=device) for side in sides[: 2 - (rows == columns and rng.random() < 0.7)]]
        mask = masks.documents(sides[0], rng.random() < 0.7, *sides[1:], q_len=rows, kv_len=columns, check=False)
        return mask.view(*lead, rows, columns), mask.to_dense().cpu().view(*lead, rows, columns)
    if kind == 1:
        i, j = grid(rows, columns)
        groups, shift = torch.tensor([rng.randrange(3) for _ in range(batch * columns)]).view(batch, -1), rng.randrange(2)
        table = groups.to(device)
        mask = masks.from_function(
            lambda b, h, i, j: (table[h, j] == (i + shift) % 3) | (i == j), (batch, rows, columns), device=device
        )
        dense = (groups[:, None] == (i + shift) % 3) | (i == j)
        return mask.view(*lead, rows, columns), dense.view(*lead, rows, columns)
    support, dense = random_support(rng, rows, columns, rng.choice([0, 0, 0, 1]))
    entries = torch.tensor([rng.randrange(support.entries) for _ in range(batch)]).view(lead)
    return Mask._of(support.select(entries.numpy()), device), dense.reshape(-1, rows, columns)[entries]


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
        parts = [_random_mask(rng.choice([rng, random.Random(seed)]), part, depth - 1, device) for _ in range(shape[dim])]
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
