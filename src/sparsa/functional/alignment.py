"""The operands of a pointwise call, as plain tensors that lie entry by entry on one pattern."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor, entries, unwrap_stored, wrap
from sparsa.tensor.checks import check_dense
from sparsa.tensor.pattern_ops import combine, require_same

__all__: list[str] = []


class Join(enum.Enum):
    """Which entries the result has when sparse operands differ in pattern."""

    UNION = "the union"
    INTERSECTION = "the intersection"
    EQUAL = "an error"


class Aligned(NamedTuple):
    """Operands on `pattern`. With `transposed`, they and the pattern are those of the transposes."""

    operands: list[Any]
    pattern: Pattern
    transposed: bool


def _mask_as_sparse(mask: Mask, device: torch.device) -> SparseTensor:
    pattern = mask.pattern.to(device)
    ones = torch.ones(entries.entry_shape(pattern), dtype=torch.bool, device=device)
    return wrap(entries.fill_absent(ones, pattern, False), pattern)


def _result_shape(name: str, tensors: Sequence[Tensor], model: SparseTensor) -> torch.Size:
    shape, shapes = model.shape, [tensor.shape for tensor in tensors]
    device = model._contents.values.device
    for tensor, own in zip(tensors, shapes, strict=True):
        if not isinstance(tensor, SparseTensor):
            check_dense(f"an operand of {name}", tensor)
        if own and tensor is not model and tensor.device != device:
            raise ValueError(f"the operands of {name} must be on one device, got {device} and {tensor.device}")
    if all(own == shape or not own for own in shapes):
        return shape
    try:
        shape = torch.broadcast_shapes(*shapes)
        if all(tensor.shape[-2:] == shape[-2:] for tensor in tensors if isinstance(tensor, SparseTensor)):
            return shape
    except RuntimeError:
        pass
    raise ValueError(
        f"the operands of {name} have shapes {' and '.join(str(tuple(own)) for own in shapes)}, which do not "
        "broadcast; the last two dimensions of a sparse tensor never do"
    )


def _on_one_shape(stored: dict[int, tuple[Tensor, Pattern]], leading: Sequence[int]) -> None:
    """Broadcast the sparse operands until their patterns have one shape."""
    lead_count = max(len(entries.broadcast_pattern(pattern, leading, 0)[0].shape) for _, pattern in stored.values()) - 2
    for at, (values, pattern) in stored.items():
        stored[at] = entries.broadcast(values, pattern, leading, lead_count)


def align(
    name: str, operands: Sequence[Any], join: Join, deciding: slice = slice(None), clean_gradient: bool = True
) -> Aligned:
    """Tensors among the operands are replaced by their entries on the result's pattern, and the rest are kept.

    The sparse operands in `deciding` give the pattern, if there are any. Other ones read 0 where they have no entry.
    """
    operands = list(operands)
    model = next(x for x in (*operands[deciding], *operands) if isinstance(x, SparseTensor))
    places = [at for at, x in enumerate(operands) if isinstance(x, Tensor)]
    if len(places) == 1:
        operands[places[0]], pattern, transposed = unwrap_stored(model, clean_gradient)
        return Aligned(operands, pattern, transposed)

    for at in places:
        if isinstance(operands[at], Mask):
            operands[at] = _mask_as_sparse(operands[at], model.device)
    shape, transposed = _result_shape(name, [operands[at] for at in places], model), model._is_transposed
    stored: dict[int, tuple[Tensor, Pattern]] = {}
    for at in places:
        if isinstance(operands[at], SparseTensor):
            differs = operands[at]._contents.pattern is not model._contents.pattern
            values, own, is_transposed = unwrap_stored(operands[at], clean_gradient or differs)
            stored[at] = (values, own) if is_transposed == transposed else entries.transpose(values, own)
    lead = model._contents.pattern.shape[:-2]
    if any((entries.batch_shape(*pair), pair[1].shape[:-2]) != _split(shape, len(lead)) for pair in stored.values()):
        _on_one_shape(stored, shape[:-2])

    deciders = [at for at in range(len(operands))[deciding] if at in stored] or list(stored)
    pattern = stored[deciders[0]][1]
    if join is not Join.EQUAL:
        for at in deciders[1:]:
            pattern = combine(pattern, stored[at][1], unite=join is Join.UNION)
    for at in places:
        if at in deciders and join is Join.EQUAL:
            operands[at] = require_same(*stored[at], pattern, name)
        elif at in stored:
            operands[at] = entries.resample(*stored[at], pattern)
        elif operands[at].dim():
            operands[at] = entries.gather(torch.atleast_2d(operands[at]).mT if transposed else operands[at], pattern)
    return Aligned(operands, pattern, transposed)


def _split(shape: torch.Size, lead_count: int) -> tuple[torch.Size, torch.Size]:
    return shape[: -2 - lead_count], shape[-2 - lead_count : -2]
