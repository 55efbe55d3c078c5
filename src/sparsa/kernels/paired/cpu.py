"""Sparse @ sparse in C++."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.common.structure import Structure
from sparsa.kernels.paired.problem import Factor
from sparsa.kernels.pattern_ops import ELEMENT_NAMES
from sparsa.pattern import Pattern
from sparsa.runtime.cpp import load_library

_SOURCE = Path(__file__).with_name("cpu.cpp")


class _Side(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "offsets", "inner", "order")),
        *((name, ctypes.c_int64) for name in ("nnz", "lines", "transposed")),
    )


def _side(factor: Factor, lines: Structure) -> _Side:
    pointers = [None if x is None else x.data_ptr() for x in (factor.values, lines.offsets, lines.columns, lines.order)]
    return _Side(*pointers, lines.nnz, lines.block_rows, factor.transposed)


def multiply(left: Factor, right: Factor, pattern: Pattern, out: Tensor) -> None:
    load_library(_SOURCE, {"ELEMENT": ELEMENT_NAMES[out.dtype]}).call(
        "multiply", _side(left, left.rows()), _side(right, right.columns()), stacked_rows(pattern),
        pattern.column_indices, out, *out.shape[:3], torch.get_num_threads(),
    )  # fmt: skip
