"""The passes around the Gluon backward kernel, which adds the queries' gradient into a float32 sum."""

import triton
import triton.language as tl

from sparsa.kernels.attention.gpu.arguments import Tokens, load_rows, small, store_rows
from sparsa.kernels.attention.gpu.backward_kernel import softmax_correction
from sparsa.kernels.attention.gpu.scores import exponent_origin
from sparsa.kernels.attention.gpu.walk import HIDDEN


@triton.jit
def _rows_of_program(heads: tl.tensor, q_len: tl.tensor) -> tuple[tl.tensor, ...]:
    tiles = tl.cdiv(small(q_len), 64)
    stream, rows = tl.program_id(0) // tiles, tl.program_id(0) % tiles * 64 + tl.arange(0, 64)
    return stream.to(tl.int64), stream // small(heads), stream % small(heads), rows, tiles * 64


@triton.jit
def _sums_of_program(sums: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (
        sums
        + tl.program_id(0).to(tl.int64) * (64 * SIZE)
        + tl.arange(0, 64)[:, None] * SIZE
        + tl.arange(0, SIZE)[None, :]
    )


@triton.jit(do_not_specialize_on_alignment=["lse", "grad_lse"])
def prepare(
    out: Tokens,
    grad_out: Tokens,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    RAW: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """Clears `sums`, `(B, H, padded Lq, D)`, and writes `statistics`, `(B, H, 2, padded Lq)`."""
    stream, batch, head, rows, padded = _rows_of_program(heads, q_len)
    inside, offsets = rows < small(q_len), stream * small(q_len) + rows
    outputs, grad_outputs = (
        load_rows(out, batch, head, rows, inside, H),
        load_rows(grad_out, batch, head, rows, inside, H),
    )
    origins = statistics + 2 * stream * padded + rows
    tl.store(origins, exponent_origin(tl.load(lse + offsets, inside, HIDDEN), RAW))
    products = outputs.to(tl.float32) * grad_outputs.to(tl.float32)
    tl.store(origins + padded, softmax_correction(products, grad_lse, offsets, inside))
    tl.store(_sums_of_program(sums, H.size), 0.0)


@triton.jit
def finish(
    grad_q: Tokens, sums: tl.tensor, scale: tl.tensor, heads: tl.tensor, q_len: tl.tensor, H: tl.constexpr
) -> None:
    _, batch, head, rows, _padded = _rows_of_program(heads, q_len)
    store_rows(grad_q, batch, head, rows, rows < small(q_len), tl.load(_sums_of_program(sums, H.size)) * scale, H)
