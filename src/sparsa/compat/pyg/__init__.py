"""Sparse tensors as adjacency matrices in PyTorch Geometric."""

import functools
import importlib

from sparsa.compat.pyg import _batching, _layers

__all__ = ["enable"]


def enable() -> None:
    """Lets `GCNConv`, `SAGEConv`, `GINConv` and `GATConv` take a sparse tensor as `edge_index`, in this process.

    Row `i` holds the edges into node `i`, as in PyTorch Geometric's `adj_t`. Batching then gives the block diagonal of
    an attribute whose name contains "adj" or "edge_index". Calls without a sparse tensor run as before.
    """
    _patch()


@functools.cache
def _patch() -> None:
    layers, collate, separate, storage = (
        importlib.import_module(f"torch_geometric.{name}")
        for name in ("nn", "data.collate", "data.separate", "data.storage")
    )
    layers.MessagePassing._check_input = _layers.refusing_sparse(layers.MessagePassing._check_input)
    store = storage.EdgeStorage
    store.num_edges = property(functools.partial(_batching.count_edges, store.num_edges.fget))
    for name, forward in _layers.FORWARDS.items():
        kind = getattr(layers, name)
        kind.forward = _layers.taking_sparse(kind, forward)
    vars(collate)["_collate"] = functools.partial(_batching.collate, collate._collate)
    vars(separate)["_separate"] = functools.partial(_batching.separate, separate._separate)
