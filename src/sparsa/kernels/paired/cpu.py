"""Sparse @ sparse in C++."""

from pathlib import Path

from torch import Tensor

from sparsa.kernels.common.dtypes import ELEMENT_NAMES
from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.paired.problem import Factor
from sparsa.pattern import Pattern
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count


def multiply(left: Factor, right: Factor, pattern: Pattern, out: Tensor) -> None:
    library = load_library(Path(__file__).with_name("cpu.cpp"), {"ELEMENT": ELEMENT_NAMES[out.dtype]})
    sides = [
        (factor.values, lines.offsets, lines.columns, lines.order, lines.nnz, lines.block_rows, factor.transposed)
        for factor, lines in ((left, left.rows()), (right, right.columns()))
    ]
    call_kernel(
        library, "multiply", *sides, stacked_rows(pattern), pattern.column_indices, out, *out.shape[:3], thread_count()
    )
