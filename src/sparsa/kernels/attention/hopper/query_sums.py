"""The passes around the Gluon backward kernels. The fused one adds the queries' gradient into a float32 sum."""

import triton
import triton.language as tl

from sparsa.kernels.attention.triton.arguments import Tokens, load_rows, store_rows
from sparsa.kernels.attention.triton.backward_kernel import softmax_delta
from sparsa.kernels.attention.triton.scores import exponent_shift
from sparsa.kernels.attention.triton.walk import HIDDEN


@triton.jit
def _rows_of_program(heads: tl.tensor, q_len: tl.tensor) -> tuple[tl.tensor, ...]:
    tiles = tl.cdiv(q_len, 64)
    stream, rows = tl.program_id(0) // tiles, tl.program_id(0) % tiles * 64 + tl.arange(0, 64)
    return stream.to(tl.int64), stream // heads, stream % heads, rows, tiles * 64


@triton.jit
def _sums_of_program(sums: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their addresses, and which exist."""
    features = tl.arange(0, K.padded)[None, :]
    corner = sums + tl.program_id(0).to(tl.int64) * (64 * K.size)
    return corner + tl.arange(0, 64)[:, None] * K.size + features, features < K.size


@triton.jit(do_not_specialize_on_alignment=["lse", "remainders", "grad_lse"], do_not_specialize=["heads", "q_len"])
def attn_bwd_preprocess(
    out: Tokens,
    grad_out: Tokens,
    lse: tl.tensor,
    remainders: tl.tensor,
    grad_lse: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    F: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Clears any `sums`, `(B, H, padded Lq, D)`, and writes `statistics`, `(B, H, 2 or 3, padded Lq)`.

    Those are the shift of the exponent, softmax's delta, and where it is needed the remainder of `lse`.
    """
    stream, batch, head, rows, padded = _rows_of_program(heads, q_len)
    inside, offsets = rows < q_len, stream * q_len + rows
    outputs, grad_outputs = (
        load_rows(out, batch, head, rows, inside, V),
        load_rows(grad_out, batch, head, rows, inside, V),
    )
    shifts = statistics + F.statistics * stream * padded + rows
    tl.store(shifts, exponent_shift(tl.load(lse + offsets, inside, HIDDEN), F.raw))
    products = outputs.to(tl.float32) * grad_outputs.to(tl.float32)
    tl.store(shifts + padded, softmax_delta(products, grad_lse, offsets, inside))
    if F.remainder:
        tl.store(shifts + 2 * padded, tl.load(remainders + offsets, inside, 0.0))
    if sums is not None:
        addresses, exist = _sums_of_program(sums, K)
        tl.store(addresses, 0.0, exist)


@triton.jit(do_not_specialize=["heads", "q_len"])
def attn_bwd_postprocess(
    grad_q: Tokens, sums: tl.tensor, scale: tl.tensor, heads: tl.tensor, q_len: tl.tensor, K: tl.constexpr
) -> None:
    _, batch, head, rows, _padded = _rows_of_program(heads, q_len)
    addresses, exist = _sums_of_program(sums, K)
    store_rows(grad_q, batch, head, rows, rows < q_len, tl.load(addresses, exist) * scale, K)
