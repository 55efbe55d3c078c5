"""The sampled product in plain PyTorch, one gathered block at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.common.lines import clear_absent_
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div

_GATHERED_ELEMENTS = 2**24


def sampled_product(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    """Write the entries of ``left @ right.mT``; see ``plan.py`` for the operands."""
    batch, nnz, size, _ = out.shape
    inner = left.shape[-1]
    left, right = (pad_rows(operand, size).reshape(batch, -1, size, inner) for operand in (left, right))
    lead, rows, columns = pattern._coordinates()
    rows = lead * ceil_div(pattern.shape[-2], size) + rows
    columns = lead * ceil_div(pattern.shape[-1], size) + columns
    # Most devices have no matrix product of integers, and none has one of bools.
    has_matmul = size > 1 and (out.is_floating_point() or out.is_complex())
    wide = wide_dtype(out.dtype)
    step = max(1, _GATHERED_ELEMENTS // (batch * size * inner * (1 if has_matmul else size)))
    for start in range(0, nnz, step):
        part = slice(start, start + step)
        x, y = left[:, rows[part]], right[:, columns[part]]
        if has_matmul:
            out[:, part] = torch.matmul(x, y.mT, out=out.new_empty(0))  # Autocast leaves calls with `out` alone.
        else:
            out[:, part] = (x.to(wide).unsqueeze(-2) * y.to(wide).unsqueeze(-3)).sum(-1)
    clear_absent_(out, pattern)


def pad_rows(operand: Tensor, multiple: int) -> Tensor:
    """The operand with rows of zeros added up to a multiple."""
    missing = -operand.shape[-2] % multiple
    return F.pad(operand, (0, 0, 0, missing)) if missing else operand
