"""Sparse @ dense with the rows of both shared among ranks."""

import itertools
import secrets
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsa.distributed._group import agreed, all_to_all, gather_numbers
from sparsa.functional.matmul import REDUCTIONS, cast_operands
from sparsa.functional.matmul import matmul as local_matmul
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor, unwrap, wrap
from sparsa.tensor.checks import check_dense
from sparsa.tensor.tracing import untraced

_ROUTES = "distributed routes"


class _Routes(NamedTuple):
    """Which dense rows go where, for one set of the ranks' patterns."""

    token: int  # The same on all ranks exactly when they built theirs together.
    counts: list[int]  # of each rank's dense rows
    pattern: Pattern  # over the rows received
    rows: Tensor  # of this rank's, grouped by the rank that they go to
    sent: list[int]
    received: list[int]


@untraced
def matmul(a: SparseTensor, x: Tensor, group: Any = None, *, reduce: str = "sum") -> Tensor:
    """This rank's rows of `A @ X`. Every rank must call it, and run its backward pass.

    `a` holds any of the rows of `A`, with all of its columns. `x` holds this rank's rows of `X`, which follow those of
    the rank before. A rank is sent only the rows that its columns name. `reduce` is as in `sparsa.matmul`.
    """

    def check() -> tuple[Any, str, list[int]]:
        if not isinstance(a, SparseTensor):
            raise TypeError(f"a must be a sparse tensor, got {type(a).__name__}")
        check_dense("x", x)
        if a.dim() != 2 or x.dim() != 2 or reduce not in REDUCTIONS:
            raise ValueError(
                f"a and x must be matrices and reduce one of {REDUCTIONS}, "
                f"got {tuple(a.shape)}, {tuple(x.shape)} and {reduce!r}"
            )
        values, pattern = unwrap(a)
        values, dense = cast_operands(values, x)
        known = pattern._tables.peek(_ROUTES)
        learns = x.requires_grad and torch.is_grad_enabled()
        description = f"{a.shape[1]} columns, {x.shape[1]} features, {dense.dtype}, gradients {learns}"
        return (values, pattern, dense), description, [len(x), known.token if known else -1]

    (values, pattern, dense), rows = agreed(check, 2, group, x)
    counts, routes = [count for count, _ in rows], pattern._tables.peek(_ROUTES)
    if sum(counts) != a.shape[1]:
        raise ValueError(f"a has {a.shape[1]} columns, but the ranks hold {counts} rows of x")
    if routes is None or routes.counts != counts or any(token != routes.token for _, token in rows):
        with torch.inference_mode(False):
            routes = pattern._tables.put(_ROUTES, _route(pattern, counts, group))
    return local_matmul(wrap(values, routes.pattern), _Gather.apply(dense, routes, group), reduce=reduce)


def _route(pattern: Pattern, counts: list[int], group: Any) -> _Routes:
    size, device, starts = pattern.block_size, pattern.device, [0, *itertools.accumulate(counts)]
    blocks, columns = pattern.column_indices.long().unique(return_inverse=True)
    wanted = (blocks[:, None] * size + torch.arange(size, device=device)).flatten()
    wanted = wanted[wanted < pattern.shape[1]]
    received = torch.searchsorted(wanted, torch.tensor(starts, device=device)).diff().tolist()
    rank, everyone = dist.get_rank(group), gather_numbers([secrets.randbits(62), *received], group, device)
    sent = [row[1 + rank] for row in everyone]
    rows = all_to_all(wanted, received, sent, group) - starts[rank]
    shape = (pattern.shape[0], len(wanted))
    compact = Pattern._from_csr(pattern.row_offsets, columns, shape, size, pattern._bitmap_ids, pattern._bitmaps)
    return _Routes(everyone[0][0], counts, compact, rows, sent, received)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: _Routes, group: Any) -> Tensor:
        ctx.routes, ctx.group, ctx.shape = routes, group, x.shape
        return all_to_all(x.index_select(0, routes.rows), routes.sent, routes.received, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        returned = all_to_all(grad, ctx.routes.received, ctx.routes.sent, ctx.group).to(wide_dtype(grad.dtype))
        return returned.new_zeros(ctx.shape).index_add_(0, ctx.routes.rows, returned).to(grad.dtype), None, None
