"""Comparing and combining two patterns, directly in eager code and through an op in a traced graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.patterns import Outline, define_pattern_op
from sparsa.pattern import Pattern, algebra
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Operator, Wire
from sparsa.tensor.entries import entry_shape, is_same

Pair = tuple[Pattern, Pattern]
_PAIR = "Tensor[] first, int first_block_size, Tensor[] second, int second_block_size, SymInt[] shape"


class Comparison(NamedTuple):
    values: Tensor
    patterns: Pair
    operation: str


def _flatten(first: Pattern, second: Pattern) -> tuple[Any, ...]:
    return list(first._tensors), first.block_size, list(second._tensors), second.block_size, list(first.shape)


def _restore(first: list[Tensor], size: int, second: list[Tensor], other: int, shape: Sequence[int]) -> Pair:
    return Pattern._from_tensors(first, shape, size), Pattern._from_tensors(second, shape, other)


def _mismatch(first: Pattern, second: Pattern, operation: str) -> ValueError:
    return ValueError(
        f"{operation} needs sparse operands with one pattern, got {first} and another {second}; "
        "move one with b.with_pattern(a.pattern)"
    )


def require_same(values: Tensor, source: Pattern, target: Pattern, operation: str) -> Tensor:
    """`values`, once their pattern is found equal to `target`. A graph drops a check whose result nothing uses."""
    if is_same(source, target):
        return values
    if (source._has_data and target._has_data) or (source.shape, source.block_size) != (
        target.shape,
        target.block_size,
    ):
        raise _mismatch(source, target, operation)
    return _require_same(Comparison(values, (source, target), operation))


def combine(first: Pattern, second: Pattern, unite: bool) -> Pattern:
    """The union or intersection of two patterns of one shape, in the smaller block size."""
    if is_same(first, second):
        return first
    if not (first._has_data and second._has_data):
        return _combine(*_flatten(first, second), unite)

    def build() -> Pattern | int:
        # Where the result equals an operand, that operand serves, with the tables that it has already.
        result = algebra.union_with_places(first, second) if unite else algebra.intersection(first, second)
        return 0 if result == first else 1 if result == second else result

    found = first._cached_with(second, ("combined", unite), build)
    return (first, second)[found] if isinstance(found, int) else found


def _compare(call: Comparison) -> Tensor:
    return require_same(call.values, *call.patterns, call.operation).clone(memory_format=torch.contiguous_format)


def _allocate(call: Comparison) -> Tensor:
    entries = entry_shape(call.patterns[1])
    return call.values.new_empty((*call.values.shape[: -len(entries)], *entries))


def _outline(first: list[Tensor], size: int, second: list[Tensor], other: int, shape: list[int], _: bool) -> Outline:
    return Outline(shape, min(size, other), min(size, other) > 1 and bool(first[3].shape[0] or second[3].shape[0]))


_require_same: Operator[Comparison] = Operator(
    f"require_same_pattern(Tensor values, {_PAIR}, str operation) -> Tensor",
    Comparison,
    _compare,
    _allocate,
    wires={"patterns": Wire(5, lambda pair: _flatten(*pair), _restore)},
    save=lambda ctx, call, _: setattr(ctx, "shape", call.values.shape),
    gradient=lambda ctx, _, grad: {"values": grad.reshape(ctx.shape)},
    broadcasts=["values"],
    tags=OUTSIDE_GRAPHS,
)
_combine = define_pattern_op(
    f"combine_patterns({_PAIR}, bool unite)", lambda *rest: combine(*_restore(*rest[:-1]), rest[-1]), _outline
)
