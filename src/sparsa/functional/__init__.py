"""Public operations. Importing a module registers its PyTorch spellings."""

from sparsa.functional import (  # noqa: F401
    attention,
    indexed,
    leading,
    linear,
    matmul,
    memory,
    pointwise,
    reduce,
    rows,
    shapes,
    softmax,
    summaries,
    updates,
)
