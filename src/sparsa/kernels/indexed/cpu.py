"""Following a sparse index in C++."""

from pathlib import Path

from torch import Tensor

from sparsa.kernels.common.lines import lines_of
from sparsa.kernels.indexed.problem import Lookup, block_numbers, corners
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count


def follow(lookup: Lookup, out: Tensor) -> None:
    pattern, table, lines = lookup.pattern, lookup.table, lines_of(lookup.pattern, False)
    call_kernel(
        load_library(Path(__file__).with_name("cpu.cpp")), "locate", out.copy_(lookup.indices), lookup.flags,
        corners(pattern, lookup.dim, table.shape[:-2]), lines.bitmap_ids, lines.bitmaps, lines.nnz, lines.block_size,
        lookup.axis, lookup.lead_stride, table.shape[lookup.dim], table.row_offsets, table.column_indices,
        block_numbers(table), *table._grid, table.block_size, thread_count(),
    )  # fmt: skip
