"""The sparse tensor classes."""

from sparsa.tensor import aliases as aliases
from sparsa.tensor import operators as operators
from sparsa.tensor import outputs as outputs
from sparsa.tensor import transforms as transforms
from sparsa.tensor.base import SparseTensor
from sparsa.tensor.base import unwrap as unwrap
from sparsa.tensor.base import unwrap_stored as unwrap_stored
from sparsa.tensor.base import wrap as wrap
from sparsa.tensor.classes import BlockSparseTensor, SparseCSRTensor
from sparsa.tensor.interop import from_edge_index, from_scipy, from_torch
from sparsa.tensor.tracing import traced as traced

__all__ = ["BlockSparseTensor", "SparseCSRTensor", "SparseTensor", "from_edge_index", "from_scipy", "from_torch"]
