"""From products to weights and back: the scoring features, softmax and dropout that every GPU kernel shares.

Nothing here makes a tensor of its own, so Gluon kernels can call it too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparsa.kernels.attention import dropout
from sparsa.kernels.attention.triton.addends import Spot, add_looked_up
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.function_parts import BY_QUERIES
from sparsa.kernels.attention.triton.walk import HIDDEN

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
STEP, FINE_BITS = tl.constexpr(dropout.STEP), tl.constexpr(dropout.FINE_BITS)
QUERY_SALT, KEY_SALT = tl.constexpr(dropout.QUERY_SALT), tl.constexpr(dropout.KEY_SALT)
MIX_FIRST, MIX_SECOND = tl.constexpr(dropout.MIX_FIRST), tl.constexpr(dropout.MIX_SECOND)


class HeadState(NamedTuple):
    """What scoring needs of one head, loaded once."""

    batch: tl.tensor
    head: tl.tensor
    query_word: tl.tensor
    key_word: tl.tensor


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * MIX_FIRST
    word = (word ^ (word >> 15)) * MIX_SECOND
    return word ^ (word >> 16)


@triton.jit
def head_state(s: Scores, batch: tl.tensor, head: tl.tensor) -> HeadState:
    stream = batch * s.heads + head
    query_word, key_word = stream, stream
    if s.seed is not None:
        first, second = tl.load(s.seed).to(tl.uint32), tl.load(s.seed + 1).to(tl.uint32)
        query_word = _mix(_mix(first ^ stream.to(tl.uint32)) ^ second)
        key_word = _mix(_mix(second ^ stream.to(tl.uint32)) + first)
    return HeadState(batch, head, query_word, key_word)


@triton.jit
def _word(origin: tl.tensor, index: tl.tensor, SALT: tl.constexpr) -> tl.tensor:
    coarse = _mix(origin + (index & (-1 - FINE_BITS)).to(tl.uint32) * STEP)
    return (coarse | 1) * (_mix((index & FINE_BITS).to(tl.uint32) + SALT) | 1)


@triton.jit
def drop(
    first: tl.tensor, second: tl.tensor, s: Scores, state: HeadState, at: Spot, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two tiles, with 0 where dropout removes a weight; the twin of `dropout.kept`."""
    draws = _word(state.query_word, at.query, QUERY_SALT) * _word(state.key_word, at.key, KEY_SALT)
    threshold = s.threshold.to(tl.uint32)
    if F.ptx:  # Left to itself, the compiler packs the comparisons into bit fields and unpacks them again.
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ge.u32 p, $4, $5; selp.f32 $0, $2, 0f00000000, p; selp.f32 $1, $3, 0f00000000, p; }",
            "=&f,=&f,f,f,r,r", [first, second, draws, threshold], (tl.float32, tl.float32), is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return tl.where(draws >= threshold, first, 0.0), tl.where(draws >= threshold, second, 0.0)


