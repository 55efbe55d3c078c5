"""blksprs 2.6's layouts and masks for causal attention over padded sequences. A window counts the query's own token."""

from collections.abc import Sequence

import torch
from torch import Tensor

Lengths = Tensor | Sequence[int]


def checked_lengths(name: str, lengths: Lengths, device: torch.device | None = None) -> Tensor:
    lengths = torch.as_tensor(lengths, device=device)
    if lengths.dim() != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {tuple(lengths.shape)}")
    if len(lengths) and (lengths.dtype == torch.bool or lengths.is_floating_point() or lengths.is_complex()):
        raise TypeError(f"{name} needs an integer dtype, got {lengths.dtype}")
    if (lengths < 0).any():
        raise ValueError(f"{name} must be non-negative, got {int(lengths.min())}")
    return lengths.long()


def _positive(name: str, value: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be positive, got {value}")
    return value


def _blocks(lengths: Tensor, size: int, window: int | None) -> tuple[Tensor, Tensor]:
    """The blocks that keep some pair of a query and a key, and those that keep every pair."""
    longest = max(lengths.tolist(), default=0)
    starts = torch.arange(0, longest, _positive("sparsity_block_size", size), device=lengths.device)
    distance, queries = starts[:, None] - starts, lengths[:, None, None] - starts[:, None]
    some, every = (distance >= 0) & (queries > 0), (distance > 0) & (queries >= size)
    if window is None:
        return some, every
    return some & (distance - (size - 1) < window), every & (distance + (size - 1) < window)


def _mask(valid_lengths: Lengths, layout: Tensor, size: int, window: int | None) -> tuple[Tensor, Tensor]:
    lengths = checked_lengths("valid_lengths", valid_lengths, layout.device)
    some, every = _blocks(lengths, size, window)
    if layout.dtype != torch.bool:
        raise TypeError(f"attention_layout must be torch.bool, got {layout.dtype}")
    if layout.shape != some.shape:
        raise ValueError(f"these lengths need an attention_layout of {tuple(some.shape)}, got {tuple(layout.shape)}")
    if len(extra := (layout & ~some).nonzero()):
        limit = "valid causal prefix" if window is None else "causal window band or the valid causal prefix"
        raise ValueError(f"block {extra[0].tolist()} of attention_layout lies outside the {limit}")
    partial = layout & ~every
    entries, rows, columns = partial.nonzero()[:, :, None, None].unbind(1)
    within = torch.arange(size, device=layout.device)
    i, j = rows * size + within[:, None], columns * size + within
    hidden = (j > i) | (i >= lengths[entries])
    return hidden if window is None else hidden | (j <= i - window), partial


def build_causal_self_attention_layout(valid_lengths: Lengths, sparsity_block_size: int) -> Tensor:
    """The blocks with a pair `j <= i < length`, on a grid that fits the longest sequence."""
    return _blocks(checked_lengths("valid_lengths", valid_lengths), sparsity_block_size, None)[0]


def build_causal_self_attention_mask(
    valid_lengths: Lengths, attention_layout: Tensor, sparsity_block_size: int
) -> tuple[Tensor, Tensor]:
    """The pairs to hide, compressed, and their layout: the blocks of `attention_layout` that hide any."""
    return _mask(valid_lengths, attention_layout, sparsity_block_size, None)


def build_causal_window_self_attention_layout(
    valid_lengths: Lengths, sparsity_block_size: int, window_size: int
) -> Tensor:
    """The blocks with a pair `i - window_size < j <= i < length`."""
    lengths = checked_lengths("valid_lengths", valid_lengths)
    return _blocks(lengths, sparsity_block_size, _positive("window_size", window_size))[0]


def build_causal_window_self_attention_mask(
    valid_lengths: Lengths, attention_layout: Tensor, sparsity_block_size: int, window_size: int
) -> tuple[Tensor, Tensor]:
    """As `build_causal_self_attention_mask`, and keys before the window are hidden too."""
    return _mask(valid_lengths, attention_layout, sparsity_block_size, _positive("window_size", window_size))
