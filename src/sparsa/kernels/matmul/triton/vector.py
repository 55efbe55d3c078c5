"""Single entries @ one column. Each program takes the same number of entries, wherever rows end.

It sums them along their rows by a scan, and finishes the rows that lie within its span. A second launch adds up, in a
fixed order, the parts of those that do not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.common.structure import Structure
from sparsa.kernels.common.triton import add_product, load_parts, widened
from sparsa.kernels.matmul.problem import Product
from sparsa.kernels.matmul.triton.epilogue import store_finished
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.tables import derived

FEWEST_ENTRIES = 1 << 21  # Fewer are bound by the launches.
_SPAN, _JOINED = 1024, 16
_ONCE = tl.constexpr("evict_first")  # for what is read once, so that L1 keeps the vector


def serves(product: Product, out: Tensor) -> bool:
    structure = product.structure
    is_vector = structure.block_size == 1 and out.shape[1] == 1 and out.shape[3] == 1
    return bool(is_vector and structure.nnz >= FEWEST_ENTRIES and structure.nnz >= structure.height)


def multiply(product: Product, out: Tensor) -> None:
    (values, structure, dense, epilogue), (batch, _, height, _) = product, out.shape
    (starts_row, first_rows), spans = _spans(structure, _SPAN), ceil_div(structure.nnz, _SPAN)
    ends = out.new_empty((batch, spans, 2), dtype=wide_dtype(out.dtype))
    shared = structure.offsets, first_rows, ends, out, epilogue.bias, epilogue.residual, (spans, height, out.stride(2))
    operands = values, structure.columns, structure.order, starts_row, dense, values.stride(0) * (batch > 1)
    sizes = structure.nnz, dense.stride(0), dense.stride(2)
    options = {"SPAN": _SPAN, "ACTIVATION": epilogue.activation_code, "PARTS": 1 + out.dtype.is_complex}
    launch(csr_spmv, batch * spans, *operands, sizes, *shared, **options)
    launch(spmv_join, batch * ceil_div(spans, _JOINED), *shared, JOINED=_JOINED, **options)


@derived
def _spans(structure: Structure, span: int) -> tuple[Tensor, Tensor]:
    """Whether each entry starts a row, and each span's first row. A span has the rows that end in it."""
    offsets, count = structure.offsets, ceil_div(structure.nnz, span)
    starts_row = offsets.new_zeros(count * span + 1, dtype=torch.int8).index_fill_(0, offsets.long(), 1)
    edges = torch.arange(0, (count + 1) * span, span, device=offsets.device)
    first_rows = torch.searchsorted(offsets[1:].long(), edges, right=True, out_int32=True)
    first_rows[:1].zero_()
    return starts_row, first_rows


@triton.jit
def _along_rows(before: tl.tensor, any_before: tl.tensor, own: tl.tensor, any_own: tl.tensor) -> tl.tuple:
    return tl.where(any_own != 0, own, before + own), any_before | any_own


@triton.jit
def _terms(
    values: tl.tensor, columns: tl.tensor, order: tl.tensor, dense: tl.tensor, stride: tl.tensor, entries: tl.tensor,
    exist: tl.tensor, PARTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    column = tl.load(columns + entries, exist, 0, eviction_policy=_ONCE)
    if PARTS == 2:
        places = entries if order is None else tl.load(order + entries, exist, 0, eviction_policy=_ONCE)
        left = load_parts(values, places.to(tl.int64), exist, True)
        return add_product(0.0, 0.0, left, load_parts(dense, column.to(tl.int64) * stride, exist, True), True)
    else:
        if order is None:
            left = tl.load(values + entries, exist, 0.0, eviction_policy=_ONCE)
        else:
            left = tl.load(values + tl.load(order + entries, exist, 0, eviction_policy=_ONCE), exist, 0.0)
        return (widened(left) * widened(tl.load(dense + column.to(tl.int64) * stride, exist, 0.0)),)


@triton.jit
def csr_spmv(
    values: tl.tensor, columns: tl.tensor, order: tl.tensor, starts_row: tl.tensor, dense: tl.tensor,
    values_batch: tl.tensor, operands: tl.tuple, offsets: tl.tensor, first_rows: tl.tensor, ends: tl.tensor,
    out: tl.tensor, bias: tl.tensor, residual: tl.tensor, sizes: tl.tuple, SPAN: tl.constexpr, ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`ends` gets the sums of the span's first and last rows. A complex number has two PARTS, and no epilogue."""
    nnz, dense_batch, stride = operands
    spans, height, pitch = sizes
    batch, span, lanes = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans, tl.arange(0, SPAN)
    first, top, bottom = span * SPAN, tl.load(first_rows + span), tl.load(first_rows + span + 1)
    values, dense = values + batch * values_batch * PARTS, dense + batch * dense_batch * PARTS
    is_first = tl.load(starts_row + first + lanes, eviction_policy=_ONCE)
    if span < spans - 1:  # With no bound, the loads are wide.
        terms = _terms(values, columns, order, dense, stride, first + lanes, True, PARTS)
    else:
        terms = _terms(values, columns, order, dense, stride, first + lanes, lanes < nnz - first, PARTS)
    ends += 2 * PARTS * tl.program_id(0).to(tl.int64)
    for part in tl.static_range(PARTS):
        sums = tl.associative_scan((terms[part], is_first), 0, _along_rows)[0]
        tl.store(ends + PARTS + part + 0 * lanes, sums, lanes == SPAN - 1)
        for row in range(top, bottom, SPAN // 8):
            rows = row + tl.arange(0, SPAN // 8)
            start, stop = tl.load(offsets + rows, rows < bottom, 0), tl.load(offsets + rows + 1, rows < bottom, 0)
            totals = tl.where(stop > start, tl.gather(sums, tl.maximum(stop - 1 - first, 0), 0), 0.0)
            tl.store(ends + part + 0 * rows, totals, rows == top)
            places, is_whole = batch * height + rows.to(tl.int64) * pitch, (rows < bottom) & (start >= first)
            store_finished(totals, out, bias, residual, places * PARTS + part, rows, is_whole, ACTIVATION, height)


@triton.jit
def spmv_join(
    offsets: tl.tensor, first_rows: tl.tensor, ends: tl.tensor, out: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    sizes: tl.tuple, SPAN: tl.constexpr, JOINED: tl.constexpr, ACTIVATION: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    spans, height, pitch = sizes
    programs = tl.cdiv(spans, JOINED)
    batch, span = (
        (tl.program_id(0) // programs).to(tl.int64),
        tl.program_id(0) % programs * JOINED + tl.arange(0, JOINED),
    )
    rows = tl.load(first_rows + span, span < spans, 0)
    ends_here = rows < tl.load(first_rows + span + 1, span < spans, 0)
    earlier = tl.where(ends_here, span - tl.load(offsets + rows, ends_here, 0) // SPAN, 0)
    places = (batch * height + rows.to(tl.int64) * pitch) * PARTS
    for part in tl.static_range(PARTS):
        own = ends + 2 * PARTS * (batch * spans + span) + part
        totals = tl.load(own, earlier > 0, 0.0)
        for done in range(0, tl.max(earlier), 64):
            back = 1 + done + tl.arange(0, 64)[None, :]
            totals += tl.sum(tl.load(own[:, None] + (1 - 2 * back) * PARTS, back <= earlier[:, None], 0.0), 1)
        store_finished(totals, out, bias, residual, places + part, rows, earlier > 0, ACTIVATION, height)
