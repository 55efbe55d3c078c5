"""Sparse @ dense of single entries, in float64 and the complex types."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.triton import add_product, load_parts, store_parts
from sparsa.kernels.matmul.problem import Epilogue, Product
from sparsa.kernels.matmul.triton.segments import segments_of
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.plan import step
from sparsa.runtime.symbols import fixed, smaller

_TERMS, _WIDEST, _LONGEST_SEGMENT = 512, 16, 512


def multiply(product: Product, out: Tensor) -> None:
    (values, structure, dense, epilogue), (batch, leads, height, features) = product, out.shape
    table, splits, count, slots = segments_of(structure, _LONGEST_SEGMENT)
    width = fixed(smaller(1 << (features - 1).bit_length(), _WIDEST))
    inner, tiles = max(4, 16 // width), ceil_div(features, width)
    rows, partials = _TERMS // (inner * width), out.new_empty((batch, slots, features)) if slots else None
    target = out, leads, height, features, *out.stride()[2:]
    launch(
        csr_spmm_wide, batch * tiles * ceil_div(count, rows), (values, values.stride(0)), structure.columns,
        structure.order, (dense, *dense.stride()), (table, count, slots), partials, target, rows, inner, width,
        out.dtype.is_complex,
    )  # fmt: skip
    if slots:
        cuts = splits, splits.shape[0], slots
        launch(spmm_combine_wide, batch * tiles * cuts[1], partials, cuts, target, width, out.dtype.is_complex)
    if not epilogue.is_empty:
        step(Epilogue.apply_in_place, epilogue, out)


@triton.jit
def _place(target: tl.tuple, count: tl.tensor, FEATURES: tl.constexpr) -> tl.tuple:
    """This program's batch entry, its number among `count`, and its features."""
    number, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(target[3], FEATURES)
    return (
        number // tiles // count,
        number // tiles % count,
        number % tiles * FEATURES + tl.arange(0, FEATURES)[None, :],
    )


@triton.jit
def _offsets(target: tl.tuple, batch: tl.tensor, rows: tl.tensor, feature: tl.tensor) -> tl.tensor:
    _, leads, height, features, row_stride, feature_stride = target
    matrix = batch * leads + rows // height
    return matrix * height * features + (rows % height).to(tl.int64) * row_stride + feature * feature_stride


@triton.jit
def csr_spmm_wide(
    values: tl.tuple, columns: tl.tensor, order: tl.tensor, dense: tl.tuple, segments: tl.tuple, partials: tl.tensor,
    target: tl.tuple, ROWS: tl.constexpr, INNER: tl.constexpr, FEATURES: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS segments side by side, and INNER entries of each at a time. A tuple is a tensor, then sizes or strides."""
    table, count, slots = segments
    batch, tile, feature = _place(target, tl.cdiv(count, ROWS), FEATURES)
    number = tile * ROWS + tl.arange(0, ROWS)[:, None]
    rows, first = tl.load(table + 4 * number, number < count, 0), tl.load(table + 4 * number + 1, number < count, 0)
    length = tl.load(table + 4 * number + 2, number < count, 0) - first
    origin = batch * dense[1] + (rows // target[2]).to(tl.int64) * dense[2] + feature * dense[4]
    real = tl.zeros((ROWS, INNER, FEATURES), dense[0].dtype.element_ty)
    imaginary = real
    for start in range(0, tl.max(length), INNER):
        steps = start + tl.arange(0, INNER)[None, :]
        entries, stored = (first + steps)[:, :, None], (steps < length)[:, :, None]
        places = origin[:, None, :] + tl.load(columns + entries, stored, 0).to(tl.int64) * dense[3]
        right = load_parts(dense[0], places, stored & (feature < target[3])[:, None, :], COMPLEX)
        if order is not None:
            entries = tl.load(order + entries, stored, 0)
        left = load_parts(values[0], batch * values[1] + entries, stored, COMPLEX)
        real, imaginary = add_product(real, imaginary, left, right, COMPLEX)
    sums, inside = (tl.sum(real, 1), tl.sum(imaginary, 1)), (number < count) & (feature < target[3])
    if partials is not None:
        slot = tl.load(table + 4 * number + 3, number < count, -1)
        store_parts(partials, (batch * slots + slot) * target[3] + feature, sums, inside & (slot > 0), COMPLEX)
        inside &= slot < 0
    store_parts(target[0], _offsets(target, batch, rows, feature), sums, inside, COMPLEX)


@triton.jit
def spmm_combine_wide(
    partials: tl.tensor, splits: tl.tuple, target: tl.tuple, FEATURES: tl.constexpr, COMPLEX: tl.constexpr
) -> None:
    table, count, slots = splits
    batch, number, feature = _place(target, count, FEATURES)
    real, inside = tl.zeros((1, FEATURES), partials.dtype.element_ty), feature < target[3]
    inside &= tl.load(table + 3 * number + 2) > 0
    imaginary = real
    for slot in range(tl.load(table + 3 * number + 1), tl.load(table + 3 * number + 2)):
        parts = load_parts(partials, (batch * slots + slot) * target[3] + feature, inside, COMPLEX)
        real, imaginary = real + parts[0], imaginary + parts[1]
    offsets = _offsets(target, batch, tl.load(table + 3 * number), feature)
    store_parts(target[0], offsets, (real, imaginary), inside, COMPLEX)
