"""A call's `Scoring` as kernel arguments. What is off is None, and compiles to nothing."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.attention.dropout import drop_threshold
from sparsa.kernels.attention.problem import Bias, Problem, needs_remainder
from sparsa.kernels.attention.triton.function import Function, arguments_of
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import card_of, uses_tf32
from sparsa.runtime.symbols import smaller


@dataclass(frozen=True)
class Features:
    """What a kernel is compiled for."""

    raw: bool  # Scores stay unscaled products, and the scale folds into the exponential.
    remainder: bool  # The backward pass uses the remainder of `lse`.
    precision: str | None  # of float32 products; None for half types
    ptx: bool  # NVIDIA's assembly may be used.
    learns: bool  # The score function's tables get gradients.
    activation: str
    terms: int
    bias_block: int  # 0 without a sparse bias

    @property
    def statistics(self) -> int:
        """How many numbers the backward pass reads for each query."""
        return 3 if self.remainder else 2


class Places(NamedTuple):
    """The strides of a sparse bias's values, 0 where broadcast."""

    batch: int
    head: int


class BiasIndex(NamedTuple):
    row_offsets: Tensor
    columns: Tensor
    batch: int  # in block rows
    head: int
    halvings: int


class Relative(NamedTuple):
    projected: Tensor
    q_coords: Tensor
    k_coords: Tensor
    ranges: Tensor
    first_query: int
    queries: int
    table_rows: int


class Scores(NamedTuple):
    scale: float
    gain: float  # on the output: `out_scale / (1 - dropout_p)`
    heads: int
    q_len: int
    kv_len: int
    threshold: int
    function: Function | None
    sinks: Tensor | None
    seed: Tensor | None
    bias: Tensor | None
    bias_places: Places | None
    bias_index: BiasIndex | None
    relative: Relative | None


def places_of(values: Tensor) -> Places:
    return Places(*(stride * (size > 1) for size, stride in zip(values.shape[:2], values.stride(), strict=False)))


def _index_of(bias: Bias) -> BiasIndex | None:
    pattern = bias.pattern
    if pattern is None:
        return None
    rows, columns = (ceil_div(size, pattern.block_size) for size in pattern.shape[-2:])
    (batch, heads), halvings = bias.lead, smaller(columns, pattern.nnz).bit_length()
    return BiasIndex(
        pattern.row_offsets, pattern.column_indices, heads * rows * (batch > 1), rows * (heads > 1), halvings
    )


def _precision(q: Tensor) -> str | None:
    if q.dtype is not torch.float32:
        return None
    # Three tensor-core products recover the accuracy of float32 at several times the rate of its own units.
    return "tf32" if uses_tf32(q.dtype, q.device) else "tf32x3" if card_of(q.device).capability >= 80 else "ieee"


def describe(problem: Problem) -> tuple[Scores, Features]:
    """The arguments and the constants."""
    q, scoring = problem.q, problem.scoring
    bias, relative = scoring.bias, scoring.relative
    scores = Scores(
        scale=scoring.scale,
        gain=scoring.out_scale / (1 - scoring.dropout_p),
        heads=q.shape[1],
        q_len=problem.lengths[0],
        kv_len=problem.lengths[1],
        threshold=0 if scoring.seed is None else drop_threshold(scoring.dropout_p),
        function=scoring.function and arguments_of(scoring.function),
        sinks=scoring.sinks,
        seed=scoring.seed,
        bias=bias and bias.values,
        bias_places=bias and places_of(bias.values),
        bias_index=bias and _index_of(bias),
        relative=relative and Relative(*relative, *relative.projected.shape[2:]),
    )
    is_shaped = any(x is not None for x in (scoring.function, bias, relative))
    return scores, Features(
        raw=not is_shaped and scoring.activation == "softmax" and _precision(q) is None and bool(scoring.scale > 0),
        remainder=needs_remainder(problem),
        precision=_precision(q),
        ptx=card_of(q.device).vendor == "cuda",
        learns=scoring.function is not None and scoring.function.sums is not None,
        activation=scoring.activation,
        terms=0 if relative is None else relative.ranges.shape[0],
        bias_block=0 if bias is None or bias.pattern is None else bias.pattern.block_size,
    )
