"""Random supports, each beside the dense tensor that defines it."""

import numpy as np
import torch

from sparsa.pattern import Pattern
from sparsa.support.rules import Axis, Box, Lines
from sparsa.support.support import Support


def grid(rows, columns):
    return torch.arange(rows)[:, None], torch.arange(columns)[None, :]


def split(rng, total, count):
    return np.diff([0, *sorted(rng.randint(0, total) for _ in range(count - 1)), total]).tolist()


def dense_documents(lengths, kv_lengths, causal):
    blocks = [torch.ones(q, k, dtype=torch.bool) for q, k in zip(lengths, kv_lengths, strict=True)]
    return torch.block_diag(*(block.tril(block.shape[1] - block.shape[0]) if causal else block for block in blocks))


def band(rng, rows, columns, lead):
    i, j = grid(rows, columns)
    lo, step = rng.randint(-rows - 3, columns // 2), rng.choice([1, 1, 1, 2, 7, 40])
    hi = lo + rng.randint(-2, rows + columns)
    return Support.of_band(rows, columns, lo, hi, step), (lo <= j - i) & (j - i <= hi) & ((j - i - lo) % step == 0)


def documents(rng, rows, columns, lead):
    lengths, causal = split(rng, rows, rng.randint(1, 6)), rng.random() < 0.5
    kv_lengths = lengths if rows == columns and rng.random() < 0.7 else split(rng, columns, len(lengths))
    return Support.of_documents(lengths, kv_lengths, causal), dense_documents(lengths, kv_lengths, causal)


def box(rng, rows, columns, lead):
    i, j = grid(rows, columns)
    ends = [[rng.randint(0, size) for size in (rows // 3, rows, columns // 3, columns)] for _ in np.ndindex(lead)]
    dense = torch.stack([(a <= i) & (i < b) & (c <= j) & (j < d) for a, b, c, d in ends])
    return Support((*lead, rows, columns), Box(np.array(ends))), dense.view(*lead, rows, columns)


def lines(rng, rows, columns, lead):
    i, j = grid(rows, columns)
    direction, count, spacing = rng.randrange(3), rng.randint(1, 50), rng.choice([1, 1, 3])
    place = (i + 0 * j, j + 0 * i, j - i)[direction]
    lowest, highest = -rows if direction == Lines.DIAGONALS else 0, max(rows, columns)
    starts = np.array([[rng.randint(lowest, highest)] for _ in np.ndindex(lead)])
    indices = np.minimum(starts + np.arange(count) * spacing, highest)
    dense = torch.stack([torch.isin(place, torch.from_numpy(row)) for row in indices])
    return Support((*lead, rows, columns), Lines(indices, direction)), dense.view(*lead, rows, columns)


def axis(rng, rows, columns, lead):
    i, j = grid(rows, columns)
    size = rng.randint(1, min(max(rows, columns), 12))
    stride = rng.choice([1, max(rows, columns) // size, rng.randint(1, max(rows, columns) // size)])
    starts, stops = np.sort(np.sort([[rng.randint(0, size) for _ in range(size)] for _ in range(2)]), axis=0)
    a, b = i // stride % size, j // stride % size
    dense = (torch.from_numpy(starts)[a] <= b) & (b < torch.from_numpy(stops)[a])
    return Support((rows, columns), Axis(stride, starts, stops)), dense


def explicit(rng, rows, columns, lead):
    generator, size = torch.Generator().manual_seed(rng.getrandbits(32)), rng.choice([1, 4, 16, 64])
    layout = torch.rand(*lead, -(-rows // size), -(-columns // size), generator=generator) < 0.6
    dense = layout.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :rows, :columns]
    if rng.random() < 0.5:
        dense = dense & (torch.rand(dense.shape, generator=generator) < rng.choice([0.01, 0.999]))
    return Support.of(Pattern._from_dense(dense, size)), dense


def random_support(rng, rows, columns, depth):
    if depth == 0:
        family = rng.choice([band, band, documents, documents, box, lines, axis, explicit])
        return family(rng, rows, columns, rng.choice([(), (), (2, 1), (3,), (2, 3)]))
    operation = rng.choice("&&&||~T")
    if operation == "T":
        support, dense = random_support(rng, columns, rows, depth - 1)
        return support.mT, dense.mT
    support, dense = random_support(rng, rows, columns, depth - 1)
    if operation == "~":
        return ~support, ~dense
    other, other_dense = random_support(rng, rows, columns, rng.randrange(depth))
    return (support & other, dense & other_dense) if operation == "&" else (support | other, dense | other_dense)


def random_case(rng):
    rows = rng.choice([1, 64, 128, rng.randint(2, 200), rng.randint(2, 200)])
    return random_support(rng, rows, rng.choice([rows, rows, 1, rng.randint(2, 200)]), rng.choice([0, 1, 1, 2, 2, 3]))
