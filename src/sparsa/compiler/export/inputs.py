"""Masks and sparse tensors as inputs of an exported graph, which takes plain tensors only."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor, entries, traced, unwrap, wrap

# How one input is passed: its kind, block size, the rank of its pattern, and whether blocks may be partial.
Form = tuple[str, int, int, bool]
PLAIN: Form = ("plain", 0, 0, False)


def _pattern_of(x: Any) -> Pattern:
    return x if isinstance(x, Pattern) else x.pattern


def form_of(x: Any) -> Form:
    if isinstance(x, Mask):
        return "mask", x.block_size, 0, False
    if isinstance(x, Pattern | SparseTensor):
        pattern = _pattern_of(x)
        return (
            "pattern" if x is pattern else "sparse",
            pattern.block_size,
            len(pattern.shape),
            len(pattern._bitmaps) > 0,
        )
    return PLAIN


def flatten(x: Any, form: Form) -> Any:
    """An empty tensor of `x`'s shape, the indices, and any values."""
    found = form_of(x)
    if found[0] != form[0] or (form[0] != "mask" and (found[1:3] != form[1:3] or found[3] > form[3])):
        raise ValueError(f"the model was exported for an input of {_spelled(form)}, got one of {_spelled(found)}")
    if form == PLAIN:
        return x
    shape = torch.empty((), dtype=torch.bool, device="cpu").expand(x.shape)
    if isinstance(x, Mask):
        return shape, *x._tensors
    pattern = _pattern_of(x)
    offsets, columns, ids, bitmaps = pattern._tensors
    if form[3] and not found[3]:
        ids, bitmaps = pattern._ids(), F.pad(bitmaps, (0, 0, 0, 0, 0, 1), value=-1)
    return shape, offsets, columns, ids, bitmaps, *(() if x is pattern else (unwrap(x.detach())[0],))


def _spelled(form: Form) -> str:
    kind, size, rank, partial = form
    details = f" ({rank - 2} leading dimensions, {'partial' if partial else 'whole'} blocks of {size})" if rank else ""
    return f"kind {kind!r}{details}"


@traced
def rebuild(tensors: Sequence[Tensor], kind: str, block_size: int, rank: int) -> Any:
    shape, *rest = tensors
    if kind == "mask":
        return Mask._of_tensors(rest, shape.shape, block_size)
    return wrap(rest[4], Pattern._wrap(rest[:4], shape.shape[-rank:], block_size))


def unflatten(flat: Any, form: Form) -> Any:
    if form[0] == "pattern":
        return Pattern._wrap(flat[1:], flat[0].shape, form[1])
    return flat if form[0] == "plain" else rebuild(flat, *form[:3])


def for_tracing(x: Any, form: Form, dynamic: Any, lengths_vary: bool) -> tuple[Any, Any]:
    """A flattened example and its `dynamic_shapes`. Counts of 0 or 1 would be taken as fixed, so none is."""
    if form == PLAIN:
        return x, dynamic
    auto, (shape, *tensors) = torch.export.Dim.AUTO, flatten(x, form)
    if dynamic is None and lengths_vary:
        dynamic = dict.fromkeys(range(shape.dim()), auto)
    examples, specs = [shape], [dynamic]
    for place, tensor in enumerate(tensors):
        dim = tensor.dim() + entries.block_dimension(x.pattern) if form[0] == "sparse" and place == 4 else 0
        is_fixed = form[0] != "mask" and ((place in (2, 3) and not form[3]) or (place == 0 and dynamic is None))
        count = 1009 if form[0] != "mask" and place in (1, 2, 4) else 1013 + 6 * place
        if is_fixed or (place == 0 and form[0] != "mask"):
            count = tensor.shape[dim]
        examples.append(tensor.new_zeros(*tensor.shape[:dim], count, *tensor.shape[dim + 1 :]))
        specs.append(None if is_fixed else {dim: auto} | dict.fromkeys(range(dim * (dynamic is not None)), auto))
    return tuple(examples), tuple(specs)
