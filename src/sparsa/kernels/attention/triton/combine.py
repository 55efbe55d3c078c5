"""Combining the splits of rows that the schedule cut, as in split-KV decoding.

Scratch memory is float32 `(slots, lanes, padded head size + 4)`: a split's result, then its `lse` and remainder.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.arguments import Tokens, store_rows, zero_rows
from sparsa.kernels.attention.triton.config import HeadShape
from sparsa.kernels.attention.triton.schedule import Schedule, Walk
from sparsa.kernels.attention.triton.scores import LOG2_E, softmax_result
from sparsa.kernels.attention.triton.walk import HIDDEN, Item, place, row_of_rank
from sparsa.runtime.env import card_of
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.symbols import smaller

SPLITS_AT_ONCE = tl.constexpr(16)


def scratch_for(schedule: Schedule, lanes: int, shape: HeadShape, placeholder: Tensor) -> Tensor:
    """`placeholder`, an aligned float32 tensor that is then never touched, stands in when no row is split."""
    if schedule.slots == 0:
        return placeholder
    return placeholder.new_empty((schedule.slots, lanes, shape.padded + 4), dtype=torch.float32)


@triton.jit
def store_split_lse(
    scratch: tl.tensor, lanes: tl.tensor, lse: tl.tensor, remainder: tl.tensor, PADDED: tl.constexpr
) -> None:
    tl.store(scratch + lanes * (PADDED + 4) + PADDED, lse)
    tl.store(scratch + lanes * (PADDED + 4) + PADDED + 1, remainder)


@triton.jit
def store_result(
    out: Tokens,
    scratch: tl.tensor,
    item: Item,
    head: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    result: tl.tensor,
    H: tl.constexpr,
) -> None:
    if item.slot < 0:
        store_rows(out, item.batch, head, rows, inside, result, H)
    else:
        lanes = item.slot.to(tl.int64) * rows.shape[0] + tl.arange(0, rows.shape[0])
        tl.store(scratch + lanes[:, None] * (H.padded + 4) + tl.arange(0, H.padded)[None, :], result, inside[:, None])


@triton.jit
def _combine_row(
    number: tl.tensor,
    lane: tl.tensor,
    split_rows: tl.tensor,
    out: Tokens,
    scratch: tl.tensor,
    lse: tl.tensor,
    remainders: tl.tensor,
    sinks: tl.tensor,
    walk: Walk,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    H: tl.constexpr,
) -> None:
    repeat, rank = number // split_rows, number % split_rows
    if walk.table is not None:
        fields = walk.table + walk.split_rows_at + rank * 4
        tile_row, first, splits = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    else:
        tile_row, first, splits = row_of_rank(walk, rank), rank * walk.splits, walk.splits
    batch, head, _, row = place(walk, tile_row, repeat)
    first, rows = repeat * walk.slots.to(tl.int64) + first, walk.rows
    if PACKED:
        head, row, inside = head + lane // rows, lane % rows, lane < rows * walk.packed_heads
    else:
        row = row * LANES + lane
        inside = row < rows
    if inside:
        features, result = tl.arange(0, H.padded)[None, :], zero_rows(1, H.padded)
        row_max, row_sum = tl.full([1], HIDDEN, tl.float32), tl.zeros([1], tl.float32)
        for start in range(0, splits, SPLITS_AT_ONCE):
            split = start + tl.arange(0, SPLITS_AT_ONCE)
            starts = scratch + ((first + split) * LANES + lane) * (H.padded + 4)
            parts = tl.load(starts[:, None] + features, (split < splits)[:, None], 0.0)
            if lse is not None:
                split_lse = tl.load(starts + H.padded, split < splits, HIDDEN)
                split_remainder = tl.load(starts + H.padded + 1, split < splits, 0.0)
                highest = tl.maximum(row_max, tl.max(split_lse, 0))
                origin = tl.where(highest == HIDDEN, 0.0, highest)
                weights = tl.exp2(((split_lse - origin) + split_remainder) * LOG2_E)
                decay = tl.exp2((row_max - origin) * LOG2_E)
                row_max, row_sum = highest, row_sum * decay + tl.sum(weights, 0)
                result, parts = result * decay[:, None], parts * weights[:, None]
            result += tl.sum(parts, 0, keep_dims=True)
        row_as_vector = row + tl.arange(0, 1)
        if lse is not None:
            factor, row_lse, remainder = softmax_result(row_max, row_sum, sinks, head, inside, False)
            heads = walk.mask_heads.to(tl.int64) * walk.heads_per_entry * walk.packed_heads
            tl.store(lse + (batch * heads + head) * rows + row_as_vector, row_lse)
            tl.store(remainders + (batch * heads + head) * rows + row_as_vector, remainder)
            result *= factor[:, None]
        if not PACKED:
            head //= walk.packed_heads
        store_rows(out, batch, head, row_as_vector, row_as_vector < rows, result, H)


@triton.jit(do_not_specialize_on_alignment=["lse", "remainders", "sinks"])
def attn_combine(
    out: Tokens,
    scratch: tl.tensor,
    lse: tl.tensor,
    remainders: tl.tensor,
    sinks: tl.tensor,
    walk: Walk,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """Combines each row's splits: by their `lse` if that is given, else as a sum."""
    split_rows = walk.split_rows if walk.counted is None else tl.load(walk.table + 2)
    for row in range(tl.program_id(0), split_rows * (walk.programs // walk.items) * LANES, tl.num_programs(0)):
        _combine_row(
            row // LANES, row % LANES, split_rows, out, scratch, lse, remainders, sinks, walk, LANES, PACKED, H
        )


def combine(
    schedule: Schedule,
    scratch: Tensor,
    out: Tokens,
    shape: HeadShape,
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
    packed: bool = False,
) -> None:
    """Writes the split rows of `out`, and of `lse` if given."""
    if schedule.slots != 0:
        lanes, planes = scratch.shape[1], (None, None) if lse is None else (lse[0], lse[1])
        arguments = out, scratch, *planes, sinks, schedule.walk._replace(masking=None), lanes, packed, shape
        programs = schedule.split_rows * lanes
        if schedule.walk.counted is not None:  # Most often no row is split, and each idle program costs time.
            programs = smaller(programs, 16 * card_of(scratch.device).processors)
        launch(attn_combine, programs, *arguments, num_warps=1 + (shape.padded > 64))
