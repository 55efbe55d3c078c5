"""Joining the pieces of rows that the schedule cut.

Scratch memory is float32 `(slots, lanes, padded head size + 4)`: a piece's result, then its `lse`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.gpu.arguments import Tokens, large, small, store_rows, zero_rows
from sparsa.kernels.attention.gpu.config import HeadShape
from sparsa.kernels.attention.gpu.schedule import Schedule, Walk
from sparsa.kernels.attention.gpu.scores import LOG2_E, softmax_result
from sparsa.kernels.attention.gpu.walk import HIDDEN, Item, place
from sparsa.runtime.launch import launch_known

PIECES_AT_ONCE = tl.constexpr(16)


def scratch_for(schedule: Schedule, lanes: int, shape: HeadShape, placeholder: Tensor) -> Tensor:
    """`placeholder`, an aligned float32 tensor that is then never touched, stands in when no row is cut."""
    if schedule.slots == 0:
        return placeholder
    return torch.empty((schedule.slots, lanes, shape.padded + 4), dtype=torch.float32, device=placeholder.device)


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
def _merge(
    out: Tokens,
    scratch: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    walk: Walk,
    LANES: tl.constexpr,
    PACKED: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """One program joins one row: by their `lse` if that is given, else as a sum."""
    number, lane = tl.program_id(0) // LANES, tl.program_id(0) % LANES
    repeat, fields = number // small(walk.merges), walk.table + large(walk.merges_at) + number % small(walk.merges) * 4
    batch, head, _, row = place(walk, tl.load(fields), repeat)
    first, pieces, rows = repeat * large(walk.slots) + tl.load(fields + 1), tl.load(fields + 2), small(walk.rows)
    if PACKED:
        head, row, inside = head + lane // rows, lane % rows, lane < rows * small(walk.members)
    else:
        row = row * LANES + lane
        inside = row < rows
    if inside:
        features = tl.arange(0, H.padded)[None, :]
        peak, total, result = (
            tl.full([1], HIDDEN, tl.float32),
            tl.zeros([1], tl.float32),
            zero_rows(1, H.padded),
        )
        for start in range(0, pieces, PIECES_AT_ONCE):
            piece = start + tl.arange(0, PIECES_AT_ONCE)
            starts = scratch + ((first + piece) * LANES + lane) * (H.padded + 4)
            parts = tl.load(starts[:, None] + features, (piece < pieces)[:, None], 0.0)
            if lse is not None:
                logarithms = tl.load(starts + H.padded, piece < pieces, HIDDEN)
                highest = tl.maximum(peak, tl.max(logarithms, 0))
                origin = tl.where(highest == HIDDEN, 0.0, highest)
                weights, decay = tl.exp2((logarithms - origin) * LOG2_E), tl.exp2((peak - origin) * LOG2_E)
                peak, total = highest, total * decay + tl.sum(weights, 0)
                result, parts = result * decay[:, None], parts * weights[:, None]
            result += tl.sum(parts, 0, keep_dims=True)
        row_as_vector = row + tl.arange(0, 1)
        if lse is not None:
            factor, logarithm = softmax_result(peak, total, sinks, head, inside, False)
            heads = large(walk.mask_heads) * large(walk.heads_per_entry) * large(walk.members)
            tl.store(lse + (batch * heads + head) * rows + row_as_vector, logarithm)
            result *= factor[:, None]
        if not PACKED:
            head //= small(walk.members)
        store_rows(out, batch, head, row_as_vector, row_as_vector < rows, result, H)


def merge(
    schedule: Schedule,
    scratch: Tensor,
    out: Tokens,
    shape: HeadShape,
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
    packed: bool = False,
) -> None:
    """Writes the cut rows of `out`, and of `lse` if given."""
    if schedule.merges:
        lanes = scratch.shape[1]
        pointers = [None if x is None else x.data_ptr() % 16 == 0 for x in (out.base, lse, sinks)]
        key = out.base.dtype, shape, lanes, packed, *pointers
        arguments = out, scratch, lse, sinks, schedule.walk, lanes, packed, shape
        launch_known(
            _merge, key, scratch.device, schedule.merges * lanes, *arguments, num_warps=1 + (shape.padded > 64)
        )
