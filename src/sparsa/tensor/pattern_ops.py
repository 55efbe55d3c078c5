"""Comparing and combining two patterns, directly in eager code and through an op in a traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import Pattern, algebra
from sparsa.pattern.bitmaps import word_count
from sparsa.runtime.ops import OUTSIDE_GRAPHS
from sparsa.runtime.torch_private.subclass import unknown_size
from sparsa.tensor.entries import is_same

_PAIR = "Tensor[] first, int first_block_size, Tensor[] second, int second_block_size, SymInt[] shape"
_library = torch.library.Library("sparsa", "FRAGMENT")
_library.define(f"require_same_pattern(Tensor values, {_PAIR}, str operation) -> Tensor", tags=OUTSIDE_GRAPHS)
_library.define(f"combine_patterns({_PAIR}, bool unite) -> (Tensor, Tensor, Tensor, Tensor)", tags=OUTSIDE_GRAPHS)


def _flatten(first: Pattern, second: Pattern) -> tuple[Any, ...]:
    return list(first._tensors), first.block_size, list(second._tensors), second.block_size, list(first.shape)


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
    return torch.ops.sparsa.require_same_pattern(values, *_flatten(source, target), operation)


def combine(first: Pattern, second: Pattern, unite: bool) -> Pattern:
    """The union or intersection of two patterns of one shape, in the smaller block size."""
    if is_same(first, second):
        return first
    if not (first._has_data and second._has_data):
        tensors = torch.ops.sparsa.combine_patterns(*_flatten(first, second), unite)
        return Pattern._wrap(tensors, first.shape, min(first.block_size, second.block_size))

    def build() -> Pattern | int:
        # Where the result equals an operand, that operand serves, with the tables that it has already.
        result = algebra.union(first, second) if unite else algebra.intersection(first, second)
        return 0 if result == first else 1 if result == second else result

    found = first._cached_with(second, ("combined", unite), build)
    return (first, second)[found] if isinstance(found, int) else found


def _patterns(first: list[Tensor], size: int, second: list[Tensor], other: int, shape: Sequence[int]) -> list[Pattern]:
    return [Pattern._from_tensors(first, shape, size), Pattern._from_tensors(second, shape, other)]


def _run_require_same(values: Tensor, *arguments: Any) -> Tensor:
    source, target = _patterns(*arguments[:-1])
    return require_same(values, source, target, arguments[-1]).clone(memory_format=torch.contiguous_format)


def _fake_require_same(values: Tensor, first: list[Tensor], block_size: int, second: list[Tensor], *_: Any) -> Tensor:
    entry = [] if block_size == 1 else [block_size, block_size]
    return values.new_empty((*values.shape[: -1 - len(entry)], second[1].shape[0], *entry))


def _may_be_partial(first: list[Tensor], size: int, second: list[Tensor], other: int) -> bool:
    return min(size, other) > 1 and bool(first[3].shape[0] or second[3].shape[0])


def _run_combine(*arguments: Any) -> tuple[Tensor, ...]:
    first, second = _patterns(*arguments[:-1])
    result = combine(first, second, arguments[-1])
    ids, bitmaps = result._bitmap_ids, result._bitmaps
    if _may_be_partial(*arguments[:4]):
        # The graph was traced for a pattern with bitmaps, so it gets one even if no block needs it.
        ids, bitmaps = result._ids(), bitmaps if bitmaps.shape[0] else F.pad(bitmaps, (0, 0, 0, 0, 0, 1), value=-1)
    return tuple(tensor.clone() for tensor in (result.row_offsets, result.column_indices, ids, bitmaps))


def _fake_combine(
    first: list[Tensor], size: int, second: list[Tensor], other: int, shape: Sequence[int], unite: bool
) -> tuple[Tensor, ...]:
    offsets = (first if size <= other else second)[0]
    count, partial = unknown_size(), _may_be_partial(first, size, second, other)
    side = min(size, other)
    bitmaps = offsets.new_empty((unknown_size(1) if partial else 0, side, word_count(side)))
    return (
        torch.empty_like(offsets),
        offsets.new_empty((count,)),
        offsets.new_empty((count if partial else 0,)),
        bitmaps,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _pass_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return grad.reshape(ctx.shape), [None] * 4, None, [None] * 4, None, None, None


_library.impl("require_same_pattern", _run_require_same, "CompositeExplicitAutograd")
_library.impl("combine_patterns", _run_combine, "CompositeExplicitAutograd")
torch.library.register_fake("sparsa::require_same_pattern", _fake_require_same, lib=_library)
torch.library.register_fake("sparsa::combine_patterns", _fake_combine, lib=_library)
torch.library.register_autograd("sparsa::require_same_pattern", _pass_gradient, setup_context=_save, lib=_library)
