"""The portable backward kernels: one walks rows of queries and one rows of keys, so neither needs atomics."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.addends import Spot, add_bias_gradient, add_relative_gradient
from sparsa.kernels.attention.triton.arguments import Tokens, load_rows, zero_rows
from sparsa.kernels.attention.triton.combine import store_result
from sparsa.kernels.attention.triton.features import Places, Scores
from sparsa.kernels.attention.triton.forward_kernel import search_groups
from sparsa.kernels.attention.triton.function_parts import BY_KEYS, BY_QUERIES
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import (
    drop,
    exponent_shift,
    head_state,
    score,
    score_gradient,
    score_terms,
    weights_again,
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


class AddendGradients(NamedTuple):
    """Each is None unless wanted."""

    bias: Tensor | None
    bias_places: Places | None
    projected: Tensor | None


@triton.jit
def output_products(outputs: tl.tensor, grad_outputs: tl.tensor, down: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Terms whose sum along a row is the output times its gradient. `down` numbers the rows."""
    if F.precision is None:
        return outputs.to(tl.float32) * grad_outputs.to(tl.float32)
    else:  # Rounded like the weights' gradients, with which it cancels exactly in a row of one key.
        products = tl.dot(grad_outputs, outputs.T, input_precision=F.precision)
        return tl.where(down[:, None] == down[None, :], products, 0.0)


