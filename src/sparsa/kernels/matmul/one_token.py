"""A linear layer on one token on a CPU, as in decoding. The general route takes longer than the product does."""

import torch
from torch import Tensor

from sparsa.kernels.matmul import cpu
from sparsa.kernels.matmul.problem import structure_of
from sparsa.kernels.pattern_ops import KERNEL_DTYPES
from sparsa.pattern import Pattern
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.cpp import compiler_available
from sparsa.runtime.torch_private.interception import is_eager
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher, needs_gradient


def try_one_token(x: Tensor, values: Tensor, pattern: Pattern, bias: Tensor | None, transposed: bool) -> Tensor | None:
    """`x @ weight.T + bias`, or None for any call that is out of the ordinary, a wrong one included."""
    if not (is_eager(x) and x.is_cpu and not x.is_nested and x.layout is torch.strided):
        return None
    shape, dtype, size = x.shape, x.dtype, pattern.block_size
    if not shape or shape.numel() != shape[-1] or dtype not in KERNEL_DTYPES or len(pattern.shape) != 2:
        return None
    if torch.is_autocast_enabled("cpu") or forced_backend() or not compiler_available():
        return None
    tensors = (x, values) if bias is None else (x, values, bias)
    if not may_skip_dispatcher(tensors) or needs_gradient(tensors):
        return None
    for tensor in tensors:
        if not (tensor.layout is torch.strided and tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()):
            return None
    structure = structure_of(pattern, transposed)
    stored = (structure.nnz,) if size == 1 else (structure.nnz, size, size)
    if shape[-1] != structure.depth or values.shape != stored or not (structure.nnz and structure.offsets.is_cpu):
        return None
    if bias is not None and bias.shape != (structure.height,):
        return None
    out = x.new_empty((1,) * (len(shape) - 1) + (structure.height,))
    cpu.multiply_vector(values, structure, x, bias, out)
    return out
