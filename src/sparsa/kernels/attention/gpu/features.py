"""A call's `Scoring` as kernel arguments. What is off is None, and compiles to nothing."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from sparsa.kernels.attention.dropout import drop_threshold
from sparsa.kernels.attention.gpu.arguments import opaque
from sparsa.kernels.attention.problem import Bias, Problem
from sparsa.pattern.validate import ceil_div

_PTX = torch.version.hip is None and not triton.knobs.runtime.interpret


@dataclass(frozen=True, eq=False)
class Features:
    """What a kernel is compiled for. Instances are shared, so that they compare and hash by identity."""

    raw: bool  # Scores stay unscaled products, and the scale folds into the exponential.
    precision: str | None  # of float32 products; None for half types
    ptx: bool  # NVIDIA's assembly may be used.
    activation: str
    terms: int
    bias_block: int  # 0 for a dense bias, or none


features_for = functools.cache(Features)


class Places(NamedTuple):
    """Opaque strides, 0 where broadcast. For a sparse bias, only the first two count."""

    batch: int
    head: int
    query: int
    key: int


class BiasIndex(NamedTuple):
    row_offsets: Tensor
    columns: Tensor
    batch: int  # opaque, in block rows
    head: int
    halvings: int


class Relative(NamedTuple):
    projected: Tensor
    q_coords: Tensor
    k_coords: Tensor
    ranges: Tensor
    first_query: int  # opaque, like the rest
    queries: int
    table_rows: int


class Scores(NamedTuple):
    scale: float
    gain: float  # on the output: `out_scale / (1 - dropout_p)`
    heads: int  # opaque, like the other integers
    q_len: int
    kv_len: int
    threshold: int
    softcap: float | None
    slopes: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    bias: Tensor | None
    bias_places: Places | None
    bias_index: BiasIndex | None
    relative: Relative | None


def places_of(values: Tensor) -> Places:
    return Places(
        *opaque(*(stride * (size > 1) for size, stride in zip(values.shape[:4], values.stride(), strict=False)))
    )


def _index_of(bias: Bias) -> BiasIndex | None:
    pattern = bias.pattern
    if pattern is None:
        return None
    rows, columns = (ceil_div(size, pattern.block_size) for size in pattern.shape[-2:])
    batch, heads = bias.lead
    numbers = opaque(heads * rows * (batch > 1), rows * (heads > 1), min(columns, pattern.nnz).bit_length())
    return BiasIndex(pattern.row_offsets, pattern.column_indices, *numbers)


def _precision(dtype: torch.dtype) -> str | None:
    if dtype is not torch.float32:
        return None
    if torch.version.hip is not None:
        return "ieee"
    # Three tensor-core products recover the accuracy of float32 at several times the rate of its own units.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def describe(problem: Problem) -> tuple[Scores, Features, object]:
    """The arguments, the constants, and a key for `launch_known` (None where pointers of any alignment are passed)."""
    scale, softcap, relative, slopes, bias, sinks, activation, out_scale, dropout_p, seed = problem.scoring
    q = problem.q
    _, heads, q_len, _ = q.shape
    numbers = opaque(heads, q_len, problem.k.shape[2], 0 if seed is None else drop_threshold(dropout_p))
    addends: tuple[object, ...] = (None, None, None)
    terms, count, block = None, 0, 0
    if bias is not None:
        addends = bias.values, places_of(bias.values), _index_of(bias)
        block = 0 if bias.pattern is None else bias.pattern.block_size
    if relative is not None:
        terms = Relative(*relative[:4], *opaque(relative.first_query, *relative.projected.shape[2:]))
        count = relative.ranges.shape[0]
    cap = None if softcap is None else float(softcap)
    scores = Scores(float(scale), out_scale / (1 - dropout_p), *numbers, cap, slopes, sinks, seed, *addends, terms)  # type: ignore[arg-type, call-arg]
    precision = _precision(q.dtype)
    shaped = softcap is not None or slopes is not None or bias is not None or relative is not None
    raw = not shaped and scale > 0 and activation == "softmax" and precision is None
    features = features_for(raw, precision, _PTX, activation, count, block)
    if bias is not None or relative is not None:
        return scores, features, None
    pointers = [None if x is None else x.data_ptr() % 16 == 0 for x in (slopes, sinks, seed)]
    return scores, features, (features, q.dtype, cap is None, *pointers)
