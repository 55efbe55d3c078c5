"""What every attention back end is given.

A back end is a module with two functions::

    forward(problem, out, lse) -> None
    backward(problem, results, grads) -> None

The caller allocates the results, and the back end writes every element of them. `out` is `(B, H, Lq, Dv)`; it, `q`,
`k`, `v` and the gradients of those three have a last stride of 1 and any other strides. No size is zero.

`lse` is two contiguous `(B, H, Lq)` planes of float32 (float64 for float64 inputs). The first is the natural logarithm
of each row's sum with sinks included: minus infinity for an empty row, and unspecified without softmax. The second is
its remainder, the part that rounding lost. Beside a bias of -1e9, that alone tells how many keys share the weight.
"""

from typing import Any, NamedTuple

from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.runtime.specs import low_bits
from sparsa.scores.mods.program import ScoreFunction

LONGEST = 2**30 - 256  # on a GPU, so that the sum of two positions fits 32 bits
ACTIVATIONS = ("softmax", "silu", "relu", "identity")


class Bias(NamedTuple):
    """An addend to the scores, of any float dtype.

    Dense: `pattern` is None and `values` is `(B | 1, H | 1, Lq | 1, Lk | 1)`, with any strides.
    Sparse: `values` is contiguous `(B | 1, H | 1, nnz, b, b)` and `lead` gives the pattern's own `(B | 1, H | 1)`.
    """

    values: Tensor
    pattern: Pattern | None = None
    lead: tuple[int, int] = (1, 1)


class RelativeTerms(NamedTuple):
    """Relative positions, with the queries already multiplied by the tables.

    With `lo, hi, start = ranges[t]`, term `t` adds
    `projected[b, h, i - first_query, start + clip(q_coords[b, t, i] - k_coords[b, t, j], lo, hi) - lo]`,
    unless either coordinate is `INVALID_COORDINATE`. Large tables are projected a range of queries at a time:
    `first_query` is a multiple of 128, and the mask keeps no query outside the range.
    """

    projected: Tensor  # contiguous (B, H, queries, table rows), typed like lse
    q_coords: Tensor  # contiguous int32 (B, terms, Lq)
    k_coords: Tensor  # contiguous int32 (B, terms, Lk)
    ranges: Tensor  # contiguous int32 (terms, 3)
    first_query: int = 0


INVALID_COORDINATE = -(2**31)


class Scoring(NamedTuple):
    """How a product of a query and a key becomes a weight: scale, soft cap, relative, ALiBi, bias, function, mask.

    A back end gets no soft cap and no slopes, and on a GPU no dense bias: built_in.py makes them part of the function.
    """

    scale: float
    softcap: float | None = None
    relative: RelativeTerms | None = None
    alibi_slopes: Tensor | None = None  # contiguous (B, H), typed like lse; adds -slope * |i + Lk - Lq - j|
    bias: Bias | None = None
    sinks: Tensor | None = None  # contiguous (H,), typed like lse; the caller derives their gradient from lse
    activation: str = "softmax"
    out_scale: float = 1.0  # multiplies the output, with every activation
    dropout_p: float = 0.0  # in [0, 1); kept weights are divided by 1 - p, and lse ignores dropout
    seed: Tensor | None = None  # int64 (2,), each below 2**31, on q's device; see dropout.py
    function: ScoreFunction | None = None


NO_TOKEN = 2**30
# A GPU's time for an entry of a tile, by the tile's side, relative to the largest. Side 1 is 16 rows by single columns.
ENTRY_COST = {128: 1.0, 64: 1.4, 32: 2.2, 16: 4.0, 1: 5.0}


class Order(NamedTuple):
    """For the GPU kernels: the mask and `lse` count positions, and this says which token each position stands for."""

    tokens: Tensor  # int32; `NO_TOKEN` for a position that keeps nothing
    grid: tuple[int, ...]  # of the first tokens, whose positions go brick by brick; the rest keep their order
    brick: tuple[int, ...]


class Cache(NamedTuple):
    """Item `b` has `lengths[b]` keys, and its last query is at the last key's position. Both tensors may hold anything.

    Only a back end's `cached_forward` gets one, with a softmax and no dropout, relative terms or bias.
    """

    lengths: Tensor  # int32 or int64 (B,)
    pages: Tensor | None  # int32 or int64 (B, pages); `k` and `v` are then (all pages, Hk, page size, D)
    is_whole: bool  # The support has a row for each position, and not for each query.


class Problem(NamedTuple):
    """One attention call. `q` is `(B, H, Lq, D)`, `k` is `(B, Hk, Lk, D)` and `v` is `(B, Hk, Lk, Dv)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    support: Any  # a `Support`
    # The support's leading entries as (B | 1, H | Hk | 1); head h uses entry h // (H // mask_lead[1]).
    mask_lead: tuple[int, int]
    scoring: Scoring
    order: Order | None = None
    cache: Cache | None = None

    @property
    def lengths(self) -> tuple[int, int]:
        """The numbers of the queries' and the keys' positions."""
        if self.order is not None:
            return (self.order.tokens.shape[0],) * 2
        return self.q.shape[2], capacity_of(self.k, self.cache and self.cache.pages)


def capacity_of(k: Tensor, pages: Tensor | None) -> int:
    return k.shape[2] * (1 if pages is None else pages.shape[1])


class Results(NamedTuple):
    """What the forward pass gave, and the gradients of that."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor  # with any strides
    grad_lse: Tensor | None  # contiguous (B, H, Lq)


class Gradients(NamedTuple):
    """Where a backward pass writes. The optional ones arrive as contiguous zeros, typed like lse, and are added to."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # shaped like the bias's values; the caller clears absent entries
    projected: Tensor | None = None
    alibi_slopes: Tensor | None = None
    captured: Any = None  # if any is wanted, a tensor or None for each slot of the score function's tables


def needs_remainder(problem: Problem) -> bool:
    """Whether it must use the remainder of `lse`, which costs up to a tenth of the time.

    Without an addend, scores must pass 30,000 before the remainder shows in half precision.
    """
    scoring = problem.scoring
    may_shift = scoring.function is not None and scoring.function.program.may_shift
    return problem.q.element_size() > 2 or may_shift or scoring.bias is not None or scoring.relative is not None


def may_renumber(scoring: Scoring) -> bool:
    """Whether the score function, if there is one, reads nothing but the score and numbers."""
    return scoring.function is None or not (scoring.function.program.reads_positions or scoring.function.tables)


def looks_up_each_score(scoring: Scoring) -> bool:
    """Whether the score function reads a table by both sides, which takes a kernel many registers."""
    return scoring.function is not None and scoring.function.program.has_joint_lookups


def alignment(*tensors: Tensor) -> int:
    """The number of elements in 16 bytes if every row of every tensor starts at a multiple of that, else 1."""
    vector = 16 // tensors[0].element_size()
    for x in tensors:
        batch, head, token, _ = x.stride()
        if low_bits(x) % 16 != 0:
            return 1
        if (batch | head | token) % vector != 0 and any(
            x.stride(dim) % vector != 0 and x.shape[dim] > 1 for dim in range(3)
        ):
            return 1
    return vector
