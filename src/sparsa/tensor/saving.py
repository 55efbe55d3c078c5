"""Pickling and copying. A saved tensor is `sparsa.SparseTensor(fields)`, which `weights_only` loading allows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sparsa.pattern import Pattern
from sparsa.tensor import entries
from sparsa.tensor.checks import check_values

if TYPE_CHECKING:
    from sparsa.tensor.base import SparseTensor

_FORMAT_VERSION = 1
_FIELDS = {"values": Tensor, "pattern": Pattern, "requires_grad": bool, "is_parameter": bool, "attributes": dict}


def _own_attributes(sparse: SparseTensor) -> dict[str, Any]:
    return {name: value for name, value in sparse.__dict__.items() if not name.startswith("_")}


def _finish(sparse: Any, requires_grad: bool, is_parameter: bool, attributes: dict[str, Any]) -> Any:
    sparse = nn.Parameter(sparse, requires_grad) if is_parameter else sparse.requires_grad_(requires_grad)
    sparse.__dict__.update(attributes)
    return sparse


def fields_of(sparse: SparseTensor, values: Tensor, pattern: Pattern) -> dict[str, Any]:
    fields = (values, pattern, sparse.requires_grad, isinstance(sparse, nn.Parameter), _own_attributes(sparse))
    return {"version": _FORMAT_VERSION, **dict(zip(_FIELDS, fields, strict=True))}


def restore(fields: dict[str, Any], wrap: Callable[[Tensor, Pattern], SparseTensor]) -> SparseTensor:
    """The tensor that `fields_of` described. Its pattern has checked itself while loading."""
    if fields.get("version") != _FORMAT_VERSION:
        raise ValueError(f"this sparsa reads sparse tensor format {_FORMAT_VERSION}, got {fields.get('version')!r}")
    for name, kind in _FIELDS.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f"a saved sparse tensor needs a {kind.__name__} as {name!r}, got {fields.get(name)!r}")
    values, pattern = fields["values"].detach(), fields["pattern"]
    check_values(values, entries.entry_shape(pattern))
    if not values.is_meta:
        pattern = pattern.to(values.device)
        values = entries.fill_absent(values, pattern)
    attributes = {name: value for name, value in fields["attributes"].items() if not name.startswith("_")}
    return _finish(wrap(values, pattern), fields["requires_grad"], fields["is_parameter"], attributes)


def deep_copy(sparse: SparseTensor, memo: dict[int, Any]) -> SparseTensor:
    """New values on the same pattern, which is immutable."""
    if not sparse.is_leaf:
        raise RuntimeError("only a sparse tensor that is a leaf of the autograd graph can be deep-copied; use clone()")
    with torch.no_grad():
        result = _finish(sparse.clone(), sparse.requires_grad, isinstance(sparse, nn.Parameter), {})
    memo[id(sparse)] = result
    result.__dict__.update(copy.deepcopy(_own_attributes(sparse), memo))
    if sparse.grad is not None:
        result.grad = copy.deepcopy(sparse.grad.detach(), memo)
    return result
