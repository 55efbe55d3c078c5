"""`import sparsa.compat.blksprs as bs` runs programs written for blksprs 2.5, on CPUs as well as GPUs.

It also has the functions and keywords that 2.6 added.
A compressed tensor is `(blocks, b, b)`, and goes with a layout `(batch, block rows, block columns)`.
"""

from sparsa.compat.blksprs import layouting, ops, utils
from sparsa.compat.blksprs._packed import BlksprsTensor

__version__ = "2.5"
__all__ = ["BlksprsTensor", "layouting", "ops", "utils"]
