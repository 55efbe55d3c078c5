"""The operators over lines in C++."""

from pathlib import Path

from torch import Tensor

from sparsa.kernels.common.dtypes import ELEMENT_NAMES, SCALAR_NAMES
from sparsa.kernels.common.lines import lines_of
from sparsa.kernels.lines.reference import KINDS
from sparsa.pattern import Pattern
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count


def _call(source: str, name: str, pattern: Pattern, columns: bool, first: Tensor, *rest: object) -> None:
    """Calls ``name(lines, first, *rest)``, built for the dtype of `first`, whose length is the batch."""
    if first.dtype not in ELEMENT_NAMES:
        defines = {"ELEMENT": SCALAR_NAMES[first.dtype], "IS_COMPLEX": first.dtype.is_complex}
        library, own = load_library(Path(__file__).with_name("entries.cpp"), defines), lines_of(pattern, columns)
        described = own.offsets, own.order, own.block_lines, own.nnz, first.shape[0], thread_count()
        return call_kernel(library, name, described, first, *rest)
    library = load_library(Path(__file__).with_name(source), {"ELEMENT": ELEMENT_NAMES[first.dtype]})
    *lines, _length = lines_of(pattern, columns)
    call_kernel(library, name, (*lines, first.shape[0], thread_count()), first, *rest, may_fail=True)


def reduce(values: Tensor, pattern: Pattern, kind: str, columns: bool, out: Tensor) -> None:
    _call("reduce.cpp", "reduce_lines", pattern, columns, values, KINDS.index(kind), out)


def spread(numbers: Tensor, pattern: Pattern, columns: bool, out: Tensor) -> None:
    _call("reduce.cpp", "spread_lines", pattern, columns, numbers, out)


def softmax(values: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    _call("softmax.cpp", "softmax_forward", pattern, columns, values, log, out)


def softmax_backward(grad: Tensor, result: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    _call("softmax.cpp", "softmax_backward", pattern, columns, grad, result, log, out)
