"""Whatever a user passes as a mask or a bias, as what the attention operator takes."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsa.functional.attention_checks import Sizes, broadcast_lead, check_dense, check_float_beside
from sparsa.kernels.attention.mask_source import MaskSource, up_to_diagonal
from sparsa.kernels.attention.problem import Bias
from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.pattern.support import Support
from sparsa.runtime.torch_private.versions import versions
from sparsa.tensor import SparseTensor, unwrap, unwrap_stored
from sparsa.tensor.entries import to_blocks

AnyMask = Tensor | Pattern | str | None


class Entries(NamedTuple):
    """Which scores take part: a `Support` in an eager call, and its source in a traced one."""

    kept: Support | MaskSource
    lead: tuple[int, int] = (1, 1)


class _Answer(NamedTuple):
    support: Support
    state: tuple[int, ...]
    sources: list[weakref.ref[Tensor]]  # an id is reused once its tensor is gone


_ANSWERS_PER_OWNER = 8
_remembered = WeakIdKeyDictionary()


def remembered(sources: Sequence[Tensor], question: Hashable, build: Callable[[], Support]) -> Support:
    """A support that is costly to read off a GPU, kept while the first source lives and none is written."""
    answers = _remembered.setdefault(sources[0], {})
    key, state = (question, *map(id, sources)), versions(sources)
    found = answers.get(key)
    if found is None or found.state != state or any(source() is None for source in found.sources):
        if len(answers) >= _ANSWERS_PER_OWNER:
            answers.clear()
        found = answers[key] = _Answer(build(), state, [weakref.ref(source) for source in sources])
    return found.support


def _as_4d(name: str, x: Tensor, sizes: Sizes, key_heads: int = 1) -> Tensor:
    """A dense mask or bias, checked to broadcast, with four dimensions."""
    shape = (*[1] * (4 - x.dim()), *x.shape)
    allowed = ((1, sizes[0]), (1, sizes[1], key_heads), (1, sizes[2]), (1, sizes[3]))
    if x.dim() > 4 or any(size not in choices for size, choices in zip(shape, allowed, strict=True)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to the scores' {sizes}")
    return x.view(shape)


def _source(kind: str, pattern: Pattern, *values: Tensor) -> MaskSource:
    return MaskSource(kind, [*pattern._tensors, *values], list(pattern.shape), pattern.block_size)


def _true_entries(mask: SparseTensor) -> MaskSource:
    values, pattern = unwrap(mask)
    return _source("true_entries", pattern, to_blocks(values, pattern))


def resolve_mask(
    mask: AnyMask, sizes: Sizes, key_heads: int, traced: bool, merged: Sequence[int] | None = None
) -> Entries:
    """The entries of any mask but a float one, which `split_float_mask` takes apart first.

    `merged` is the shape of a `Mask` with several batch dimensions, once those are merged.
    """
    q_len, kv_len = sizes[2:]
    if isinstance(mask, Mask):
        if traced:
            source = MaskSource("support", list(mask._tensors), list(mask.shape))
            return Entries(source, broadcast_lead("the mask", merged or source.shape, sizes, key_heads))
        support = mask._support
        return Entries(support, broadcast_lead("the mask", merged or support.shape, sizes, key_heads))
    if mask is None or isinstance(mask, str):
        if mask not in (None, "causal"):
            raise ValueError(f"the only mask with a name is 'causal', got {mask!r}")
        source, lead = MaskSource("none", [], [], 0, None if mask is None else kv_len - q_len), (1, 1)
    elif isinstance(mask, Pattern):
        source, lead = _source("pattern", mask), broadcast_lead("the mask", mask.shape, sizes, key_heads)
        if not traced:
            return Entries(Support.of(mask), lead)
    elif not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            "a mask must be a Mask, a Pattern, a bool or float tensor, 'causal' or None, "
            f"got {mask.dtype if isinstance(mask, Tensor) else type(mask).__name__}"
        )
    elif isinstance(mask, SparseTensor):
        lead, stored = broadcast_lead("the mask", mask.shape, sizes, key_heads), unwrap_stored(mask)[0]
        if not (traced or mask.is_inference() or stored.is_inference()):
            support = remembered((mask, stored), None, lambda: _true_entries(mask).support(q_len, kv_len))
            return Entries(support, lead)
        source = _true_entries(mask)
    else:
        check_dense("the mask", mask)
        dense = _as_4d("the mask", mask, sizes, key_heads)
        source, lead = MaskSource("dense", [dense], []), (dense.shape[0], dense.shape[1])
    return Entries(source if traced else source.support(q_len, kv_len), lead)


def top_left_causal(entries: Entries) -> Entries:
    """The entries with `j <= i`, which is what PyTorch means by `is_causal`."""
    kept = entries.kept
    kept = kept._replace(last_diagonal=0) if isinstance(kept, MaskSource) else up_to_diagonal(kept, 0)
    return Entries(kept, entries.lead)


def is_float_mask(mask: AnyMask) -> bool:
    """Whether the mask is added to the scores."""
    return isinstance(mask, Tensor) and not isinstance(mask, Mask) and mask.is_floating_point()


def split_float_mask(
    mask: Tensor, bias: Tensor | None, q: Tensor, sizes: Sizes, activation: str
) -> tuple[AnyMask, Tensor]:
    """A float mask and a bias, as the entries that take part and one addend."""
    if bias is not None:
        resolve_bias(bias, q, sizes)
    mask = mask.to(q.device)
    if isinstance(mask, SparseTensor):
        broadcast_lead("the mask", mask.shape, sizes)
        if bias is not None and not isinstance(bias, SparseTensor):
            bias = mask.pattern.sample(bias.expand(*bias.shape[:-2], *sizes[2:]))
        return mask.pattern, mask if bias is None else mask + bias
    check_dense("the mask", mask)
    mask = _as_4d("the mask", mask, sizes)
    if isinstance(bias, SparseTensor):
        raise ValueError("a dense float mask cannot be added to a sparse bias; pass mask + bias.to_dense() as the mask")
    # Only a softmax turns minus infinity into a weight of 0.
    kept = None if activation == "softmax" else mask != -math.inf
    if kept is not None:
        mask = mask.masked_fill(~kept, 0)
    return kept, mask if bias is None else mask + bias


def resolve_bias(bias: Tensor, q: Tensor, sizes: Sizes) -> Bias:
    """A dense or sparse bias, checked."""
    if not isinstance(bias, SparseTensor):
        check_dense("bias", bias)
        check_float_beside("bias", bias, q)
        return Bias(_as_4d("bias", bias, sizes))
    check_float_beside("bias", bias, q)
    broadcast_lead("bias", bias.shape, sizes)
    values, pattern = unwrap(bias)
    values = to_blocks(values, pattern)
    # The values' batch dimensions come before the pattern's leading ones, and each is broadcast over the other's.
    shared = (1, 1, *values.shape[:-3], *[1] * (len(pattern.shape) - 2))[-2:]
    values = values.contiguous().view(*shared, *values.shape[-3:])
    return Bias(values, pattern, broadcast_lead("bias", pattern.shape, sizes))
