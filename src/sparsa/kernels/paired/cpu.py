"""Sparse @ sparse in C++."""

from pathlib import Path

from torch import Tensor

from sparsa.kernels.common.dtypes import ELEMENT_NAMES, SCALAR_NAMES
from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.paired.problem import Factor
from sparsa.pattern import Pattern
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count
from sparsa.runtime.symbols import smaller

_TERMS_PER_THREAD = 1 << 14
_DOT_COST = 2  # of a term of a dot product, which is looked up first, against one that is simply added


def multiply(left: Factor, right: Factor, pattern: Pattern, out: Tensor) -> None:
    if out.shape[-1] == 1 and out.dtype in SCALAR_NAMES:
        return _multiply_entries(left, right, Factor(out, pattern, False))
    library = load_library(Path(__file__).with_name("cpu.cpp"), {"ELEMENT": ELEMENT_NAMES[out.dtype]})
    sides = [
        (factor.values, lines.offsets, lines.columns, lines.order, lines.nnz, lines.block_rows, factor.transposed)
        for factor, lines in ((left, left.rows()), (right, right.columns()))
    ]
    call_kernel(
        library, "multiply", *sides, stacked_rows(pattern), pattern.column_indices, out, *out.shape[:3], thread_count()
    )


def _multiply_entries(left: Factor, right: Factor, out: Factor) -> None:
    """By the walk with the fewest terms, if rows were all alike. A gradient has one factor far larger than itself."""
    (batch, count), first, second = out.values.shape[:2], left.values.shape[1], right.values.shape[1]
    own, depth = out.rows(), left.stored.shape[-2 if left.transposed else -1]
    rows, leads = own.stacked_rows, own.stacked_rows // own.height
    # A dot product may need a table of the columns, however few of them have entries.
    terms = first * second // (leads * depth)
    along_rows = _DOT_COST * count * second // (leads * own.depth) + leads * own.depth
    along_columns = _DOT_COST * count * first // rows + leads * own.depth + second
    if terms <= smaller(along_rows, along_columns):
        name, sides = "by_rows", [(left, left.rows()), (right, right.rows()), (out, own)]
    elif along_rows <= along_columns:
        name, sides = "by_dots", [(left, left.rows()), (right, right.columns()), (out, own)]
    else:
        name, sides = "by_dots", [(right, right.columns()), (left, left.rows()), (out, out.columns())]
    library = load_library(Path(__file__).with_name("entries.cpp"), {"ELEMENT": SCALAR_NAMES[out.values.dtype]})
    described = [
        (x.values, lines.offsets, lines.columns, lines.order, lines.nnz, lines.height, lines.depth)
        for x, lines in sides
    ]
    threads = smaller(thread_count(), 1 + batch * (terms + count) // _TERMS_PER_THREAD)
    call_kernel(library, name, *described, batch, sides[-1][1].stacked_rows, threads, may_fail=True)
