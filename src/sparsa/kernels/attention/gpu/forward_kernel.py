"""The portable forward kernel."""

import triton
import triton.language as tl

from sparsa.kernels.attention.gpu.addends import Spot
from sparsa.kernels.attention.gpu.arguments import Tokens, large, load_rows, small, zero_rows
from sparsa.kernels.attention.gpu.features import Scores
from sparsa.kernels.attention.gpu.merge import store_result
from sparsa.kernels.attention.gpu.schedule import Walk
from sparsa.kernels.attention.gpu.scores import activate, drop, head_state, score, softmax_result, softmax_step
from sparsa.kernels.attention.gpu.walk import HIDDEN, hide, item_of, item_rows, row_bounds, step_columns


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


@triton.jit
def attend(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    out: Tokens,
    lse: tl.tensor,
    scratch: tl.tensor,
    walk: Walk,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    LANES: tl.constexpr = C.packed if C.packed else C.height
    item, lanes = item_of(walk, tl.program_id(0)), tl.arange(0, LANES)
    head, down, rows, inside = item_rows(walk, item.head, item.row, lanes, C)
    head_by_row = head
    if C.packed:
        head_by_row = head[:, None]
    key_head = item.head // small(walk.group)
    queries = load_rows(q, item.batch, head, rows, inside, K)
    bounds, state = row_bounds(walk, item.entry, rows), head_state(s, item.batch, head_by_row)
    peak, total = tl.full([LANES], HIDDEN, tl.float32), tl.zeros([LANES], tl.float32)
    result = zero_rows(LANES, V.padded)

    for number in range(tl.cdiv(item.tiles, C.gather)):
        step = step_columns(walk, item, number, C)
        columns, exist, corner, _ = step
        keys = load_rows(k, item.batch, key_head, columns, exist, K)
        values = load_rows(v, item.batch, key_head, columns, exist, V)
        row_group, column_group = search_groups(item.row * C.height, rows, corner, columns, F, C)
        at = Spot(item.batch, head_by_row, rows[:, None], columns[None, :], row_group, column_group)
        scores = score(tl.dot(queries, keys.T, input_precision=F.precision), s, state, at, F)[0]
        scores = hide(scores, walk, bounds, down, step, C)
        if F.activation == "softmax":
            weights, decay, peak, total = softmax_step(scores, peak, total, s, F)
            result *= decay[:, None]
        else:
            weights = activate(scores, F)[0]
        if s.seed is not None:
            weights = drop(weights, weights, s, state, at, F)[0]
        result = tl.dot(weights.to(values.dtype), values, result, input_precision=F.precision)

    factor, logarithm = softmax_result(peak, total, s.sinks, head, item.slot < 0, F.raw)
    if F.activation == "softmax":
        result *= (factor * s.gain)[:, None]
    else:
        result *= s.gain
    store_result(out, scratch, item, head, rows, inside, result, V)
    if item.slot < 0:
        tl.store(lse + (item.batch * large(s.heads) + head) * large(s.q_len) + rows, logarithm, inside)
    else:
        tl.store(scratch + (item.slot.to(tl.int64) * LANES + lanes) * (V.padded + 4) + V.padded, logarithm)
