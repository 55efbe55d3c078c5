"""Attention masks: `Mask` and the functions that build one."""

from sparsa.masks import leading, operations  # noqa: F401  (they register the torch spellings)
from sparsa.masks.explicit import from_dense, from_function, from_layout
from sparsa.masks.lines import global_tokens, longformer, vertical_slash
from sparsa.masks.mask import Mask
from sparsa.masks.packing import documents, padding
from sparsa.masks.prefixes import prefix_lm
from sparsa.masks.windows import causal, dilated, sliding_window

__all__ = [
    "Mask",
    "causal",
    "dilated",
    "documents",
    "from_dense",
    "from_function",
    "from_layout",
    "global_tokens",
    "longformer",
    "padding",
    "prefix_lm",
    "sliding_window",
    "vertical_slash",
]
