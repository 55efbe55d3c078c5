"""Which entries take part: every kind of mask, at lengths that are no multiple of a tile."""

import random

import pytest
import torch

from sparsa import Pattern, masks
from tests.attention.checking import attend, check, check_counts


def _check_mask(setup, mask, q_len, kv_len, **shape):
    inputs = setup.inputs(q_len, kv_len, **shape)
    check(*inputs, mask, return_lse=True)
    if setup.dtype.itemsize == 2:
        check_counts(*inputs, mask)


def _layout(lead, q_len, kv_len, block_size, density=0.3):
    layout = torch.rand(*lead, -(-q_len // block_size), -(-kv_len // block_size)) < density
    layout[..., -1, -1] = True
    return Pattern.from_layout(layout, block_size, (q_len, kv_len))


FAMILIES = {
    "none": lambda n: None,
    "named causal": lambda n: "causal",
    "causal": masks.causal,
    "narrow window": lambda n: masks.sliding_window(n, 5),
    "two-sided window": lambda n: masks.sliding_window(n, n // 3, n // 5),
    "documents": lambda n: masks.documents([1, n // 2, 0, 7, n - n // 2 - 8]),
    "causal documents in a window": lambda n: (
        masks.documents([n // 4, n - n // 4], causal=True) & masks.sliding_window(n, n // 2)
    ),
    "window or global tokens": lambda n: masks.sliding_window(n, 9, 9) | masks.global_tokens(n, [0, 1, n // 2]),
    "outside a window": lambda n: ~masks.sliding_window(n, n // 4, 3),
    "random entries": lambda n: masks.from_dense(torch.rand(n, n) < 0.3),
    "causal random entries": lambda n: masks.from_dense(torch.rand(n, n) < 0.5) & masks.causal(n),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(every_setup, family):
    length = every_setup.size(301, interpreted=141, gpu=777)
    _check_mask(every_setup, FAMILIES[family](length), length, length, heads=every_setup.size(2, interpreted=1))


@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(1, 1), (2, 3), (17, 15), (64, 64), (128, 256), (129, 127), (33, 300), (260, 70), (257, 1)]
)
def test_lengths(every_setup, q_len, kv_len):
    shape = {"heads": 1} if every_setup.target.interpreted else {"batch": 2, "heads": 3}
    _check_mask(every_setup, masks.causal(q_len, kv_len=kv_len), q_len, kv_len, **shape)


@pytest.mark.parametrize("block_size", [1, 2, 4, 8, 16, 32, 64, 128])
def test_block_sizes(every_setup, block_size):
    q_len, kv_len = every_setup.size((275, 390), interpreted=(70, 135), gpu=(650, 915))
    heads = every_setup.size(2, interpreted=1)
    _check_mask(every_setup, _layout((heads,), q_len, kv_len, block_size), q_len, kv_len, heads=heads)


@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
def test_blocks_under_a_causal_mask(every_setup, block_size):
    length = every_setup.size(384, interpreted=128, gpu=1024)
    blocks = length // block_size
    layout = (torch.rand(blocks, blocks) < 0.2) | torch.eye(blocks, dtype=torch.bool)
    mask = masks.from_layout(layout, block_size) & masks.causal(length)
    _check_mask(every_setup, mask, length, length, heads=every_setup.size(2, interpreted=1))


@pytest.mark.parametrize("lead", [(4,), (2,), (2, 1), (1, 4), (2, 2), (2, 4)], ids=str)
def test_masks_per_item_head_or_key_head(every_setup, lead):
    q_len, kv_len = every_setup.size((150, 200), interpreted=(20, 40))
    mask = masks.from_dense(torch.rand(*lead, q_len, kv_len) < 0.2)
    _check_mask(every_setup, mask, q_len, kv_len, batch=2, heads=4, key_heads=2)


def test_padding(every_setup):
    length = every_setup.size(200, interpreted=70)
    mask = masks.padding([length, 0, 65, 1], length) & masks.causal(length)
    _check_mask(every_setup, mask, length, length, batch=4, heads=every_setup.size(2, interpreted=1))


def test_documents_of_other_lengths_among_the_keys(every_setup):
    mask = masks.documents([150, 150], kv_lengths=[70, 110])
    assert mask.to_dense().sum() == 27_000
    _check_mask(every_setup, mask, 300, 180, heads=1)


def test_one_percent_of_entries(every_setup):
    q_len, kv_len = every_setup.size((1024, 768), interpreted=(160, 128))
    _check_mask(every_setup, masks.from_dense(torch.rand(q_len, kv_len) < 0.01), q_len, kv_len, heads=1)


def test_empty_rows_and_columns_are_exactly_zero(every_setup):
    allowed = torch.zeros(8, 8, dtype=torch.bool)
    allowed[:4, :4] = True
    results = check(*every_setup.inputs(8), masks.from_dense(allowed), return_lse=True)
    assert (results.pop("lse")[:, :, 4:] == -torch.inf).all()
    assert not any(result[:, :, 4:].any() for result in results.values())


def test_whole_tiles_of_empty_rows_and_columns(every_setup):
    layout = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    _check_mask(every_setup, masks.from_layout(layout, 128), 384, 384, heads=every_setup.size(2, interpreted=1))


def test_a_mask_that_keeps_nothing(every_setup):
    results = check(*every_setup.inputs(70, 90), masks.from_dense(torch.zeros(70, 90, dtype=torch.bool)))
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_key_that_no_query_sees_may_hold_anything(every_setup, poison):
    q, k, v = every_setup.inputs(70, heads=1)
    allowed = torch.ones(70, 70, dtype=torch.bool).tril()
    allowed[:, 5] = False
    for mask, key in ((masks.from_dense(allowed), 5), (masks.padding([50], 70), 55)):
        poisoned = k.index_fill(2, torch.tensor([key], device=k.device), poison)
        torch.testing.assert_close(attend(q, poisoned, v, mask), attend(q, k, v, mask))


def test_long_rows_and_columns(every_setup):
    length = every_setup.size(1500, interpreted=330, gpu=6001)
    mask = masks.sliding_window(length, 20, 20) | masks.global_tokens(length, [*range(5), length - 1])
    _check_mask(every_setup, mask, length, length, heads=every_setup.size(1, gpu=2))


def test_many_queries_over_few_keys(every_setup):
    q_len = every_setup.size(5000, interpreted=500, gpu=20_000)
    _check_mask(every_setup, None, q_len, 40, heads=2, key_heads=1)


def test_more_tiles_than_processors(every_setup):
    if every_setup.device.type != "cuda":
        pytest.skip("other tests already give a CPU more tiles than threads")
    _check_mask(
        every_setup, masks.documents([300, 5, 600, 129], causal=True), 1034, 1034, batch=5, heads=9, key_heads=3
    )


@pytest.mark.parametrize("q_len", [1, 3, 16])
@pytest.mark.parametrize("kind", ["causal", "blocks per key head"])
def test_decoding(every_setup, kind, q_len):
    kv_len, batch = every_setup.size((3001, 2), interpreted=(300, 1), gpu=(20_001, 2))
    mask = masks.causal(q_len, kv_len=kv_len) if kind == "causal" else _layout((batch, 2), q_len, kv_len, 128)
    _check_mask(every_setup, mask, q_len, kv_len, batch=batch, heads=every_setup.size(8, interpreted=4), key_heads=2)


@pytest.mark.parametrize("seed", range(8))
def test_random_masks_and_shapes(every_setup, seed):
    if every_setup.target.interpreted and seed >= 2:
        pytest.skip("the interpreter is slow")
    draw = random.Random(seed)
    torch.manual_seed(seed)
    q_len, kv_len = (draw.randint(2, every_setup.size(300, interpreted=80, gpu=900)) for _ in range(2))
    batch, key_heads, group = (draw.randint(1, every_setup.size(3, interpreted=2)) for _ in range(3))
    lead = draw.choice([(), (key_heads,), (batch, 1), (batch, key_heads * group)])
    q_cut, kv_cut = draw.randint(0, q_len), draw.randint(0, kv_len)
    first, second, third = draw.sample(
        [
            masks.causal(q_len, kv_len=kv_len),
            masks.sliding_window(q_len, draw.randint(0, 200), draw.randint(0, 50), kv_len=kv_len),
            masks.dilated(q_len, 150, 30, step=3, kv_len=kv_len),
            masks.documents([q_cut, q_len - q_cut], kv_lengths=[kv_cut, kv_len - kv_cut], causal=draw.random() < 0.5),
            masks.from_dense(_layout(lead, q_len, kv_len, draw.choice([1, 16, 64]), 0.5).to_dense()),
        ],
        3,
    )
    mask = first & second | third if draw.random() < 0.5 else (first | second) & third
    _check_mask(every_setup, mask, q_len, kv_len, batch=batch, heads=key_heads * group, key_heads=key_heads)
