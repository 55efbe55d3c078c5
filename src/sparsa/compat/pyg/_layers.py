"""The forward passes of PyTorch Geometric's layers on a sparse tensor, with its names for their parameters."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.matmul import matmul
from sparsa.functional.rows import outer_add
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor, wrap

_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}
# The steps of message passing that one sparse product replaces.
_STEPS = ("message", "aggregate", "update", "edge_update")


def taking_sparse(kind: type, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The `forward` method of `kind`, which now hands a sparse `edge_index` to `forward`."""
    stock, sparse_type = vars(kind)["forward"], SparseTensor

    def checked(layer: Any, x: Any, adjacency: SparseTensor, *args: Any, **kwargs: Any) -> Any:
        _check_layer(layer, kind)
        _check_graph(x, adjacency)
        return forward(
            layer, x, adjacency if adjacency.pattern.block_size == 1 else adjacency.reblock(1), *args, **kwargs
        )

    def either(self: Any, x: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        return (checked if isinstance(edge_index, sparse_type) else stock)(self, x, edge_index, *args, **kwargs)

    return _in_place_of(stock, either)


def refusing_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The check of every other layer's `edge_index`, which would take two rows of integers for a list of edges."""
    sparse_type, refusal = SparseTensor, _refusal

    def checked(self: Any, edge_index: Any, size: Any) -> Any:
        if isinstance(edge_index, sparse_type):
            raise refusal(type(self).__name__)
        return stock(self, edge_index, size)

    return _in_place_of(stock, checked)


def _in_place_of(stock: Callable[..., Any], wrapper: Any) -> Callable[..., Any]:
    """TorchScript compiles the stock source, but looks its names up in the wrapper's globals."""
    return functools.wraps(stock)(types.FunctionType(wrapper.__code__, stock.__globals__, closure=wrapper.__closure__))


def _refusal(layer: str) -> NotImplementedError:
    return NotImplementedError(f"{layer} takes no sparse tensor; pass adjacency.indices().flip(0) as edge_index")


def _check_layer(layer: Any, kind: type) -> None:
    refused = [f"its own {name}" for name in _STEPS if getattr(type(layer), name) is not getattr(kind, name)]
    if not isinstance(layer.aggr, str) or layer.aggr not in _REDUCTIONS:
        refused.append(f"aggr={layer.aggr!r}")
    if layer.flow != "source_to_target":
        refused.append(f"flow={layer.flow!r}")
    if layer.node_dim not in (0, -2):
        refused.append(f"node_dim={layer.node_dim}")
    if layer.explain:
        refused.append("explain=True")
    if refused:
        raise _refusal(f"{type(layer).__name__} with {' and '.join(refused)}")


def _ends(x: Any) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the targets."""
    return (x, x) if isinstance(x, Tensor) else x


def _check_graph(x: Any, adjacency: SparseTensor) -> None:
    sources, targets = _ends(x)
    wanted = adjacency.shape[:1] if targets is None else targets.shape[-2:-1], sources.shape[-2:-1]
    if adjacency.dim() != 2 or (adjacency.shape[:1], adjacency.shape[1:]) != wanted:
        found = " and ".join(str(tuple(one.shape)) for one in (targets, sources) if one is not None)
        raise ValueError(
            f"an adjacency is a (targets, sources) matrix, got shape {tuple(adjacency.shape)} for features {found}"
        )


def _check_size(size: Any, adjacency: SparseTensor) -> None:
    if size is not None and any(x not in (None, own) for x, own in zip(size, adjacency.shape[::-1], strict=True)):
        raise ValueError(f"size is (sources, targets), got {size} for an adjacency of shape {tuple(adjacency.shape)}")


def _aggregate(layer: Any, weights: Tensor, x: Tensor) -> Tensor:
    if layer.node_dim == 0 and x.dim() > weights.dim():
        raise ValueError(f"with node_dim=0, features must be (nodes, channels), got shape {tuple(x.shape)}")
    return matmul(weights, x, reduce=_REDUCTIONS[layer.aggr])


def _neighbours(layer: Any, adjacency: SparseTensor, x: Tensor) -> Tensor:
    """For a layer that has no edge weights."""
    return _aggregate(layer, wrap(x.new_ones(adjacency.pattern.nnz), adjacency.pattern), x)


def _loops(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """The pattern with its whole diagonal, and which of its entries are new."""

    def build() -> tuple[Pattern, Tensor]:
        nodes = torch.arange(min(pattern.shape), device=pattern.device)
        looped = pattern | Pattern._from_blocks(nodes, nodes, pattern.shape, 1)
        old = wrap(torch.ones(pattern.nnz, dtype=torch.bool, device=pattern.device), pattern)
        return looped, ~old.with_pattern(looped).values()

    return pattern._cached("self loops", build)


def _gcn(layer: Any, x: Tensor, adjacency: SparseTensor, edge_weight: Tensor | None = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"GCNConv takes one tensor of features, got a {type(x).__name__}")
    if edge_weight is not None:
        raise ValueError(
            f"a sparse adjacency's values are its weights, got an edge_weight of shape {tuple(edge_weight.shape)} too; "
            "use adjacency.with_values"
        )
    weights: Any = adjacency.to(x.dtype)
    if layer.normalize and layer.add_self_loops:
        looped, is_new = _loops(adjacency.pattern)
        weights = wrap(weights.with_pattern(looped).values().masked_fill(is_new, 2 if layer.improved else 1), looped)
    x = layer.lin(x)
    if layer.normalize:
        degrees = weights.sum(1, keepdim=True)
        scales = degrees.masked_fill(degrees == 0, torch.inf).rsqrt()
        out = _aggregate(layer, weights, x * scales) * scales
    else:
        out = _aggregate(layer, weights, x)
    return out if layer.bias is None else out + layer.bias


def _sage(layer: Any, x: Any, adjacency: SparseTensor, size: Any = None) -> Tensor:
    _check_size(size, adjacency)
    sources, targets = _ends(x)
    out = layer.lin_l(_neighbours(layer, adjacency, layer.lin(sources).relu() if layer.project else sources))
    if layer.root_weight and targets is not None:
        out = out + layer.lin_r(targets)
    return F.normalize(out, dim=-1) if layer.normalize else out


def _gin(layer: Any, x: Any, adjacency: SparseTensor, size: Any = None) -> Tensor:
    _check_size(size, adjacency)
    sources, targets = _ends(x)
    out = _neighbours(layer, adjacency, sources)
    return layer.nn(out if targets is None else out + (1 + layer.eps) * targets)


def _gat(
    layer: Any,
    x: Any,
    adjacency: SparseTensor,
    edge_attr: Tensor | None = None,
    size: Any = None,
    return_attention_weights: bool | None = None,
) -> Any:
    _check_size(size, adjacency)
    sources, targets = _ends(x)
    if edge_attr is not None:
        raise NotImplementedError(
            f"GATConv takes no edge_attr with a sparse tensor, got one of shape {tuple(edge_attr.shape)}; "
            "pass adjacency.indices().flip(0) as edge_index"
        )
    if sources.dim() != 2:
        raise ValueError(f"GATConv takes features (nodes, channels), got shape {tuple(sources.shape)}")

    def heads(own: Any, features: Tensor) -> Tensor:
        return (own if layer.lin is None else layer.lin)(features).unflatten(1, (layer.heads, -1))

    messages = heads(layer.lin_src, sources)
    by_source = (messages * layer.att_src).sum(-1).T
    if targets is None:
        by_target = by_source.new_zeros(layer.heads, adjacency.shape[0])
    else:
        queries = messages if targets is sources and layer.lin is not None else heads(layer.lin_dst, targets)
        by_target = (queries * layer.att_dst).sum(-1).T
    pattern = _loops(adjacency.pattern)[0] if layer.add_self_loops else adjacency.pattern
    weights = F.leaky_relu(outer_add(by_target, by_source, pattern), layer.negative_slope).softmax(-1)
    weights = F.dropout(weights, layer.dropout, layer.training)
    out = _aggregate(layer, weights, messages.transpose(0, 1)).transpose(0, 1)
    out = out.flatten(1) if layer.concat else out.mean(1)
    if getattr(layer, "res", None) is not None and targets is not None:
        out = out + layer.res(targets)
    if layer.bias is not None:
        out = out + layer.bias
    return (out, weights) if return_attention_weights else out


FORWARDS: dict[str, Callable[..., Any]] = {"GCNConv": _gcn, "SAGEConv": _sage, "GINConv": _gin, "GATConv": _gat}
