"""`documents` and `padding` with batches of lengths, and with lengths that the host does not read."""

import pickle
import random

import pytest
import torch

from sparsa import masks
from sparsa.support.lowering import lowered, plans_on_device
from sparsa.support.rules import Sequences
from tests.attention.checking import Setup, check
from tests.masks.checks import assert_lowered, assert_mask


def dense_documents(lengths, kv_lengths, causal, q_len, kv_len):
    dense, top, left = torch.zeros(q_len, kv_len, dtype=torch.bool), 0, 0
    for rows, columns in zip(lengths, kv_lengths, strict=True):
        block = dense[top : top + max(rows, 0), left : left + max(columns, 0)]
        block[:] = torch.ones_like(block).tril(block.shape[1] - block.shape[0]) if causal else True
        top, left = top + block.shape[0], left + block.shape[1]
    return dense


@pytest.mark.parametrize("seed", range(12))
def test_unread_lengths_are_clamped(device, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.int64, torch.int32, torch.int16])
    choices = [0, 1, 7, 33, 64, 70, -5, torch.iinfo(dtype).max, torch.iinfo(dtype).min]
    lengths, kv_lengths = ([rng.choices(choices, k=5) for _ in range(3)] for _ in range(2))
    causal, q_len, kv_len = seed % 2 == 0, 150, 150 if seed % 3 == 0 else 131
    given = [torch.tensor(x, dtype=dtype, device=device).mT.contiguous().mT for x in (lengths, kv_lengths)]
    if seed < 6:
        kv_lengths, given[1] = lengths, None
    expected = torch.stack([dense_documents(*x, causal, q_len, kv_len) for x in zip(lengths, kv_lengths, strict=True)])
    options = {"q_len": q_len, "kv_len": kv_len, "check": False}
    mask = masks.documents(given[0], causal, given[1], **options)
    one = masks.documents(given[0][1], causal, given[1] if given[1] is None else given[1][1], **options)
    given[0].zero_()
    assert_mask(mask, expected[:, None])
    assert_mask(one, expected[1])
    assert_mask(~mask[[2, 0]].mT, ~expected[[2, 0], None].mT)
    assert_mask(pickle.loads(pickle.dumps(mask)), expected[:, None])
    assert_lowered(mask | masks.sliding_window(q_len, 3, kv_len=kv_len))
    assert_lowered(~one.mT)


def test_each_item_has_its_own_documents(device):
    lengths, kv_lengths = [[30, 40], [70], [1, 0, 69]], [[50, 0], [50], [9, 1, 40]]
    expected = torch.stack([dense_documents(*x, True, 70, 50) for x in zip(lengths, kv_lengths, strict=True)])[:, None]
    assert_mask(masks.documents(lengths, True, kv_lengths, device=device), expected)
    assert_mask(masks.documents(lengths, True, kv_lengths, q_len=70, kv_len=50, check=False, device=device), expected)
    table = torch.tensor([[30, 40], [70, 0]], device=device)
    expected = torch.stack([dense_documents(x, x, False, 70, 70) for x in table.tolist()])
    assert_mask(masks.documents(table), expected[:, None])
    assert masks.documents(table[:0], q_len=70).shape == (0, 1, 70, 70)


@pytest.mark.parametrize("kv_len", [70, 90, 0])
def test_unread_padding_is_clamped(device, kv_len):
    lengths = torch.tensor([0, 9, 70, 9, -3, 9, 2**40, 9, 33], device=device)[::2]
    expected = (torch.arange(kv_len) < lengths.cpu()[:, None, None, None]).expand(-1, 1, 70, -1)
    mask, listed = (masks.padding(x, 70, kv_len=kv_len, check=False) for x in (lengths, lengths.tolist()))
    lengths.zero_()
    assert_mask(mask, expected)
    assert_mask(listed, expected)


@pytest.mark.parametrize(
    ("error", "text", "build"),
    [
        (ValueError, "give q_len", lambda: masks.documents([3], check=False)),
        (ValueError, "give q_len, and kv_len", lambda: masks.documents([3], False, [4], q_len=3, check=False)),
        (ValueError, r"one total, got \[7, 8\]", lambda: masks.documents([[3, 4], [8]])),
        (ValueError, r"kv_lengths has \[1, 2\]", lambda: masks.documents([[3, 4], [7]], False, [[7], [3, 4]])),
        (ValueError, "got -1", lambda: masks.documents([[8, -1], [7]])),
        (ValueError, "q_len is 8", lambda: masks.documents([[3, 4], [7]], q_len=8)),
        (ValueError, "1 or 2 dimensions", lambda: masks.documents(torch.ones(1, 1, 1).long(), q_len=1, check=False)),
        (TypeError, "integers", lambda: masks.documents(torch.ones(2), q_len=2, check=False)),
        (TypeError, "integers", lambda: masks.padding(torch.ones(2).bool(), 2, check=False)),
        (TypeError, "check must be", lambda: masks.padding([1], 2, check=None)),
    ],
)  # fmt: skip
def test_bad_lengths_are_refused(error, text, build):
    with pytest.raises(error, match=text):
        build()


def test_attention_over_unread_documents(target):
    lengths = torch.tensor([[20, 0, 30], [5, 70, 9]], device=target.device)
    check(
        *Setup(target, target.dtypes[0], 64).inputs(70, batch=2), masks.documents(lengths, True, q_len=70, check=False)
    )


def test_host_descriptions_become_sequences(device):
    packed = masks.documents([30, 0, 40], True, [9, 20, 50])
    for mask in packed, packed.mT, masks.padding([0, 9, 70], 70), masks.documents([30, 40]) & masks.causal(70):
        assert plans_on_device(mask._support)
        (lo, hi), sequences, predicate, boxes = lowered(mask._support, mask.to(device).device)
        sequences = sequences or Sequences(boxes[:, :2].contiguous(), boxes[:, 2:].contiguous())
        assert predicate is None and sequences.row_offsets.device.type == device.type
        dense = type(mask._support)(mask.shape, sequences).to_dense(torch.device("cpu"))
        assert torch.equal(dense.triu(lo).tril(hi), mask.to_dense())
    assert not plans_on_device(masks.causal(70)._support)
