"""Public operations. Importing a module registers its PyTorch spellings."""

from sparsa.functional import (  # noqa: F401
    attention,
    einsum,
    extremes,
    indexed,
    leading,
    linear,
    lookups,
    masked_matmul,
    matmul,
    matrices,
    memory,
    pointwise,
    reduce,
    rows,
    shapes,
    softmax,
    summaries,
    updates,
)
