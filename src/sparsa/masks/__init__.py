"""Attention masks: `Mask` and the functions that build one."""

from sparsa.masks import joining, leading, operations  # noqa: F401  (they register the torch spellings)
from sparsa.masks.blocks import bigbird, random_blocks
from sparsa.masks.chosen import selected
from sparsa.masks.deepspeed import fixed, variable
from sparsa.masks.explicit import from_dense, from_layout
from sparsa.masks.flex import from_flex
from sparsa.masks.function import from_function
from sparsa.masks.grids import axial, neighborhood, swin
from sparsa.masks.lines import global_tokens, longformer, vertical_slash
from sparsa.masks.mask import Mask
from sparsa.masks.packing import documents, padding
from sparsa.masks.prefixes import prefix_lm
from sparsa.masks.selection import top_blocks
from sparsa.masks.tokenwise import ranges, segments
from sparsa.masks.windows import causal, dilated, sliding_window

__all__ = [
    "Mask",
    "axial",
    "bigbird",
    "causal",
    "dilated",
    "documents",
    "fixed",
    "from_dense",
    "from_flex",
    "from_function",
    "from_layout",
    "global_tokens",
    "longformer",
    "neighborhood",
    "padding",
    "prefix_lm",
    "random_blocks",
    "ranges",
    "segments",
    "selected",
    "sliding_window",
    "swin",
    "top_blocks",
    "variable",
    "vertical_slash",
]
