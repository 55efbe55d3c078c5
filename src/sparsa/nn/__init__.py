"""Layers, and the tools that make a model sparse."""

from sparsa.nn.attention import MultiheadAttention
from sparsa.nn.linear import SparseLinear
from sparsa.nn.pruning import GradualPruning
from sparsa.nn.report import PruneReport
from sparsa.nn.transformer import accept_masks

__all__ = ["GradualPruning", "MultiheadAttention", "PruneReport", "SparseLinear", "accept_masks"]
