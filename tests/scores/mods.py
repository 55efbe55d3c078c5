"""Score functions for tests, each made from tensors that are learned, and the check of one against dense float64."""

import math

import torch
import torch.nn.functional as F

from tests.attention.checking import check

BATCH, HEADS, KEY_HEADS = 2, 4, 2


def _buckets(distance):
    far = 4 + (torch.log(distance.abs().float().clamp(min=1) / 4.1) / math.log(5.3) * 4).long()
    return torch.where(distance.abs() < 4, distance.abs(), far.clamp(max=7)) + 8 * (distance > 0)


def _sides(gate, temperature, shift):
    """A term of the keys, one of the queries, one of the heads, and a tensor that is read twice."""
    return lambda s, b, h, i, j: (
        s * temperature[h].exp() * (1 + 0.1 * shift[b, i]) - gate[h // 2, j] + F.logsigmoid(gate[0, j]) + 0.01 * (j - i)
    )


def _tables(near, far, dense):
    """By a bucket, by a distance that counts from the end, and by both positions."""
    return lambda s, b, h, i, j: s + near[_buckets(j - i), h] + far[(i - j) // 3] * dense[b, i, j]


def _curved(power):
    """Its derivatives are NaN or infinite at some places that a causal mask hides."""
    return lambda s, b, h, i, j: (
        torch.log(F.gelu(s) + 1) + torch.tanh(s / 3) * torch.sqrt(i - j + 40.5) * power + (s.detach() * 0.1).sin()
    )


# For each, the function's maker and the shapes of its tensors, given the lengths.
MODS = {
    "positions": (
        lambda: lambda s, b, h, i, j: s * (1 + h / 16) - 0.01 * (i - j) + (b + i) % 3 * (j % 2),
        lambda *_: [],
    ),
    "sides": (_sides, lambda rows, columns: [(KEY_HEADS, columns), (HEADS,), (BATCH, rows + 3)]),
    "tables": (_tables, lambda rows, columns: [(16, HEADS), (rows + columns,), (BATCH, rows, columns)]),
    "curved": (_curved, lambda *_: [()]),
}


def check_mod(setup, name, q_len, kv_len, mask=None, **options):
    make, shapes = MODS[name]
    captured = [torch.randn(shape).to(setup.device) * 0.3 for shape in shapes(q_len, kv_len)]
    inputs = setup.inputs(q_len, kv_len, batch=BATCH, heads=HEADS, key_heads=KEY_HEADS)
    return check(*inputs, mask, score_mod=(make, captured), **options)
