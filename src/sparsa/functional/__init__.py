"""Public operations. Importing a module registers its PyTorch spellings."""

from sparsa.functional import (  # noqa: F401
    attention_torch,
    leading,
    linear,
    matmul,
    pointwise,
    reduce,
    softmax,
    summaries,
    updates,
)
