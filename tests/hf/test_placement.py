import random

import pytest
import torch

from sparsa import masks
from sparsa.hf.placement import Piece, placed


def random_mask(rng, q_len, kv_len, family):
    if family == "dense":
        return masks.from_dense(torch.rand(2, q_len, kv_len) < 0.3)
    if family == "dilated":
        return masks.dilated(q_len, 12, 6, step=3, kv_len=kv_len)
    band = masks.sliding_window(q_len, kv_len // 3 if family == "growing" else 20, 4, kv_len=kv_len)
    if family == "sinks":
        return band | masks.global_tokens(q_len, range(min(3, kv_len)), kv_len=kv_len)
    return band


@pytest.mark.parametrize("family", ["dense", "dilated", "growing", "window", "sinks"])
@pytest.mark.parametrize("seed", range(8))
def test_placed_masks_agree_with_dense_ones(family, seed):
    rng, batch, history = random.Random(seed), 3, 90
    q_len, kv_len = rng.choice([1, 40, history]), rng.choice([45, history])
    pieces, expected = [], torch.zeros(batch, 2, q_len, history, dtype=torch.bool)
    covered = torch.zeros_like(expected)
    for row in range(batch):
        start = rng.randrange(history)
        top = max(0, start - (history - q_len))
        mask = random_mask(rng, q_len - top, history - start, family)
        pieces.append(Piece(row, top, start - (history - kv_len), mask._support))
        expected[row, :, top:, start:], covered[row, :, top:, start:] = mask.to_dense(), True
    expected, covered = expected[..., -kv_len:], covered[..., -kv_len:]
    for exact in True, False:
        actual = placed(pieces, batch, q_len, kv_len, exact).pattern().to_dense().expand_as(expected)
        assert torch.equal(actual if exact else actual & covered, expected)
