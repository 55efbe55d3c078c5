"""Sparse @ sparse in plain PyTorch, a chunk of matching blocks at a time."""

import torch
from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.paired.problem import Factor, stored_pairs
from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import chunks
from sparsa.runtime.autocast import without_autocast


def multiply(left: Factor, right: Factor, pattern: Pattern, out: Tensor) -> None:
    size, sums = pattern.block_size, torch.zeros_like(out, dtype=wide_dtype(out.dtype))
    # Most devices have no matrix product of integers.
    has_matmul = size > 1 and (out.is_floating_point() or out.is_complex())
    for pairs in stored_pairs(left.stored, right.stored, pattern, (left.transposed, right.transposed)):
        for part in chunks(len(pairs.keys), len(out) * size ** (2 if has_matmul else 3)):
            x, y = _blocks(left, pairs.left[part]).to(sums.dtype), _blocks(right, pairs.right[part]).to(sums.dtype)
            with without_autocast(out.device):
                terms = x @ y if has_matmul else (x[..., None] * y[..., None, :, :]).sum(-2, dtype=sums.dtype)
            sums.index_add_(1, pairs.keys[part], terms)
    out.copy_(sums)


def _blocks(factor: Factor, numbers: Tensor) -> Tensor:
    blocks = factor.values[:, numbers]
    return blocks.mT if factor.transposed else blocks
