"""The kernels that take a block of keys, and gather the queries that chose it.

With few heads for each key head, a query moves far fewer bytes to a block than the block would to the query.
"""

import triton
import triton.language as tl

from sparsa.kernels.attention.triton.arguments import Tokens, add_to_rows, load_rows, zero_rows
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.indexed.choosers import Choosers
from sparsa.kernels.attention.triton.indexed.merging import Partials, Target, finish, merged, store_partial
from sparsa.kernels.attention.triton.indexed.rows import Keys, Row, Rows, row_of, visible
from sparsa.kernels.attention.triton.indexed.steps import (
    Incoming,
    Inputs,
    Pages,
    backward_step,
    forward_step,
    load_incoming,
    load_queries,
    natural,
    no_keys_yet,
    spot_of,
)


@triton.jit
def _item(r: Rows, who: Choosers, row: Row, number: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Its keys' interval, its entry's choices, and its interval of those."""
    entry = tl.minimum(row.entry, who.entries - 1).to(tl.int64)
    fields = who.items + 3 * (entry * who.item_count + number)
    left = tl.load(fields)
    choices = who.choices + entry * r.q_len * who.places
    return left, tl.minimum(left + SIZE, r.capacity), choices, tl.load(fields + 1), tl.load(fields + 2)


@triton.jit
def _query_of(choice: tl.tensor, who: Choosers) -> tl.tensor:
    high = tl.umulhi((2 * choice).to(tl.uint32), tl.cast(who.factor, tl.uint32))
    return (high >> tl.cast(who.shift, tl.uint32)).to(tl.int32)


@triton.jit(do_not_specialize=["first_stream"])
def attn_blocks_fwd(
    x: Inputs,
    pages: Pages,
    partials: Partials,
    first_stream: tl.tensor,
    r: Rows,
    who: Choosers,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """A stream is one head of one batch item. Each of its choices has a slot."""
    stream = tl.program_id(0) // who.item_count
    row = row_of(r, first_stream + stream, 1)
    left, right, choices, first, stop = _item(r, who, row, tl.program_id(0) % who.item_count, C.run)
    if first >= stop:
        return
    inside = first + tl.arange(0, C.lanes) < stop
    own = tl.load(choices + first + tl.arange(0, C.lanes), inside, 0)
    queries = _query_of(own, who)
    vectors = load_queries(x, row, row.head, queries, inside, K, T)
    result, row_max, row_sum = no_keys_yet(C.lanes, V)
    for step in range(1 if C.run <= C.columns else tl.cdiv(right - left, C.columns)):
        keys = Keys(left + step * C.columns, tl.arange(0, C.columns), right - left - step * C.columns)
        seen, at = visible(r, row, queries[:, None], True, keys, C), spot_of(row, row.head, queries, keys)
        result, row_max, row_sum = forward_step(
            (result, row_max, row_sum), vectors, x, pages, row.head // r.group, keys, seen, at, s, F, C, K, T, V
        )
    slots = stream.to(tl.int64) * r.q_len * who.places + own
    store_partial((result, natural(row_max, F), row_sum), partials, slots, inside, V)


@triton.jit(do_not_specialize=["first_stream", "places"])
def attn_blocks_merge(
    to: Target, partials: Partials, first_stream: tl.tensor, places: tl.tensor, s: Scores, V: tl.constexpr
) -> None:
    """One program for each query of each stream."""
    stream, lane = first_stream + tl.program_id(0) // s.q_len, tl.arange(0, 1)
    running = merged(partials, tl.program_id(0).to(tl.int64) * places, places, 1, 16, V)
    finish(running, to, stream // s.heads, stream % s.heads + lane, tl.program_id(0) % s.q_len + lane, lane == 0, s, V)


@triton.jit
def attn_blocks_bwd(
    x: Incoming,
    k: Tokens,
    v: Tokens,
    grad_q: Tokens,
    grad_k: Tokens,
    grad_v: Tokens,
    r: Rows,
    who: Choosers,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """It adds to float32 gradients."""
    row = row_of(r, tl.program_id(0) // who.item_count, 1)
    left, right, choices, first, stop = _item(r, who, row, tl.program_id(0) % who.item_count, C.run)
    key_head = row.head // r.group
    for corner in range(left, tl.where(first < stop, right, left), C.columns):
        block = Keys(corner, tl.arange(0, C.columns), right - corner)
        columns, exist = corner + block.offsets, block.offsets < block.room
        keys = load_rows(k, row.batch, key_head, columns, exist, K)
        values = load_rows(v, row.batch, key_head, columns, exist, V)
        d_keys, d_values = zero_rows(C.columns, K.padded), zero_rows(C.columns, V.padded)
        for place in range(first, stop, C.lanes):
            inside = place + tl.arange(0, C.lanes) < stop
            queries = _query_of(tl.load(choices + place + tl.arange(0, C.lanes), inside, 0), who)
            incoming = load_incoming(x, row, row.head, queries, inside, s, F, K, V)
            seen = visible(r, row, queries[:, None], inside[:, None], block, C)
            at = spot_of(row, row.head, queries, block)
            weights, d_products = backward_step(incoming, keys, values, seen, at, s, F)
            d_keys = tl.dot(d_products.T, incoming[0], d_keys, input_precision=F.precision)
            d_values = tl.dot(weights.T, incoming[1], d_values, input_precision=F.precision)
            d_queries = tl.dot(d_products, keys, input_precision=F.precision)
            add_to_rows(grad_q, row.batch, row.head, queries, inside, d_queries * s.scale, K)
        add_to_rows(grad_k, row.batch, key_head, columns, exist, d_keys * s.scale, K)
        add_to_rows(grad_v, row.batch, key_head, columns, exist, d_values * s.gain, V)
