"""Sparse @ sparse in Triton.

Large blocks go to tensor cores, over a list of those that match. Single entries add their terms into the result's rows,
unless dot products have fewer terms. Those, and small blocks, search a row and a column for what they share.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.dtypes import dot_precision
from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.common.triton import add_product, load_parts, store_parts, widened
from sparsa.kernels.paired.problem import Factor, stored_pairs
from sparsa.pattern import Pattern
from sparsa.pattern.gpu_kernels import LANES, count_below, meeting
from sparsa.pattern.pattern import offsets_of
from sparsa.pattern.products import partners_of
from sparsa.pattern.validate import ceil_div, check_block_count
from sparsa.runtime.env import is_capturing, is_deterministic
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.plan import observed
from sparsa.runtime.symbols import smaller

_SEARCHED_ELEMENTS = 128  # for each program
_DOT_COST = 4  # of a step of a dot product, against a term that is added into its row
_MOST_TERMS = 1 << 39  # that one launch has programs for


def multiply(left: Factor, right: Factor, pattern: Pattern, out: Tensor) -> None:
    batch, size, counts = out.shape[0], int(pattern.block_size), (left.stored.nnz, right.stored.nnz, pattern.nnz)
    flips = {"LEFT_TRANSPOSED": left.transposed, "RIGHT_TRANSPOSED": right.transposed}
    if size >= 16:
        tile, half = min(size, 64 if out.dtype == torch.float32 else 128), out.element_size() == 2
        pairs = _pair_list(left.stored, right.stored, pattern, (left.transposed, right.transposed))
        launch(
            paired_dot_kernel, batch * pattern.nnz * (size // tile) ** 2, left.values, right.values, out,
            *pairs, *counts, BLOCK=size, TILE=tile, DEPTH=min(size, 64 if half else 32),
            PRECISION=dot_precision(out.dtype, out.device), num_warps=max(1, tile // 16), num_stages=2, **flips,
        )  # fmt: skip
        return
    if size == 1 and _add_by_rows(left, right, pattern, out):
        return
    rows, columns, group = left.rows(), right.columns(), max(1, _SEARCHED_ELEMENTS // size**2)
    launch(
        paired_search_kernel, batch * ceil_div(pattern.nnz, group), left.values, right.values, out,
        rows.offsets, rows.columns, rows.order, columns.offsets, columns.columns, columns.order,
        stacked_rows(pattern), pattern.column_indices, *counts, rows.block_rows, columns.block_rows,
        BLOCK=size, GROUP=group, COMPLEX=out.dtype.is_complex, num_warps=1 if size > 1 else 4, **flips,
    )  # fmt: skip


def _add_by_rows(left: Factor, right: Factor, pattern: Pattern, out: Tensor) -> bool:
    """Plans nothing where dot products serve better. A gradient has one factor far larger than itself."""
    if is_deterministic() or is_capturing():  # Atomics add in no fixed order, and counting the terms is a wait.
        return False
    (batch, count), first, second = out.shape[:2], left.stored.nnz, right.stored.nnz
    rows, depth = pattern.row_offsets.shape[0] - 1, left.stored.shape[-2 if left.transposed else -1]
    leads = rows // pattern.shape[-2]
    most = _DOT_COST * count * (1 + smaller(first // rows, second // (leads * pattern.shape[-1])))
    if first * second // (leads * depth) > most:  # The terms, if rows were all alike.
        return False
    partners, terms = _terms(left.stored, right.stored, (left.transposed, right.transposed))
    if terms > most or batch * terms > _MOST_TERMS:
        return False
    sums = out.new_zeros(out.shape, dtype=torch.float32) if out.element_size() == 2 else out.zero_()
    own, other = left.rows(), right.rows()
    launch(
        paired_rows_kernel, batch * ceil_div(terms, LANES.value), left.values, right.values, sums, partners, own.order,
        other.columns, other.order, pattern.row_offsets, pattern.column_indices, (first, second, count), terms,
        out.dtype.is_complex,
    )  # fmt: skip
    if sums is not out:
        out.copy_(sums)
    return True


@observed
def _terms(left: Pattern, right: Pattern, flips: tuple[bool, bool]) -> tuple[tuple[Tensor, ...], int]:
    """The partners of each left entry, and how many there are in all."""

    def build() -> tuple[tuple[Tensor, ...], int]:
        partners = partners_of(*(one.mT if flip else one for one, flip in zip((left, right), flips, strict=True)))
        return partners, int(partners[0][-1])

    return left._cached_with(right, ("terms", flips), build)


@observed
def _pair_list(left: Pattern, right: Pattern, pattern: Pattern, flips: tuple[bool, bool]) -> tuple[Tensor, Tensor]:
    """For each block of the result, a range of (left block, right block) pairs."""

    def build() -> tuple[Tensor, Tensor]:
        parts = [torch.stack([x.int() for x in pairs], 1) for pairs in stored_pairs(left, right, pattern, flips)]
        table = torch.cat([pattern.row_offsets.new_zeros(0, 3), *parts])
        check_block_count(len(table))
        blocks, order = table[:, 2].sort(stable=True)
        return offsets_of(blocks, pattern.nnz), table[order, :2].contiguous()

    return pattern._cached_with((left, right), ("pairs", flips), build)


@triton.jit(do_not_specialize=["terms"])
def paired_rows_kernel(
    left: tl.tensor, right: tl.tensor, sums: tl.tensor, partners: tl.tuple, left_order: tl.tensor,
    right_columns: tl.tensor, right_order: tl.tensor, offsets: tl.tensor, columns: tl.tensor, counts: tl.tuple,
    terms: tl.tensor, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane takes one term, however long its row is. Neighbours mostly search the same row of the result."""
    programs = tl.cdiv(terms.to(tl.int64), LANES)
    batch, at = tl.program_id(0) // programs, tl.program_id(0) % programs * LANES + tl.arange(0, LANES)
    exist = at < terms
    x, y, row = meeting(partners, 0, counts[0], at, exist)
    wanted, first = tl.load(right_columns + y, exist, 0), tl.load(offsets + row)
    length = tl.load(offsets + row + 1) - first
    place = count_below(columns + first, length, wanted)
    met = exist & (tl.load(columns + first + place, place < length, -1) == wanted)
    if left_order is not None:
        x = tl.load(left_order + x, met, 0)
    if right_order is not None:
        y = tl.load(right_order + y, met, 0)
    x, y = load_parts(left, batch * counts[0] + x, met, COMPLEX), load_parts(right, batch * counts[1] + y, met, COMPLEX)
    term, place = add_product(0.0, 0.0, x, y, COMPLEX), batch * counts[2] + first + place
    for part in tl.static_range(2 if COMPLEX else 1):
        tl.atomic_add(sums + (2 * place + part if COMPLEX else place), term[part], met, sem="relaxed")


