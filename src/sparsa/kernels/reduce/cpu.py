"""Row and column reductions, and their adjoint, in C++."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.common.lines import lines_of
from sparsa.kernels.pattern_ops import ELEMENT_NAMES
from sparsa.kernels.reduce.reference import KINDS
from sparsa.pattern import Pattern
from sparsa.runtime.cpp import load_library

_SOURCE = Path(__file__).with_name("cpu.cpp")


class _LinesStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("offsets", "order", "bitmap_ids", "bitmaps")),
        *((name, ctypes.c_int64) for name in ("block_size", "block_lines", "nnz", "extent", "batch", "threads")),
    )


def call_over_lines(source: Path, name: str, pattern: Pattern, columns: bool, first: Tensor, *rest: object) -> None:
    """Call ``name(lines, first, *rest)`` in `source`, built for the dtype of `first`, whose length is the batch."""
    lines = lines_of(pattern, columns)
    tables = (None if table is None else table.data_ptr() for table in lines[:4])
    sizes = (lines.block_size, lines.block_lines, lines.nnz, lines.extent, len(first), torch.get_num_threads())
    library = load_library(source, {"ELEMENT": ELEMENT_NAMES[first.dtype]})
    if library.call(name, _LinesStruct(*tables, *sizes), first, *rest):
        raise MemoryError(f"no memory for a copy of the longest line of {pattern}")


def reduce(values: Tensor, pattern: Pattern, kind: str, columns: bool, out: Tensor) -> None:
    """Write one number for each line."""
    call_over_lines(_SOURCE, "reduce_lines", pattern, columns, values, KINDS.index(kind), out)


def spread(numbers: Tensor, pattern: Pattern, columns: bool, out: Tensor) -> None:
    """Write each line's number to its present entries."""
    call_over_lines(_SOURCE, "spread_lines", pattern, columns, numbers, out)
