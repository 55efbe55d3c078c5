"""`torch.einsum` of two operands, where it is a matrix product."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.matmul import matmul
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor

__all__: list[str] = []


def _labels(equation: str, operands: Any) -> list[list[Any]]:
    """Of each operand, then of the result. An ellipsis becomes numbers, counted from its end."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != 2:
        raise ValueError(f"the equation {equation!r} has {len(terms)} operands, got 2")
    spares = [x.dim() - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    if any(spare < 0 or (spare and "..." not in term) for term, spare in zip(terms, spares, strict=True)):
        raise ValueError(f"the equation {equation!r} does not fit shapes {[tuple(x.shape) for x in operands]}")
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    found = []
    for term, spare in zip([*terms, wanted], [*spares, max(spares)], strict=True):
        before, ellipsis, after = term.partition("...")
        found.append([*before, *range(-spare * bool(ellipsis), 0), *after])
    return found


def _arranged(x: Tensor, own: list[Any], wanted: list[Any]) -> Tensor:
    """With a dimension of size 1 for each label that it lacks."""
    x = x.permute([own.index(label) for label in wanted if label in own])
    for dim, label in enumerate(wanted):
        x = x if label in own else x.unsqueeze(dim)
    return x


@implements(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    if not any(isinstance(x, SparseTensor) for x in operands):
        return NotImplemented
    refusal = unsupported(
        f"einsum {equation!r}, which is no product over one of the sparse operand's last two dimensions,",
        nearest="matmul, * and sum",
    )
    if len(operands) != 2:
        raise refusal
    (a, b), (left, right, out) = operands, _labels(equation, operands)
    if not isinstance(a, SparseTensor):
        a, b, left, right = b, a, right, left
    summed = set(left + right) - set(out)
    if any(len(set(x)) < len(x) for x in (left, right, out)) or len(summed) != 1 or not set(out) <= set(left + right):
        raise refusal
    (inner,), lead = summed, left[:-2]
    row = left[-1] if inner == left[-2] else left[-2]
    if inner not in left[-2:] or inner not in right or row in right:
        raise refusal
    free = [label for label in right if label not in left]
    b = _arranged(b, right, [*lead, inner, *free])
    sizes = b.shape[len(lead) + 1 :]
    if len(free) != 1:
        b = b.reshape(*b.shape[: len(lead) + 1], math.prod(sizes))
    product = matmul(a if inner == left[-1] else a.mT, b)
    return _arranged(product if len(free) == 1 else product.view(*product.shape[:-1], *sizes), [*lead, row, *free], out)
