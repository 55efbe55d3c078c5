"""The portable forward kernel."""

import triton
import triton.language as tl

from sparsa.kernels.attention.triton.addends import Spot
from sparsa.kernels.attention.triton.arguments import Tokens, load_rows, zero_rows
from sparsa.kernels.attention.triton.combine import store_result, store_split_lse
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import (
    activate,
    drop,
    head_state,
    score,
    score_terms,
    softmax_result,
    softmax_step,
)
from sparsa.kernels.attention.triton.walk import (
    HIDDEN,
    full_columns,
    hide,
    item_of,
    item_rows,
    row_bounds,
    step_columns,
    ticket_count,
)


@triton.jit
def search_groups(
    top: tl.tensor, rows: tl.tensor, corner: tl.tensor, columns: tl.tensor, F: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns, each reduced to one value where they all lie in one block of a sparse bias."""
    row_group, column_group = rows[:, None], columns[None, :]
    if F.bias_block >= C.height:
        row_group = top
    if F.bias_block >= C.width and C.gather == 1:
        column_group = corner
    return row_group, column_group


@triton.jit(do_not_specialize_on_alignment=["lse", "remainders"])
def attn_fwd(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    out: Tokens,
    lse: tl.tensor,
    remainders: tl.tensor,
    scratch: tl.tensor,
    walk: Walk,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    LANES: tl.constexpr = C.packed if C.packed else C.height
    if walk.counted is not None and tl.program_id(0) >= ticket_count(walk):
        return
    item, lanes = item_of(walk, tl.program_id(0), C.height, C.width), tl.arange(0, LANES)
    head, down, rows, inside = item_rows(walk, item.head, item.row, lanes, C)
    head_by_row = head
    if C.packed:
        head_by_row = head[:, None]
    key_head = item.head // walk.group
    queries = load_rows(q, item.batch, head, rows, inside, K)
    bounds, state = row_bounds(walk, item.entry, rows), head_state(s, item.batch, head_by_row)
    row_max, row_sum = tl.full([LANES], HIDDEN, tl.float32), tl.zeros([LANES], tl.float32)
    result, full = zero_rows(LANES, V.padded), full_columns(walk, item, C.height)

    for number in range(tl.cdiv(item.tiles, C.gather)):
        step = step_columns(walk, item, number, full, C)
        columns, exist, corner, _ = step
        keys = load_rows(k, item.batch, key_head, columns, exist, K)
        values = load_rows(v, item.batch, key_head, columns, exist, V)
        row_group, column_group = search_groups(item.row * C.height, rows, corner, columns, F, C)
        at = Spot(item.batch, head_by_row, rows[:, None], columns[None, :], row_group, column_group)
        scores = score(
            tl.dot(queries, keys.T, input_precision=F.precision), score_terms(s, state, at, False, F), s, at, F
        )
        scores = hide(scores, walk, item, bounds, down, step, C)
        if F.activation == "softmax":
            weights, decay, row_max, row_sum = softmax_step(scores, row_max, row_sum, s, F)
            result *= decay[:, None]
        else:
            weights = activate(scores, F)[0]
        if s.seed is not None:
            weights = drop(weights, weights, s, state, at, F)[0]
        result = tl.dot(weights.to(values.dtype), values, result, input_precision=F.precision)

    factor, row_lse, remainder = softmax_result(row_max, row_sum, s.sinks, head, item.slot < 0, F.raw)
    if F.activation == "softmax":
        result *= (factor * s.gain)[:, None]
    else:
        result *= s.gain
    store_result(out, scratch, item, head, rows, inside, result, V)
    if item.slot < 0:
        offsets = (item.batch * s.heads.to(tl.int64) + head) * s.q_len + rows
        tl.store(lse + offsets, row_lse, inside)
        tl.store(remainders + offsets, remainder, inside)
    else:
        store_split_lse(scratch, item.slot.to(tl.int64) * LANES + lanes, row_lse, remainder, V.padded)
