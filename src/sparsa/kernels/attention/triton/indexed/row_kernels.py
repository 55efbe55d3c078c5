"""The kernels that take a row of queries, and gather its keys."""

import triton
import triton.language as tl

from sparsa.kernels.attention.triton.arguments import Tokens, add_to_rows, load_rows, zero_rows
from sparsa.kernels.attention.triton.backward_kernel import output_products, softmax_delta
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.indexed.merging import Partials, Target, finish, merged, store_partial
from sparsa.kernels.attention.triton.indexed.rows import (
    STARTING_STEPS,
    Lists,
    Rows,
    key_count,
    lanes_of,
    row_of,
    share_of,
    step_keys,
    visible,
)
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
def attn_rows_fwd(
    x: Inputs,
    pages: Pages,
    to: Target,
    partials: Partials,
    cuts: tl.tensor,
    r: Rows,
    lists: Lists,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """With `C.splits`, a row's part goes to slot `program + row`, and `cuts` gets its first slot and its count."""
    program, lanes = tl.program_id(0), tl.arange(0, C.lanes)
    top, bottom = program, program + 1
    if C.splits:
        share, top, bottom, passed = share_of(r, lists, C)
    for number in range(top, bottom):
        row = row_of(r, number, C.height)
        count = key_count(r, lists, row, C)
        first, stop, splits = 0, tl.cdiv(count, C.columns), 1
        if C.splits:
            steps, owner = stop + STARTING_STEPS, passed // share
            splits = (passed + steps - 1) // share - owner + 1
            first = tl.maximum(program * share - passed, 0)
            stop = tl.minimum((program + 1) * share - passed, stop)
            tl.store(cuts + 2 * number, owner + number, owner == program)
            tl.store(cuts + 2 * number + 1, splits, owner == program)
            passed += steps
        heads, queries, inside = lanes_of(r, row, lanes, C.height)
        vectors, lines = load_queries(x, row, heads, queries, inside, K, T), row.top
        if C.height > 1:
            lines = queries[:, None]
        result, row_max, row_sum = no_keys_yet(C.lanes, V)

        for step in range(first, stop):
            keys = step_keys(r, lists, row, count, step, C)
            seen, at = visible(r, row, lines, True, keys, C), spot_of(row, heads[:, None], queries, keys)
            result, row_max, row_sum = forward_step(
                (result, row_max, row_sum), vectors, x, pages, row.head // r.group, keys, seen, at, s, F, C, K, T, V
            )

        running = result, natural(row_max, F), row_sum
        if splits == 1:
            finish(running, to, row.batch, heads, queries, inside, s, V)
        else:
            store_partial(running, partials, (program + number).to(tl.int64) * C.lanes + lanes, inside, V)


@triton.jit
def attn_rows_merge(
    to: Target, partials: Partials, cuts: tl.tensor, r: Rows, s: Scores, C: tl.constexpr, V: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each lane that a row fills."""
    number, lane = tl.program_id(0) // (r.packed_heads * C.height), tl.program_id(0) % (r.packed_heads * C.height)
    row, first, splits = row_of(r, number, C.height), tl.load(cuts + 2 * number), tl.load(cuts + 2 * number + 1)
    if (splits > 1) & (row.top + lane % C.height < r.q_len):
        running = merged(partials, first.to(tl.int64) * C.lanes + lane, splits, C.lanes, AT_ONCE, V)
        heads, queries, inside = lanes_of(r, row, lane + tl.arange(0, 1), C.height)
        finish(running, to, row.batch, heads, queries, inside, s, V)


@triton.jit(do_not_specialize_on_alignment=["grad_lse"])
def attn_deltas(
    out: Tokens, x: Incoming, grad_lse: tl.tensor, s: Scores, F: tl.constexpr, HEIGHT: tl.constexpr, V: tl.constexpr
) -> None:
    stream, down = tl.program_id(0) // tl.cdiv(s.q_len, HEIGHT), tl.arange(0, HEIGHT)
    queries = tl.program_id(0) % tl.cdiv(s.q_len, HEIGHT) * HEIGHT + down
    inside, places = queries < s.q_len, stream.to(tl.int64) * s.q_len + queries
    outputs = load_rows(out, stream // s.heads, stream % s.heads, queries, inside, V)
    grad_outputs = load_rows(x.grad_out, stream // s.heads, stream % s.heads, queries, inside, V)
    products = output_products(outputs, grad_outputs, down, F)
    tl.store(x.deltas + places, softmax_delta(products, grad_lse, places, inside), inside)


@triton.jit(do_not_specialize=["parts"])
def attn_rows_bwd(
    x: Incoming,
    k: Tokens,
    v: Tokens,
    grad_q: Tokens,
    grad_k: Tokens,
    grad_v: Tokens,
    r: Rows,
    lists: Lists,
    parts: tl.tensor,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """For rows of one query. It adds to float32 gradients.

    Lists ascend, so when a head's rows take theirs in `parts`, those that run together add to keys that L2 can hold.
    """
    turn, rank = tl.program_id(0) // r.tiles, tl.program_id(0) % r.tiles
    row = row_of(r, turn // parts * r.tiles + rank, 1)
    count, key_head = key_count(r, lists, row, C), row.head // r.group
    heads, queries, inside = lanes_of(r, row, tl.arange(0, C.lanes), 1)
    incoming, d_queries = load_incoming(x, row, heads, queries, inside, s, F, K, V), zero_rows(C.lanes, K.padded)
    steps = tl.cdiv(count, C.columns)
    share = tl.cdiv(steps, parts)
    for step in range(turn % parts * share, tl.minimum((turn % parts + 1) * share, steps)):
        chosen = step_keys(r, lists, row, count, step, C)
        columns, exist = chosen.corner + chosen.offsets, chosen.offsets < chosen.room
        keys = load_rows(k, row.batch, key_head, columns, exist, K)
        values = load_rows(v, row.batch, key_head, columns, exist, V)
        seen, at = visible(r, row, row.top, inside[:, None], chosen, C), spot_of(row, heads[:, None], queries, chosen)
        weights, d_products = backward_step(incoming, keys, values, seen, at, s, F)
        d_queries = tl.dot(d_products, keys, d_queries, input_precision=F.precision)
        d_keys = tl.dot(d_products.T, incoming[0], input_precision=F.precision)
        add_to_rows(grad_k, row.batch, key_head, columns, exist, d_keys * s.scale, K)
        d_values = tl.dot(weights.T, incoming[1], input_precision=F.precision)
        add_to_rows(grad_v, row.batch, key_head, columns, exist, d_values * s.gain, V)
    add_to_rows(grad_q, row.batch, heads, queries, inside, d_queries * s.scale, K)