@triton.jit
def score_terms(s: Scores, state: HeadState, at: Spot, inside: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """What the score function needs of a tile's rows and columns. `inside` may say that they all exist."""
    if s.function is not None:
        near = (at.query, at.key, 0) if at.near is None else at.near
        return s.function.terms(s.function.inputs, state.batch, state.head, at.query, at.key, near, s.scale, inside, F)
    else:
        return (state.batch,)


@triton.jit
def score(products: tl.tensor, terms: tl.tuple, s: Scores, at: Spot, F: tl.constexpr) -> tl.tensor:
    """The scores before masking. Raw scores stay unscaled."""
    if s.function is not None:
        return s.function.value(s.function.inputs, terms, products, add_looked_up(0.0, s, at, F), F)
    elif F.raw:
        return products
    else:
        return add_looked_up(products * s.scale, s, at, F)


@triton.jit
def score_gradient(
    d_scores: tl.tensor, products: tl.tensor, terms: tl.tuple, s: Scores, at: Spot, PASS: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of the scaled products and of the addends. It adds this pass's part to the tables' gradients."""
    if s.function is not None:
        if PASS == BY_QUERIES:
            rows, live = at.query, at.query < s.q_len
        else:
            rows, live = at.key, at.key < s.kv_len
        addend = add_looked_up(0.0, s, at, F)
        return s.function.gradient(s.function.inputs, terms, products, addend, d_scores, rows, live, PASS, F)
    else:
        return d_scores, d_scores


@triton.jit
def softmax_step(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, s: Scores, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One tile of a running softmax: its weights, the factor on what came before, and the new maximum and sum.

    The maximum of raw scores is scaled, and counts in powers of two.
    """
    highest = tl.max(scores, 1)
    if F.raw:
        highest *= s.scale * LOG2_E
    highest = tl.maximum(row_max, highest)
    origin = tl.where(highest == HIDDEN, 0.0, highest)
    if F.raw:
        weights, decay = tl.exp2(scores * (s.scale * LOG2_E) - origin[:, None]), tl.exp2(row_max - origin)
    else:
        weights, decay = tl.exp2((scores - origin[:, None]) * LOG2_E), tl.exp2((row_max - origin) * LOG2_E)
    return weights, decay, highest, row_sum * decay + tl.sum(weights, 1)


@triton.jit
def softmax_result(
    row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor, head: tl.tensor, whole: tl.tensor, RAW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The factor that normalises the weighted sum, `lse` and its remainder. Only a `whole` row counts its sink."""
    if RAW:
        row_max *= LN_2
    factor = 1.0
    if sinks is not None:
        sink = tl.where(whole, tl.load(sinks + head), HIDDEN)
        highest = tl.maximum(row_max, sink)
        origin = tl.where(highest == HIDDEN, 0.0, highest)
        factor = tl.exp2((row_max - origin) * LOG2_E)
        row_max, row_sum = highest, row_sum * factor + tl.exp2((sink - origin) * LOG2_E)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    log_sum, finite_max = tl.log2(row_sum) * LN_2, tl.where(row_max == HIDDEN, 0.0, row_max)
    lse = finite_max + log_sum
    return factor / row_sum, tl.where(row_max == HIDDEN, HIDDEN, lse), (finite_max - lse) + log_sum


@triton.jit
def activate(scores: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A pointwise activation and its derivative, both 0 where hidden."""
    if F.activation == "silu":
        sigmoid = 1 / (1 + tl.exp2(scores * -LOG2_E))
        weights, derivative = scores * sigmoid, sigmoid * (1 + scores * (1 - sigmoid))
    elif F.activation == "relu":
        weights, derivative = tl.where(scores < 0, 0.0, scores), (scores > 0).to(tl.float32)
    else:
        weights, derivative = scores, 1.0
    return tl.where(scores == HIDDEN, 0.0, weights), tl.where(scores == HIDDEN, 0.0, derivative)


@triton.jit
def exponent_shift(lse: tl.tensor, RAW: tl.constexpr) -> tl.tensor:
    """`lse` as `weights_again` wants it. Plus infinity gives an empty row weights of 0."""
    if RAW:
        lse *= LOG2_E
    return tl.where(lse == HIDDEN, -HIDDEN, lse)


@triton.jit
def weights_again(
    scores: tl.tensor, shift: tl.tensor, remainder: tl.tensor, s: Scores, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The forward pass's weights before dropout, and their derivative by the scores."""
    if F.activation != "softmax":
        return activate(scores, F)
    else:
        if F.raw:
            weights = tl.exp2(scores * (s.scale * LOG2_E) - shift)
        elif F.remainder:
            weights = tl.exp2((scores - shift) * LOG2_E - remainder * LOG2_E)
        else:
            weights = tl.exp2((scores - shift) * LOG2_E)
        return weights, weights
