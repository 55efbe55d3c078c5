"""Parts of Triton kernels that several operators use."""

import triton
import triton.language as tl


@triton.jit
def aligned(size: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The same size. The compiler then knows its alignment, which masked vector loads need, but not its value."""
    return size // ALIGNMENT * ALIGNMENT


@triton.jit
def bitmap_has(bitmaps: tl.tensor, ids: tl.tensor, i: tl.tensor, j: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Whether entry (i, j) is present in the blocks with these bitmap ids. The three broadcast together."""
    word = (ids.to(tl.int64) * BLOCK + i) * ((BLOCK + 31) // 32) + j // 32
    return (tl.load(bitmaps + word, ids >= 0, other=-1) >> (j % 32)) & 1 != 0


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """In the type that arithmetic is done in."""
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def load_parts(numbers: tl.tensor, offsets: tl.tensor, mask: tl.tensor, COMPLEX: tl.constexpr) -> tl.tuple:
    """The real and imaginary parts. Triton has no complex type, so `numbers` points to the first real part."""
    if COMPLEX:
        return tl.load(numbers + 2 * offsets, mask, 0.0), tl.load(numbers + 2 * offsets + 1, mask, 0.0)
    else:
        return widened(tl.load(numbers + offsets, mask, 0.0)), 0.0


@triton.jit
def add_product(real: tl.tensor, imaginary: tl.tensor, x: tl.tuple, y: tl.tuple, COMPLEX: tl.constexpr) -> tl.tuple:
    if COMPLEX:
        return real + (x[0] * y[0] - x[1] * y[1]), imaginary + (x[0] * y[1] + x[1] * y[0])
    else:
        return real + x[0] * y[0], imaginary


@triton.jit
def store_parts(
    numbers: tl.tensor, offsets: tl.tensor, parts: tl.tuple, mask: tl.tensor, COMPLEX: tl.constexpr
) -> None:
    if COMPLEX:
        tl.store(numbers + 2 * offsets, parts[0], mask)
        tl.store(numbers + 2 * offsets + 1, parts[1], mask)
    else:
        tl.store(numbers + offsets, parts[0].to(numbers.dtype.element_ty), mask)
