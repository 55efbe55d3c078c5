"""How a pattern crosses an operator's schema, as an argument or as a result."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import word_count
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Wire
from sparsa.runtime.torch_private.interception import tree_leaves
from sparsa.runtime.torch_private.subclass import unknown_size

PATTERN_SCHEMA = (
    "Tensor row_offsets, Tensor column_indices, Tensor bitmap_ids, Tensor bitmaps, SymInt[] shape, int block_size"
)

_library = torch.library.Library("sparsa", "FRAGMENT")


class Outline(NamedTuple):
    """What is known of a pattern before its indices are."""

    shape: Sequence[int]
    block_size: int
    may_be_partial: bool


def pattern_arguments(pattern: Pattern) -> tuple[Any, ...]:
    """The arguments that `PATTERN_SCHEMA` names."""
    return *pattern._tensors, pattern.shape, pattern.block_size


def pattern_from(
    row_offsets: Tensor, column_indices: Tensor, bitmap_ids: Tensor, bitmaps: Tensor, shape: Sequence[int], size: int
) -> Pattern:
    """The reverse of `pattern_arguments`, with the pattern's derived tables."""
    return Pattern._from_tensors((row_offsets, column_indices, bitmap_ids, bitmaps), shape, size)


PATTERN = Wire(6, pattern_arguments, pattern_from)


def define_pattern_op(
    schema: str, build: Callable[..., Pattern], outline: Callable[..., Outline]
) -> Callable[..., Pattern]:
    """Register an op that computes a pattern, for traced graphs. `outline` takes the same arguments as `build`."""

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        pattern = build(*arguments)
        offsets, columns, ids, bitmaps = pattern._tensors
        if outline(*arguments).may_be_partial and not len(bitmaps):  # The graph was traced for one with bitmaps.
            ids, bitmaps = pattern._ids(), F.pad(bitmaps, (0, 0, 0, 0, 0, 1), value=-1)
        # A compiled graph reuses the memory of results, so they must not be shared with a cache.
        return tuple(tensor.clone() for tensor in (offsets, columns, ids, bitmaps))

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        shape, size, partial = outline(*arguments)
        count, rows = unknown_size(), math.prod(shape[:-2]) * ceil_div(shape[-2], size)
        table = (unknown_size(1) if partial else 0, size, word_count(size))
        sizes = ((rows + 1,), (count,), (count if partial else 0,), table)
        return tuple(tree_leaves(arguments)[0].new_empty(size, dtype=torch.int32) for size in sizes)

    tags = (torch.Tag.dynamic_output_shape, *OUTSIDE_GRAPHS)
    name = _library.define(f"{schema} -> (Tensor, Tensor, Tensor, Tensor)", tags=tags)
    op = getattr(torch.ops.sparsa, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    return lambda *arguments: Pattern._wrap(op(*arguments), *outline(*arguments)[:2])


def check_values(values: Tensor, pattern: Pattern) -> None:
    """Kernels trust these sizes, and an op can be called without the functional layer's checks."""
    size = pattern.block_size
    if values.shape[-3:] != (pattern.nnz, size, size):
        raise ValueError(f"values {tuple(values.shape)} do not fit {pattern.nnz} blocks of size {size}")
    if values.device != pattern.device:
        raise ValueError(f"the values are on {values.device}, and their pattern is on {pattern.device}")
