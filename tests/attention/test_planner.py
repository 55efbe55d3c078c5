"""Schedules that the GPU makes for itself: their tables against the dense mask, and attention under them."""

import collections
import itertools
import random

import pytest
import torch

from sparsa import masks
from sparsa.masks.blocks import unread_layout
from sparsa.support.lowering import plans_on_device
from sparsa.support.rules import Band, Sequences, all_of
from sparsa.support.support import Support
from sparsa.support.tiles import FULL, SPANS
from tests.attention.checking import check, check_counts

pytest.importorskip("triton")
from sparsa.kernels.attention.triton import planner, schedule
from sparsa.kernels.attention.triton.walk import EVALUATED

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
CASES = 40 if DEVICE.type == "cuda" else 6


def _tiles_of(walk, words, first, count, side):
    """An item's (column, kind) pairs. The kind is None where the attention kernel works it out."""
    if walk.tiles_at is None:
        return [(column, None) for column in range(first, first + count)]
    listed = words[walk.tiles_at + first :][:count].tolist()
    return [(word & (1 << walk.column_bits) - 1, word >> walk.column_bits) for word in listed]


def _bitmap(walk, words, kind, height, width):
    size = height * -(-width // 32)
    bits = words[walk.bitmaps_at + kind * size :][:size].view(height, -1, 1) >> torch.arange(32) & 1
    return bits.flatten(1)[:, :width].bool()


def check_table(support, height, width, transposed, repeats=2, processors=8):
    """Every tile with an entry is in one item, the kinds are right, and long rows are split and come first.

    Returns the items, and the kinds that were listed.
    """
    entries, kinds = support.entries, set()
    demand = schedule.Demand(transposed, height, width, 1, processors, 3, entries, repeats, 1, 1, (entries, 1), 1 << 23)
    walk = planner.device_schedule(support.to(DEVICE), demand, DEVICE).walk
    words, dense = walk.table.cpu(), (support.mT if transposed else support).to_dense(torch.device("cpu"))
    dense = dense.view(entries, walk.rows, walk.columns)
    dense = torch.nn.functional.pad(dense, (0, width + -walk.columns % width))
    count, section, split_count = words[:3].tolist()
    assert count <= walk.items and split_count <= walk.split_rows and repeats % section == 0
    items, found = words[schedule.HEADER :][: 4 * count].view(-1, 4).tolist(), collections.defaultdict(list)
    for tile_row, first, tiles, slot in items:
        assert tiles > 0
        found[tile_row].append((slot, _tiles_of(walk, words, first, tiles, width)))
    assert sorted(found) == list(range(entries * walk.tile_rows))
    split_rows = words[walk.split_rows_at :][: 4 * split_count].view(-1, 4)[:, :3].tolist()
    assert {row: list(range(first, first + parts)) for row, first, parts in split_rows} == {
        row: [slot for slot, _ in parts] for row, parts in found.items() if len(parts) > 1
    }
    slots = sorted(item[3] for item in items if item[3] != -1)
    assert slots == list(range(len(slots))) and len(slots) <= walk.slots
    for tile_row, parts in found.items():
        strip = dense[tile_row // walk.tile_rows, tile_row % walk.tile_rows * height :][:height].unflatten(
            1, (-1, width)
        )
        needed, tiles = strip.any(2).any(0).nonzero()[:, 0].tolist(), [tile for _, part in parts for tile in part]
        columns = [column for column, _ in tiles]
        if walk.tiles_at is None and needed:
            needed = list(range(needed[0], needed[-1] + 1))
        assert columns == (needed or [strip.shape[1] - 1])
        for column, kind in tiles:
            kinds.add(kind)
            i = tile_row % walk.tile_rows * height + torch.arange(len(strip))[:, None]
            j = column * width + torch.arange(width)
            in_band = (walk.band_lo <= j - i) & (j - i <= walk.band_hi) & (j < walk.columns)
            assert kind != FULL or strip[:, column].all()
            assert kind is None or (kind in (FULL, SPANS)) == torch.equal(strip[:, column], in_band)
            if kind is not None and kind >= 0:
                assert torch.equal(_bitmap(walk, words, kind, height, width)[: len(strip)], strip[:, column])
    for before, after in itertools.pairwise(items):
        assert after[2] <= 2 * before[2] + 2 or after[0] // walk.tile_rows > before[0] // walk.tile_rows
    return items, kinds


def _random_sequences(draw, rows, columns, entries):
    """Some offsets lie outside the shape, and some sequences are empty on one side."""
    count = draw.randint(1, 5)
    offsets = [
        torch.tensor([sorted(draw.randint(-9, size + 9) for _ in range(count + 1)) for _ in range(entries)])
        for size in (rows, columns)
    ]
    window = draw.choice([(), (-(2**30), 0), (-draw.randint(0, 60), draw.randint(0, 20))])
    band = draw.choice([Band(-rows, columns), Band(-draw.randint(0, rows), draw.randint(-5, columns))])
    return Support((entries, 1, rows, columns), all_of([band, Sequences(*offsets, *window)]))


def test_tables_of_random_sequences():
    draw = random.Random(0)
    for case in range(CASES):
        rows, columns = draw.choice([(draw.randint(1, 300), draw.randint(1, 300)), (40, 3000)])
        support = _random_sequences(draw, rows, columns, 1 + case % 3)
        check_table(support, 32, 16, transposed=case % 2 == 1, repeats=draw.choice([1, 2, 6]))


def test_long_rows_are_split_evenly():
    support = masks.documents([[16, 16, 16], [1, 1, 46]], kv_lengths=[[4000, 50, 50], [10, 10, 4080]])._support
    lengths = [tiles for _, _, tiles, slot in check_table(support, 16, 32, False, repeats=1)[0] if slot >= 0]
    assert len(lengths) > 16 and max(lengths) < 2 * min(lengths)


def test_attention_under_random_sequences(every_setup):
    draw, longest = random.Random(1), every_setup.size(150, gpu=3000)
    for case in range(every_setup.size(3, gpu=20)):
        rows, columns = (draw.randint(17, longest), draw.randint(1, longest)) if case else (20, 8 * longest)
        mask = masks.Mask._of(_random_sequences(draw, rows, columns, 1 + case % 2), every_setup.device)
        inputs = every_setup.inputs(rows, columns, batch=2, heads=2, key_heads=1 + case % 2)
        check_counts(*inputs, mask)
        check(*inputs, mask)


def _ids(*shape):
    """Sorted runs, one of which is padding, and a few strays."""
    ids = torch.randint(-1, 3, shape).sort().values
    return ids.masked_fill(torch.rand(shape) < 0.01, 1).to(DEVICE)


def _ranges(lead, rows, columns, count):
    starts = (torch.arange(rows)[:, None] + torch.randint(-rows, columns, (*lead, 1, count))).to(DEVICE)
    return masks.ranges(starts, starts + 80 // count, columns)


def _function(rows, columns):
    """Float terms with a NaN, a lookup of both indices, and a value for each entry."""
    places, reach = torch.arange(columns, device=DEVICE) / 3, torch.tensor([4.5, 20], device=DEVICE)
    table = (torch.rand(rows // 16 + 1, 7) < 0.2).to(DEVICE)
    places[50] = torch.nan
    return masks.from_function(
        lambda b, h, i, j: ((places[i] - places[j]).abs() < reach[h]) | (table[i // 16, (i - j) % 7] & (j < 20)),
        (2, rows, columns),
    )


def _layout(rows, columns):
    layout = (torch.rand(2, -(-rows // 64), -(-columns // 64)) < 0.5).to(DEVICE)
    return masks.Mask._of(unread_layout(layout, 64, (rows, columns)), DEVICE)


def _combination(rows, columns):
    lengths = torch.tensor([[20, 0, 30], [5, 99, 9]], device=DEVICE)
    packed = masks.documents(lengths, True, q_len=rows, kv_len=columns, check=False)
    lines = masks.vertical_slash(rows, [3, 40], [0, 9], kv_len=columns)
    return ((packed & ~lines) | _layout(rows, columns).unsqueeze(1)) & masks.dilated(
        rows, 60, 9, step=2, kv_len=columns
    )


def _window_with_sinks(rows, columns):
    return masks.sliding_window(rows, 40, kv_len=columns) | masks.global_tokens(rows, range(4), kv_len=columns)


PREDICATES = {
    "segments": lambda m, n: masks.segments(_ids(2, m), kv_ids=_ids(2, n), causal=True),
    "ranges": lambda m, n: _ranges((2,), m, n, 2),
    "searched ranges": lambda m, n: _ranges((), m, n, 17),
    "function": _function,
    "layout": _layout,
    "bitmaps": lambda m, n: masks.segments(_ids(m), kv_ids=_ids(n)) & masks.from_dense(torch.rand(m, n) < 0.99),
    "combination": _combination,
    "decoding": lambda m, n: _window_with_sinks(3, 9 * n),
}


@pytest.mark.parametrize("name", PREDICATES)
def test_tables_of_predicates(name):
    for rows, columns in [(40, 70), (999, 1500)][: 1 + (DEVICE.type == "cuda")]:
        support = PREDICATES[name](rows, columns)._support
        assert plans_on_device(support)
        check_table(support, 32, 16, False)
        check_table(support, 64, 64, True)


def test_tables_of_rows_that_are_long_empty_or_out_of_bitmaps(monkeypatch):
    """More tiles than the planner bounds at once."""
    monkeypatch.setattr(planner, "_BITMAP_WORDS", 0)
    ids, kv_ids = torch.tensor([0] * 32 + [-1] * 32 + [1] * 9), torch.zeros(300 * 32 - 5, dtype=torch.int64)
    kv_ids[100::1900] = 1
    support = masks.segments(ids[None], kv_ids=kv_ids[None], device=DEVICE)._support
    items, kinds = check_table(support, 32, 32, False)
    assert {FULL, SPANS, EVALUATED.value, 3} <= kinds and any(slot >= 0 for *_, slot in items)


def test_scattered_blocks_of_a_head_that_overflows_the_cache_run_by_exact_length(every_setup, monkeypatch):
    monkeypatch.setattr(planner, "_OVERFLOWING_BYTES", 0)
    for repeats, processors in (2, 1), (1, 8):  # Only the second splits rows, and has room for more splits.
        items, _ = check_table(_layout(200, 2000)._support, 64, 64, False, repeats, processors)
        order = [(row // 4, -tiles) for row, _, tiles, _ in items]
        assert order == sorted(order) and any(slot >= 0 for *_, slot in items) == (repeats == 1)
    check(*every_setup.inputs(70, 200), _layout(70, 200))


@pytest.mark.parametrize("bitmaps", [0, 4])
def test_attention_under_a_function(every_setup, monkeypatch, bitmaps):
    """Partial tiles get their entries from bitmaps while those last, and then from the expression."""
    monkeypatch.setattr(planner, "_BITMAP_WORDS", 0)
    monkeypatch.setattr(planner, "_FEWEST_BITMAPS", bitmaps)
    rows, columns = every_setup.size((70, 100), interpreted=(40, 60), gpu=(999, 1500))
    mask, inputs = _function(rows, columns), every_setup.inputs(rows, columns)
    check_counts(*inputs, mask)
    check(*inputs, mask)


def test_decoding_with_a_window_and_sinks(every_setup):
    for rows, columns in (1, 3), (1, 300), (4, every_setup.size(301, gpu=9000)):
        mask, inputs = _window_with_sinks(rows, columns + 1), every_setup.inputs(rows, columns + 1, key_heads=1)
        check_counts(*inputs, mask)
    check(*inputs, mask)


def test_one_query_under_a_window_and_sinks_needs_no_table(every_setup, plans_made):
    """The window may overlap the sinks, touch them, or lie far from them."""
    for columns, window in (
        (5, 9),
        (45, 40),
        (46, 40),
        (every_setup.size(200, gpu=9000), every_setup.size(70, gpu=3000)),
    ):
        mask = masks.global_tokens(1, range(4), kv_len=columns) | masks.sliding_window(1, window, kv_len=columns)
        inputs = every_setup.inputs(1, columns, heads=4, key_heads=2)
        check_counts(*inputs, mask)
    assert not any(step.name.startswith("attn_plan") for plan in plans_made for step in plan.steps)
    check(*inputs, mask, dropout_p=0.3)
