"""How sizes and strided tensors reach the kernels without being specialised on."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_OFFSET = 1 << 58
OFFSET = tl.constexpr(_OFFSET)


def opaque(*numbers: int) -> list[int]:
    """Encodes integers as large multiples of 16, so that Triton compiles one kernel for all their values.

    `do_not_specialize` does not reach into tuples.
    """
    return [(number + _OFFSET) << 4 for number in numbers]


@triton.jit
def small(number: tl.tensor) -> tl.tensor:
    """Decodes an opaque integer that fits 32 bits."""
    return (number >> 4).to(tl.int32)


@triton.jit
def large(number: tl.tensor) -> tl.tensor:
    """Decodes any opaque integer."""
    return (number >> 4) - OFFSET


class Tokens(NamedTuple):
    """A `(B, H, L, D)` tensor with a last stride of 1. The other strides are opaque, in units of the alignment."""

    base: Tensor
    batch: int
    head: int
    token: int


def alignment(*tensors: Tensor) -> int:
    """The number of elements in 16 bytes if every row of every tensor starts at a multiple of that, else 1."""
    bits = addresses = 0
    for x in tensors:
        batch, heads, length, _ = x.shape
        strides = x.stride()
        bits |= strides[0] * (batch > 1) | strides[1] * (heads > 1) | strides[2] * (length > 1)
        addresses |= x.data_ptr()
    size = tensors[0].element_size()
    return 1 if (bits * size | addresses) & 15 else 16 // size


def tokens(x: Tensor, align: int) -> Tokens:
    batch, head, token, _ = x.stride()
    return Tokens(x, *opaque(batch // align, head // align, token // align))


@triton.jit
def _addresses(
    x: Tokens, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    start = batch * large(x.batch) + head * large(x.head) + rows.to(tl.int64) * small(x.token)
    features = tl.arange(0, H.padded)[None, :]
    mask = inside[:, None]
    if H.size != H.padded:
        mask &= features < H.size
    return x.base + (start * H.align)[:, None] + features, mask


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
