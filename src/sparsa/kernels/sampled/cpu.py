"""The sampled product in C++."""

import ctypes
import math
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.pattern_ops import ELEMENT_NAMES
from sparsa.kernels.sampled import dense
from sparsa.kernels.sampled.reference import clear_absent_
from sparsa.pattern import Pattern
from sparsa.runtime.cpp import Library, load_library
from sparsa.runtime.tuning.tuner import tunable

_SOURCE = Path(__file__).with_name("cpu.cpp")
_NARROWEST_PANEL = 8
# The inner dimension is taken this much at a time, so that packed operands stay in cache and sums stay accurate.
_DEPTH = 512
# Time per multiplication against the matrix library's, by block size.
_SLOWDOWN = {1: 4.0, 2: 3.0, 4: 3.0, 8: 1.5}


class _OperandStruct(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("minor_count", "rows", "major", "minor", "row", "step")),
    )


class _ProductStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("stacked_rows", "columns", "out")),
        *((name, ctypes.c_int64) for name in ("batch", "leads", "block_rows", "block_columns", "block_size", "nnz")),
        *((name, ctypes.c_int64) for name in ("depth", "accumulate", "threads")),
    )


@tunable(
    "sampled product",
    dense.describe_product,
    lambda left, _, pattern, __: {"sparse": _sample} | dense.as_candidate(left, pattern),
    written=(3,),
)
def sampled_product(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    """Write the entries of ``left @ right.mT``; see ``op.py`` for the operands."""
    if out.dtype == torch.float32 and dense.is_quicker(
        pattern, left, _SLOWDOWN.get(pattern.block_size, 1.0), traffic=32
    ):
        return dense.sampled_product(left, right, pattern, out)
    _sample(left, right, pattern, out)


def _sample(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    size, inner = pattern.block_size, left.shape[-1]
    library = load_library(_SOURCE, {"ELEMENT": ELEMENT_NAMES[out.dtype]})
    sums = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    tables = (stacked_rows(pattern).data_ptr(), pattern.column_indices.data_ptr(), sums.data_ptr())
    sizes = (len(out), math.prod(pattern.shape[:-2]), *pattern._grid, size, pattern.nnz)
    for start in range(0, inner, _DEPTH):
        parts = [operand[..., start : start + _DEPTH] for operand in (left, right)]
        product = _ProductStruct(*tables, *sizes, parts[0].shape[-1], start > 0, torch.get_num_threads())
        if size >= _NARROWEST_PANEL:
            library.call("multiply_panels", product, *(_packed(library, part, size) for part in parts))
        else:
            parts = [x if x.dtype == torch.float32 and x.stride(-1) == 1 else _packed(library, x, 1) for x in parts]
            library.call("multiply_rows", product, *map(_describe, parts))
    if sums is not out:
        out.copy_(sums)
    clear_absent_(out, pattern)


def _describe(operand: Tensor) -> _OperandStruct:
    return _OperandStruct(operand.data_ptr(), *operand.shape[1:3], *operand.stride())


def _packed(library: Library, operand: Tensor, panel: int) -> Tensor:
    """A float32 copy in which each `panel` rows are one contiguous (depth, panel) matrix."""
    major, minor, rows, depth = operand.shape
    packed = operand.new_empty((major, minor, -(-rows // panel), depth * panel), dtype=torch.float32)
    library.call("pack", _describe(operand), major * minor, depth, panel, packed, torch.get_num_threads())
    return packed
