"""Sparse tensors, fused sparse attention and sparse layers for PyTorch."""

from sparsa import distributed, hf, io, jagged, linalg, masks, nn
from sparsa.compiler.compiling import Explanation, compile, explain
from sparsa.compiler.export.api import export, load_exported
from sparsa.compiler.profiling import Profile, profile
from sparsa.functional.attention import Relative, attention
from sparsa.functional.linear import linear
from sparsa.functional.masked_matmul import masked_matmul
from sparsa.functional.matmul import matmul
from sparsa.functional.matrices import diag, eye
from sparsa.functional.rows import map_rows, outer_add
from sparsa.functional.shapes import merge_heads, split_heads
from sparsa.masks import Mask
from sparsa.nn.checkpoint import load_state_dict
from sparsa.nn.densifying import densify
from sparsa.nn.pruning import prune
from sparsa.nn.regrowth import regrow
from sparsa.pattern import Pattern
from sparsa.runtime.backend import backend
from sparsa.runtime.tuning.tuner import tune
from sparsa.tensor import BlockSparseTensor, SparseCSRTensor, SparseTensor, from_edge_index, from_scipy, from_torch

__version__ = "0.1.0"
__all__ = [
    "BlockSparseTensor",
    "Explanation",
    "Mask",
    "Pattern",
    "Profile",
    "Relative",
    "SparseCSRTensor",
    "SparseTensor",
    "attention",
    "backend",
    "compile",
    "densify",
    "diag",
    "distributed",
    "explain",
    "export",
    "eye",
    "from_edge_index",
    "from_scipy",
    "from_torch",
    "hf",
    "io",
    "jagged",
    "linalg",
    "linear",
    "load_exported",
    "load_state_dict",
    "map_rows",
    "masked_matmul",
    "masks",
    "matmul",
    "merge_heads",
    "nn",
    "outer_add",
    "profile",
    "prune",
    "regrow",
    "split_heads",
    "tune",
]
