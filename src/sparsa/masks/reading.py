"""The ops through which a traced graph reads a mask."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.common.patterns import Outline, define_pattern_op
from sparsa.pattern import Pattern
from sparsa.support.support import Support
from sparsa.tensor.tracing import traced


def _build_pattern(row_offsets: Tensor, program: Tensor, rest: list[Tensor], shape: list[int], size: int) -> Pattern:
    return Support.from_tensors([program, row_offsets, *rest], shape).pattern(size).to(row_offsets.device)


_mask_pattern = define_pattern_op(
    "mask_pattern(Tensor row_offsets, Tensor program, Tensor[] rest, SymInt[] shape, int block_size)",
    _build_pattern,
    lambda row_offsets, program, rest, shape, size: Outline(shape, size, size > 1),
)


@traced
def pattern_tensors(mask: Any) -> tuple[Tensor, ...]:
    """The tensors of `mask.pattern`."""
    program, row_offsets, *rest = mask._tensors
    return _mask_pattern(row_offsets, program, rest, mask.shape, mask.block_size)._tensors


torch.library.define(
    "sparsa::mask_to_dense", "(Tensor[] mask, SymInt[] shape) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)


@torch.library.impl("sparsa::mask_to_dense", "default")
def _mask_to_dense(tensors: list[Tensor], shape: list[int]) -> Tensor:
    return Support.from_tensors(tensors, shape).to_dense(tensors[1].device)


@torch.library.register_fake("sparsa::mask_to_dense")
def _fake_mask_to_dense(tensors: list[Tensor], shape: list[int]) -> Tensor:
    return tensors[1].new_empty(shape, dtype=torch.bool)
