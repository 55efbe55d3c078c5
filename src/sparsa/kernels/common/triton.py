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
