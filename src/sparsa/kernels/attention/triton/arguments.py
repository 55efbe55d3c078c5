"""How strided tensors reach the kernels. Integers inside a tuple are not specialised on, so one kernel serves all."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention import problem

NO_TOKEN = tl.constexpr(problem.NO_TOKEN)


class Tokens(NamedTuple):
    """A `(B, H, L, D)` tensor with a last stride of 1. The other strides are in units of the alignment."""

    base: Tensor
    batch: int
    head: int
    token: int
    order: Tensor | None  # the `tokens` of an `Order`


def tokens(x: Tensor, align: int, order: problem.Order | None) -> Tokens:
    batch, head, token, _ = x.stride()
    return Tokens(x, batch // align, head // align, token // align, order and order.tokens)


@triton.jit
def _addresses(
    x: Tokens, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if x.order is not None:
        rows = tl.load(x.order + rows, inside, NO_TOKEN)
        inside = rows != NO_TOKEN
    start = batch * x.batch.to(tl.int64) + head * x.head.to(tl.int64) + rows.to(tl.int64) * x.token
    features = tl.arange(0, H.padded)[None, :]
    mask = inside[:, None]
    if H.size != H.padded:
        mask &= features < H.size
    return x.base + (start * H.align)[:, None] + features, mask


@triton.jit
def load_run(
    x: Tokens, batch: tl.tensor, head: tl.tensor, first: tl.tensor, rows: tl.tensor, inside: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """As `load_rows` with no order, for `rows` that count from `first`. A loop can then keep their addresses."""
    addresses, mask = _addresses(x, batch, head, rows, inside, H)
    return tl.load(addresses + first * x.token.to(tl.int64) * H.align, mask, 0.0)


@triton.jit
def zero_rows(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def load_rows(
    x: Tokens, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """The vectors of some tokens, padded with zeros. `H` is their `HeadShape`; `head` may differ by row."""
    addresses, mask = _addresses(x, batch, head, rows, inside, H)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def store_rows(
    x: Tokens, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, values: tl.tensor, H: tl.constexpr
) -> None:
    addresses, mask = _addresses(x, batch, head, rows, inside, H)
    tl.store(addresses, values.to(x.base.dtype.element_ty), mask)


@triton.jit
def add_to_rows(
    x: Tokens, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, values: tl.tensor, H: tl.constexpr
) -> None:
    addresses, mask = _addresses(x, batch, head, rows, inside, H)
    tl.atomic_add(addresses, values, mask, sem="relaxed")
