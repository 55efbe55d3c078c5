"""Each query's own keys."""

import math

import torch
from torch import Tensor

from sparsa.masks import windows
from sparsa.masks.arguments import Device, Integers, finished, flag, integer, integer_tensor, shape_of_integers
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern import Pattern, bitmaps
from sparsa.pattern.validate import BLOCK_SIZES, INDEX_LIMIT, ceil_div, check_block_count
from sparsa.runtime.backend import forced_backend
from sparsa.support.rules import NOTHING
from sparsa.support.selection import selection_of
from sparsa.support.support import Support

_WIDEST_BLOCK = 64


@builder(lambda indices, kv_len, **_: (*shape_of_integers(indices)[:-1], kv_len), "selected_keys")
def selected(
    indices: Integers, kv_len: int, *, block_size: int = 1, causal: bool = False, device: Device = None
) -> Mask:
    """Each query keeps the blocks of `block_size` keys that its row of `indices`, `(*lead, q_len, K)`, names.

    An index that is out of range, such as -1, is padding, and a repeated one counts once. With `causal`, `j <= i` holds
    too. Nothing waits for the GPU.
    """
    assert isinstance(device, torch.device)
    chosen, kv_len = integer_tensor("indices", indices, device, None), integer("kv_len", kv_len, 0, INDEX_LIMIT)
    size, causal = integer("block_size", block_size, 1, INDEX_LIMIT), flag("causal", causal)
    if chosen.dim() < 2:
        raise ValueError(f"indices must be (*lead, q_len, K), got shape {tuple(chosen.shape)}")
    starts = chosen.long().clamp(-1, ceil_div(kv_len, size)) * size
    shape = *chosen.shape[:-1], kv_len
    if chosen.numel() == 0 or kv_len == 0:
        support = Support(shape, NOTHING)
    elif chosen.is_cpu and forced_backend() != "triton":  # The C++ kernel gathers a pattern's keys by itself.
        support = Support.of(_listed(starts, size, kv_len))
    else:
        support = Support(shape, selection_of(starts, size, kv_len).rule())
    if causal:
        support &= windows.causal_support(chosen.shape[-2], kv_len)
    return finished(support, size if size in BLOCK_SIZES else None, device)


def _listed(starts: Tensor, size: int, kv_len: int) -> Pattern:
    """The pattern of runs of `size` keys, which start at multiples of that."""
    *lead, q_len, _ = starts.shape
    side = math.gcd(size, _WIDEST_BLOCK)
    height, width = ceil_div(q_len, side), ceil_div(kv_len, side)
    parts = min(size // side, width)
    check_block_count(starts.numel() * parts)
    columns = (starts[..., None] // side + torch.arange(parts)).reshape(math.prod(lead), q_len, -1)
    entry, query, place = ((columns >= 0) & (columns < width)).nonzero(as_tuple=True)
    keys, blocks = ((entry * height + query // side) * width + columns[entry, query, place]).unique(return_inverse=True)
    words = None
    if side > 1:
        seen = torch.zeros(len(keys), side, 1, dtype=torch.bool)
        seen[blocks, query % side] = True
        words = lambda part: seen[part] * bitmaps.pack(torch.ones(side, dtype=torch.bool))  # noqa: E731
    return Pattern._from_blocks(keys // width, keys % width, (*lead, q_len, kv_len), side, words)
