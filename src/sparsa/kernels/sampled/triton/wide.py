"""The sampled product of single entries, in float64 and the complex types. Its tiles have not been tuned on a GPU."""

import math

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.common.triton import add_product, load_parts, store_parts
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.symbols import fixed, smaller

_TERMS, _DEEPEST = 512, 32


def sampled_product(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    depth = fixed(smaller(1 << (left.shape[3] - 1).bit_length(), _DEEPEST))
    left, right = (x if x.stride(3) == 1 else x.contiguous() for x in (left, right))
    sizes = out.shape[1], math.prod(pattern.shape[:-2]), *left.shape[1:]
    launch(
        csr_sddmm_wide, out.shape[0] * ceil_div(out.shape[1], _TERMS // depth),
        *((x, *x.stride()[:3]) for x in (left, right)), out, stacked_rows(pattern), pattern.column_indices, sizes,
        _TERMS // depth, depth, out.dtype.is_complex,
    )  # fmt: skip


@triton.jit
def csr_sddmm_wide(
    left: tl.tuple, right: tl.tuple, out: tl.tensor, row_indices: tl.tensor, column_indices: tl.tensor, sizes: tl.tuple,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """An operand is a tensor and its first three strides."""
    nnz, leads, minor_count, height, inner = sizes
    number, programs = tl.program_id(0).to(tl.int64), tl.cdiv(nnz, GROUP)
    batch, entries = number // programs, number % programs * GROUP + tl.arange(0, GROUP)
    rows = tl.load(row_indices + entries, entries < nnz, 0).to(tl.int64)
    columns = tl.load(column_indices + entries, entries < nnz, 0).to(tl.int64)
    matrix = batch * leads + rows // height
    x = matrix // minor_count * left[1] + matrix % minor_count * left[2] + rows % height * left[3]
    y = matrix // minor_count * right[1] + matrix % minor_count * right[2] + columns * right[3]
    real = tl.zeros((GROUP, DEPTH), out.dtype.element_ty)
    imaginary = real
    for start in range(0, inner, DEPTH):
        steps = start + tl.arange(0, DEPTH)[None, :]
        first = load_parts(left[0], x[:, None] + steps, steps < inner, COMPLEX)
        second = load_parts(right[0], y[:, None] + steps, steps < inner, COMPLEX)
        real, imaginary = add_product(real, imaginary, first, second, COMPLEX)
    store_parts(out, batch * nnz + entries, (tl.sum(real, 1), tl.sum(imaginary, 1)), entries < nnz, COMPLEX)