@triton.jit
def softmax_delta(products: tl.tensor, grad_lse: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """What softmax subtracts from the gradient of each of a row's weights, from the output times its gradient."""
    delta = tl.sum(products, 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + offsets, inside, 0.0)
    return delta


@triton.jit(do_not_specialize_on_alignment=["lse", "remainders", "grad_lse"])
def attn_bwd_dq(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    out: Tokens,
    grad_out: Tokens,
    grad_q: Tokens,
    lse: tl.tensor,
    remainders: tl.tensor,
    grad_lse: tl.tensor,
    deltas: tl.tensor,
    scratch: tl.tensor,
    grads: AddendGradients,
    walk: Walk,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Also writes `deltas`, which `attn_bwd_dkdv` reads."""
    if walk.counted is not None and tl.program_id(0) >= ticket_count(walk):
        return
    item = item_of(walk, tl.program_id(0), C.height, C.width)
    head, down, rows, inside = item_rows(walk, item.head, item.row, tl.arange(0, C.height), C)
    key_head, stream = head // walk.group, item.batch * s.heads.to(tl.int64) + head
    queries = load_rows(q, item.batch, head, rows, inside, K)
    grad_outputs = load_rows(grad_out, item.batch, head, rows, inside, V)
    bounds, state = row_bounds(walk, item.entry, rows), head_state(s, item.batch, head)
    shift = tl.zeros_like(rows).to(tl.float32)
    remainder, delta, full = shift, shift, full_columns(walk, item, C.height)
    if F.activation == "softmax":
        offsets = stream * s.q_len.to(tl.int64) + rows
        shift = exponent_shift(tl.load(lse + offsets, inside, HIDDEN), F.raw)
        remainder = tl.load(remainders + offsets, inside, 0.0)
        outputs = load_rows(out, item.batch, head, rows, inside, V)
        delta = softmax_delta(output_products(outputs, grad_outputs, down, F), grad_lse, offsets, inside)
        tl.store(deltas + offsets, delta, inside)
    result = zero_rows(C.height, K.padded)

    for number in range(tl.cdiv(item.tiles, C.gather)):
        step = step_columns(walk, item, number, full, C)
        columns, exist, corner, _ = step
        keys = load_rows(k, item.batch, key_head, columns, exist, K)
        values = load_rows(v, item.batch, key_head, columns, exist, V)
        row_group, column_group = search_groups(item.row * C.height, rows, corner, columns, F, C)
        at = Spot(item.batch, head, rows[:, None], columns[None, :], row_group, column_group)
        dots, terms = tl.dot(queries, keys.T, input_precision=F.precision), score_terms(s, state, at, False, F)
        scores = hide(score(dots, terms, s, at, F), walk, item, bounds, down, step, C)
        derivative = weights_again(scores, shift[:, None], remainder[:, None], s, F)[1]
        d_weights = tl.dot(grad_outputs, values.T, input_precision=F.precision)
        if s.seed is not None:
            d_weights = drop(d_weights, d_weights, s, state, at, F)[0]
        d_scores = derivative * (d_weights * s.gain - delta[:, None])
        d_scores, d_addends = score_gradient(d_scores, dots, terms, s, at, BY_QUERIES, F)
        if grads.bias is not None:
            add_bias_gradient(grads.bias, grads.bias_places, d_addends, s, at, F)
        if grads.projected is not None:
            add_relative_gradient(grads.projected, d_addends, s, at, F)
        result = tl.dot(d_scores.to(keys.dtype), keys, result, input_precision=F.precision)

    store_result(grad_q, scratch, item, head, rows, inside, result * s.scale, K)


@triton.jit(do_not_specialize_on_alignment=["lse", "remainders"])
def attn_bwd_dkdv(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    grad_out: Tokens,
    grad_k: Tokens,
    grad_v: Tokens,
    lse: tl.tensor,
    remainders: tl.tensor,
    deltas: tl.tensor,
    key_scratch: tl.tensor,
    value_scratch: tl.tensor,
    walk: Walk,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Holds the scores transposed, and sums over the query heads that share both a key head and a mask."""
    if walk.counted is not None and tl.program_id(0) >= ticket_count(walk):
        return
    item = item_of(walk, tl.program_id(0), C.height, C.width)
    _, down, rows, inside = item_rows(walk, item.head, item.row, tl.arange(0, C.height), C)
    keys = load_rows(k, item.batch, item.head // walk.group, rows, inside, K)
    values = load_rows(v, item.batch, item.head // walk.group, rows, inside, V)
    bounds, full = row_bounds(walk, item.entry, rows), full_columns(walk, item, C.height)
    d_keys, d_values = zero_rows(C.height, K.padded), zero_rows(C.height, V.padded)

    for head in range(item.head, item.head + walk.packed_heads):
        state, first = (
            head_state(s, item.batch, head),
            (item.batch * s.heads.to(tl.int64) + head) * s.q_len.to(tl.int64),
        )
        for number in range(tl.cdiv(item.tiles, C.gather)):
            step = step_columns(walk, item, number, full, C)
            columns, exist, corner, _kind = step
            queries = load_rows(q, item.batch, head, columns, exist, K)
            grad_outputs = load_rows(grad_out, item.batch, head, columns, exist, V)
            shift, remainder, delta = 0.0, 0.0, 0.0
            if F.activation == "softmax":
                shift = exponent_shift(tl.load(lse + first + columns, exist, HIDDEN), F.raw)[None, :]
                remainder = tl.load(remainders + first + columns, exist, 0.0)[None, :]
                delta = tl.load(deltas + first + columns, exist, 0.0)[None, :]
            row_group, column_group = search_groups(item.row * C.height, rows, corner, columns, F, C)
            at = Spot(item.batch, head, columns[None, :], rows[:, None], column_group, row_group)
            dots, terms = tl.dot(keys, queries.T, input_precision=F.precision), score_terms(s, state, at, False, F)
            scores = score(dots, terms, s, at, F)
            weights, derivative = weights_again(hide(scores, walk, item, bounds, down, step, C), shift, remainder, s, F)
            d_weights = tl.dot(values, grad_outputs.T, input_precision=F.precision)
            if s.seed is not None:
                weights, d_weights = drop(weights, d_weights, s, state, at, F)
            d_values = tl.dot(weights.to(values.dtype), grad_outputs, d_values, input_precision=F.precision)
            d_scores = derivative * (d_weights * s.gain - delta)
            d_scores = score_gradient(d_scores, dots, terms, s, at, BY_KEYS, F)[0]
            d_keys = tl.dot(d_scores.to(keys.dtype), queries, d_keys, input_precision=F.precision)

    owner = item.head // walk.packed_heads
    store_result(grad_k, key_scratch, item, owner, rows, inside, d_keys * s.scale, K)
    store_result(grad_v, value_scratch, item, owner, rows, inside, d_values * s.gain, V)
