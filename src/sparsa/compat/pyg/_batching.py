"""Adjacency matrices counted, joined into a batch, and taken out again. `stock` is PyTorch Geometric's own function."""

from collections.abc import Callable
from typing import Any

import torch

from sparsa.tensor import SparseTensor


def _is_adjacency(key: Any, value: Any) -> bool:
    """By the names that PyTorch Geometric knows its own by."""
    return isinstance(value, SparseTensor) and ("adj" in str(key) or "edge_index" in str(key))


def count_edges(stock: Callable[[Any], int], store: Any) -> int:
    """A list of edges beside the matrix comes first, as it may repeat some."""
    found = next((store[key] for key in ("num_edges", "edge_index", "adj", "adj_t") if key in store), None)
    return found.nnz if isinstance(found, SparseTensor) else stock(store)


def collate(stock: Callable[..., Any], key: Any, values: list[Any], graphs: Any, stores: Any, increment: bool) -> Any:
    """The joined value, where each graph's part starts, and what was added to its indices."""
    if not any(_is_adjacency(key, value) for value in values):
        return stock(key, values, graphs, stores, increment)
    if not all(isinstance(value, SparseTensor) for value in values):
        found = sorted({type(value).__name__ for value in values})
        raise TypeError(f"{key!r} must be a sparse tensor in every graph of a batch or in none, got {found}")
    if not increment:  # A data set only stores its graphs together.
        return values, torch.arange(len(values) + 1), None
    joined = torch.block_diag(*values)
    return joined, torch.tensor([(0, 0), *(value.shape for value in values)]).cumsum(0), None


def separate(stock: Callable[..., Any], key: Any, values: Any, idx: int, slices: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_adjacency(key, values):
        return stock(key, values, idx, slices, *args, **kwargs)
    (top, left), (bottom, right) = slices[idx].tolist(), slices[idx + 1].tolist()
    return values[top:bottom, left:right]
