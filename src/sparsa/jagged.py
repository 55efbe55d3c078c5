"""Batches of sequences with no padding, as `torch.nested` tensors with the jagged layout."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsa.functional.attention.jagged import check_jagged, offsets_of
from sparsa.runtime.torch_private.nested import ragged_dim
from sparsa.tensor.checks import check_dense

__all__ = ["from_lengths", "from_padded", "to_padded"]


def from_lengths(values: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """The jagged `(B, ragged, ...)` view of `values`, `(tokens, ...)`, cut into sequences of these lengths."""
    check_dense("values", values)
    counts = _checked_lengths(lengths)
    if values.dim() == 0 or sum(counts) != values.shape[0]:
        raise ValueError(f"the lengths add up to {sum(counts)}, but values has shape {tuple(values.shape)}")
    with torch.inference_mode(False):  # with a version counter, attention need read them only once
        offsets = torch.tensor([0, *itertools.accumulate(counts)], device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=max(counts, default=0))


def from_padded(x: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """The jagged `(B, ragged, ...)` tensor of the first `lengths[b]` tokens of each item of `x`, `(B, L, ...)`."""
    check_dense("x", x)
    counts = _checked_lengths(lengths)
    if x.dim() < 2 or len(counts) != x.shape[0] or max(counts, default=0) > x.shape[1]:
        raise ValueError(
            f"x must be (batch, length, ...) with room for {len(counts)} sequences of up to {max(counts, default=0)} "
            f"tokens, got shape {tuple(x.shape)}"
        )
    return from_lengths(x[_places(counts, x.device)], counts)


def to_padded(x: Tensor, value: float = 0.0) -> Tensor:
    """A dense tensor in which every sequence of the jagged `x` is filled up to the longest with `value`."""
    check_jagged("x", x)
    dim = ragged_dim(x)
    offsets, values = offsets_of(x).tolist(), x.values().movedim(dim - 1, 0)
    if offsets[0] < 0 or offsets[-1] > len(values) or offsets != sorted(offsets):
        raise ValueError(f"x's offsets must rise from 0 to at most its {len(values)} tokens, got {offsets}")
    counts = [stop - start for start, stop in itertools.pairwise(offsets)]
    padded = values.new_full((len(counts), max(counts, default=0), *values.shape[1:]), value)
    padded[_places(counts, x.device)] = values[offsets[0] : offsets[-1]]
    return padded.movedim(1, dim)


def _checked_lengths(lengths: Tensor | Sequence[int]) -> list[int]:
    listed = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    try:
        counts = [operator.index(length) for length in listed]
    except TypeError:
        raise TypeError(f"lengths must be a list or a 1-D tensor of integers, got {lengths!r}") from None
    if isinstance(lengths, Tensor) and lengths.dtype == torch.bool:
        raise TypeError("lengths must be integers, got a bool tensor")
    if min(counts, default=0) < 0:
        raise ValueError(f"lengths must not be negative, got {min(counts)}")
    return counts


def _places(counts: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's item, and its position there."""
    lengths = torch.tensor(counts, dtype=torch.int64, device=device)
    items = torch.repeat_interleave(lengths, output_size=sum(counts))
    return items, torch.arange(len(items), device=device) - (lengths.cumsum(0) - lengths)[items]