@triton.jit(do_not_specialize=["left_nnz", "right_nnz", "nnz"])
def paired_dot_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, offsets: tl.tensor, pairs: tl.tensor, left_nnz: tl.tensor,
    right_nnz: tl.tensor, nnz: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr, LEFT_TRANSPOSED: tl.constexpr, RIGHT_TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    PARTS: tl.constexpr = BLOCK // TILE
    STEPS: tl.constexpr = BLOCK // DEPTH
    number, part = (tl.program_id(0) // (PARTS * PARTS)).to(tl.int64), tl.program_id(0) % (PARTS * PARTS)
    batch, first = number // nnz, tl.load(offsets + number % nnz)
    i, j = part // PARTS * TILE + tl.arange(0, TILE)[:, None], part % PARTS * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for step in range((tl.load(offsets + number % nnz + 1) - first) * STEPS):
        pair, k = pairs + (first + step // STEPS).to(tl.int64) * 2, step % STEPS * DEPTH + tl.arange(0, DEPTH)
        x = left + (batch * left_nnz + tl.load(pair)) * (BLOCK * BLOCK)
        y = right + (batch * right_nnz + tl.load(pair + 1)) * (BLOCK * BLOCK)
        x = tl.load(x + _within(i, k[None, :], BLOCK, LEFT_TRANSPOSED))
        y = tl.load(y + _within(k[:, None], j, BLOCK, RIGHT_TRANSPOSED))
        sums = tl.dot(x, y, sums, input_precision=PRECISION)
    tl.store(out + number * (BLOCK * BLOCK) + i * BLOCK + j, sums.to(out.dtype.element_ty))


@triton.jit
def _within(row: tl.tensor, column: tl.tensor, BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return column * BLOCK + row if TRANSPOSED else row * BLOCK + column


@triton.jit(do_not_specialize=["left_nnz", "right_nnz", "nnz", "block_rows", "block_columns"])
def paired_search_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, left_offsets: tl.tensor, left_inner: tl.tensor,
    left_order: tl.tensor, right_offsets: tl.tensor, right_inner: tl.tensor, right_order: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, left_nnz: tl.tensor, right_nnz: tl.tensor, nnz: tl.tensor, block_rows: tl.tensor,
    block_columns: tl.tensor, BLOCK: tl.constexpr, GROUP: tl.constexpr, LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each of GROUP blocks walks the shorter of its row and its column, and looks each entry up in the other."""
    programs = tl.cdiv(nnz, GROUP)
    batch = (tl.program_id(0) // programs).to(tl.int64)
    blocks = (tl.program_id(0) % programs).to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None]
    row = tl.load(rows + blocks, blocks < nnz, 0)
    column = row // block_rows * block_columns + tl.load(columns + blocks, blocks < nnz, 0)
    a, b = tl.load(left_offsets + row), tl.load(right_offsets + column)
    a_count, b_count = tl.load(left_offsets + row + 1) - a, tl.load(right_offsets + column + 1) - b
    walks_left = a_count <= b_count
    walked, searched = (
        tl.where(walks_left, left_inner + a, right_inner + b),
        tl.where(walks_left, right_inner + b, left_inner + a),
    )
    steps, length = tl.where(blocks < nnz, tl.minimum(a_count, b_count), 0), tl.maximum(a_count, b_count)
    halvings = (tl.max(length).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126
    elements = tl.arange(0, BLOCK * BLOCK)[None, :]
    real = widened(tl.zeros((GROUP, BLOCK * BLOCK), out.dtype.element_ty))
    imaginary = real
    for step in range(tl.max(steps)):
        wanted, at = tl.load(walked + step, step < steps, -1), tl.zeros_like(length)
        for halving in range(tl.minimum(halvings, 31) - 1, -1, -1):
            leap = at + (1 << halving)
            within = (step < steps) & (leap < length)
            at = tl.where(within & (tl.load(searched + leap, within, 0) <= wanted), leap, at)
        met = (step < steps) & (tl.load(searched + at, step < steps, 0) == wanted)
        x, y = a + tl.where(walks_left, step, at), b + tl.where(walks_left, at, step)
        if left_order is not None:
            x = tl.load(left_order + x, met, 0)
        if right_order is not None:
            y = tl.load(right_order + y, met, 0)
        x_block, y_block = (batch * left_nnz + x) * (BLOCK * BLOCK), (batch * right_nnz + y) * (BLOCK * BLOCK)
        for k in tl.static_range(BLOCK):
            first = load_parts(left, x_block + _within(elements // BLOCK, k, BLOCK, LEFT_TRANSPOSED), met, COMPLEX)
            second = load_parts(right, y_block + _within(k, elements % BLOCK, BLOCK, RIGHT_TRANSPOSED), met, COMPLEX)
            real, imaginary = add_product(real, imaginary, first, second, COMPLEX)
    store_parts(out, (batch * nnz + blocks) * (BLOCK * BLOCK) + elements, (real, imaginary), blocks < nnz, COMPLEX)
