"""From running softmaxes to results. A query's keys may be shared out between programs, and between launches."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.arguments import Tokens, load_rows, store_rows
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.indexed.steps import no_keys_yet
from sparsa.kernels.attention.triton.scores import LOG2_E, softmax_result
from sparsa.kernels.attention.triton.walk import HIDDEN


class Target(NamedTuple):
    """Each `lse` has two planes. The earlier results are over other keys, and count the sinks."""

    out: Tokens
    lse: Tensor
    plane: int
    earlier: Tokens
    earlier_lse: Tensor | None


class Partials(NamedTuple):
    means: Tensor  # (slots, padded head size): the values, weighted as if these keys were all
    statistics: Tensor  # float32 (slots, 2): the greatest score, and the sum of the weights, which is 0 if unused


@triton.jit
def _origin(highest: tl.tensor) -> tl.tensor:
    return tl.where(highest == HIDDEN, 0.0, highest)


@triton.jit
def finish(
    running: tl.tuple,
    to: Target,
    batch: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    inside: tl.tensor,
    s: Scores,
    V: tl.constexpr,
) -> None:
    result, row_max, row_sum = running
    result *= s.gain
    places = (batch * s.heads.to(tl.int64) + heads) * s.q_len + queries
    if to.earlier_lse is not None:
        lse, remainder = (
            tl.load(to.earlier_lse + places, inside, 0.0),
            tl.load(to.earlier_lse + to.plane + places, inside, 0.0),
        )
        highest = tl.maximum(row_max, lse)
        ours = tl.exp2((row_max - _origin(highest)) * LOG2_E)
        theirs = tl.exp2(((lse - _origin(highest)) + remainder) * LOG2_E)
        earlier = load_rows(to.earlier, batch, heads, queries, inside, V).to(tl.float32)
        result, row_max, row_sum = result * ours[:, None] + earlier * theirs[:, None], highest, row_sum * ours + theirs
    factor, lse, remainder = softmax_result(row_max, row_sum, s.sinks, heads, inside, False)
    store_rows(to.out, batch, heads, queries, inside, result * factor[:, None], V)
    tl.store(to.lse + places, lse, inside)
    tl.store(to.lse + to.plane + places, remainder, inside)


@triton.jit
def store_partial(running: tl.tuple, partials: Partials, slots: tl.tensor, inside: tl.tensor, V: tl.constexpr) -> None:
    result, row_max, row_sum = running
    means = (result * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]).to(partials.means.dtype.element_ty)
    tl.store(partials.means + slots[:, None] * V.padded + tl.arange(0, V.padded)[None, :], means, inside[:, None])
    tl.store(partials.statistics + 2 * slots, row_max, inside)
    tl.store(partials.statistics + 2 * slots + 1, row_sum, inside)


@triton.jit
def merged(
    partials: Partials, first: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, AT_ONCE: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """One query's running softmax, from `count` slots."""
    result, row_max, row_sum = no_keys_yet(1, V)
    for start in range(0, count, AT_ONCE):
        numbers = start + tl.arange(0, AT_ONCE)
        slots = first + numbers * STRIDE
        sums = tl.load(partials.statistics + 2 * slots + 1, numbers < count, 0.0)
        maxima = tl.where(sums != 0, tl.load(partials.statistics + 2 * slots, numbers < count), HIDDEN)
        features = partials.means + slots[:, None] * V.padded + tl.arange(0, V.padded)[None, :]
        means = tl.where((sums != 0)[:, None], tl.load(features, (numbers < count)[:, None]).to(tl.float32), 0.0)
        highest = tl.maximum(row_max, tl.max(maxima, 0))
        weights = sums * tl.exp2((maxima - _origin(highest)) * LOG2_E)
        decay = tl.exp2((row_max - _origin(highest)) * LOG2_E)
        result = result * decay[:, None] + tl.sum(means * weights[:, None], 0, keep_dims=True)
        row_max, row_sum = highest, row_sum * decay + tl.sum(weights, 0)
    return result, row_max, row_sum
