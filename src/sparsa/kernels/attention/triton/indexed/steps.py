"""One tile of lanes against one of keys, in either pass."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.addends import Spot
from sparsa.kernels.attention.triton.arguments import Tokens, load_rows, load_run, zero_rows
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.function_parts import BY_QUERIES
from sparsa.kernels.attention.triton.indexed.rows import Keys, Row
from sparsa.kernels.attention.triton.scores import (
    LN_2,
    drop,
    exponent_shift,
    head_state,
    score,
    score_gradient,
    score_terms,
    softmax_step,
    weights_again,
)
from sparsa.kernels.attention.triton.tile_kernels import clamped
from sparsa.kernels.attention.triton.walk import HIDDEN


class Inputs(NamedTuple):
    """A head of 576 is taken as 512 features and a tail of 64, so that it is not padded to 1,024."""

    q: Tokens
    q_tail: Tokens
    k: Tokens
    k_tail: Tokens
    v: Tokens


class Pages(NamedTuple):
    table: Tensor | None
    item_stride: int
    page_stride: int
    last: int


class Incoming(NamedTuple):
    """What the backward pass reads for each query. `lse` has two planes."""

    q: Tokens
    grad_out: Tokens
    lse: Tensor
    plane: int
    deltas: Tensor


@triton.jit
def spot_of(row: Row, heads: tl.tensor, queries: tl.tensor, keys: Keys) -> Spot:
    positions, columns = (queries + row.shift)[:, None], (keys.corner + keys.offsets)[None, :]
    return Spot(row.batch, heads, positions, columns, positions, columns, (positions, columns, 0))


@triton.jit
def load_queries(
    x: Inputs, row: Row, heads: tl.tensor, queries: tl.tensor, inside: tl.tensor, K: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    vectors = load_rows(x.q, row.batch, heads, queries, inside, K)
    if T is None:
        return vectors, vectors
    else:
        return vectors, load_rows(x.q_tail, row.batch, heads, queries, inside, T)


@triton.jit
def no_keys_yet(LANES: tl.constexpr, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax: the weighted sum, the greatest score and the sum of the weights."""
    return zero_rows(LANES, V.padded), tl.full([LANES], HIDDEN, tl.float32), tl.zeros([LANES], tl.float32)


@triton.jit
def natural(row_max: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The greatest score, from what `softmax_step` holds."""
    if F.raw:
        row_max *= LN_2
    return row_max


@triton.jit
def forward_step(
    running: tl.tuple,
    vectors: tl.tuple,
    x: Inputs,
    pages: Pages,
    key_head: tl.tensor,
    keys: Keys,
    seen: tl.tensor,
    at: Spot,
    s: Scores,
    F: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    result, row_max, row_sum = running
    page, first, slots, exist = at.batch, keys.corner, keys.offsets, keys.offsets < keys.room
    if C.page:
        slots = (first + slots).to(tl.uint32)  # Unsigned division is cheaper.
        places = at.batch.to(tl.int64) * pages.item_stride + (slots // C.page).to(tl.int64) * pages.page_stride
        page, first, slots = clamped(tl.load(pages.table + places, exist, 0), 0, pages.last), 0, slots % C.page
    values = load_run(x.k, page, key_head, first, slots, exist, K)
    products = tl.dot(vectors[0], values.T, input_precision=F.precision)
    if T is not None:
        tails = load_run(x.k_tail, page, key_head, first, slots, exist, T)
        products = tl.dot(vectors[1], tails.T, products, input_precision=F.precision)
    if not C.latent:
        values = load_run(x.v, page, key_head, first, slots, exist, V)
    state = head_state(s, at.batch, at.head)
    scores = tl.where(seen, score(products, score_terms(s, state, at, False, F), s, at, F), HIDDEN)
    weights, decay, row_max, row_sum = softmax_step(scores, row_max, row_sum, s, F)
    if s.seed is not None:
        weights = drop(weights, weights, s, state, at, F)[0]
    result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision=F.precision)
    return result, row_max, row_sum


@triton.jit
def load_incoming(
    x: Incoming,
    row: Row,
    heads: tl.tensor,
    queries: tl.tensor,
    inside: tl.tensor,
    s: Scores,
    F: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    places = (row.batch * s.heads.to(tl.int64) + heads) * s.q_len + queries
    return (
        load_rows(x.q, row.batch, heads, queries, inside, K),
        load_rows(x.grad_out, row.batch, heads, queries, inside, V),
        exponent_shift(tl.load(x.lse + places, inside, HIDDEN), F.raw)[:, None],
        tl.load(x.lse + x.plane + places, inside, 0.0)[:, None],
        tl.load(x.deltas + places, inside, 0.0)[:, None],
    )


@triton.jit
def backward_step(
    incoming: tl.tuple, keys: tl.tensor, values: tl.tensor, seen: tl.tensor, at: Spot, s: Scores, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights and the products' gradient, which still lack `gain` and `scale`."""
    vectors, grad_outputs, shift, remainder, delta = incoming
    state = head_state(s, at.batch, at.head)
    products, terms = tl.dot(vectors, keys.T, input_precision=F.precision), score_terms(s, state, at, False, F)
    weights = weights_again(tl.where(seen, score(products, terms, s, at, F), HIDDEN), shift, remainder, s, F)[0]
    kept, d_weights = weights, tl.dot(grad_outputs, values.T, input_precision=F.precision)
    if s.seed is not None:
        kept, d_weights = drop(weights, d_weights, s, state, at, F)
    d_scores = score_gradient(weights * (d_weights * s.gain - delta), products, terms, s, at, BY_QUERIES, F)[0]
    if s.function is not None:  # Its derivative need not be finite where a score is hidden.
        d_scores = tl.where(seen, d_scores, 0.0)
    return kept.to(keys.dtype), d_scores.to(keys.dtype)
