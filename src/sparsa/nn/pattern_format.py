"""A layer's pattern as one int32 tensor, which every checkpoint format can hold.

Format 1 is a header (format, rows, columns, block size, stored blocks, bitmaps), the row offsets, the column indices
and, if there are bitmaps, each block's bitmap number (-1 for a full block) and the bitmaps' words.
"""

import torch
from torch import Tensor

from sparsa.pattern import Pattern, validate
from sparsa.pattern.bitmaps import word_count

_FORMAT = 1
_HEADER_LENGTH = 6


def encode(pattern: Pattern) -> Tensor:
    """A new tensor, on the pattern's device."""
    header = [_FORMAT, *pattern.shape, pattern.block_size, pattern.nnz, pattern._bitmaps.shape[0]]
    return torch.cat([pattern.row_offsets.new_tensor(header), *(tensor.flatten() for tensor in pattern._tensors)])


def decode(saved: Tensor) -> Pattern:
    """The pattern in a tensor that is not trusted."""
    validate.check_index_tensor("a saved pattern", saved)
    if saved.dtype != torch.int32 or saved.is_meta or len(saved) < _HEADER_LENGTH:
        raise ValueError(
            f"a saved pattern is at least {_HEADER_LENGTH} int32 numbers, "
            f"got {len(saved)} {saved.dtype} on {saved.device}"
        )
    version, rows, columns, block_size, count, bitmap_count = saved[:_HEADER_LENGTH].tolist()
    if version != _FORMAT:
        raise ValueError(f"this sparsa reads layer format {_FORMAT}, got {version}")
    shape = validate.checked_shape((rows, columns), block_size)
    bitmap_shape = (bitmap_count, block_size, word_count(block_size))
    lengths = [_HEADER_LENGTH, validate.ceil_div(rows, block_size) + 1, count]
    lengths += [count if bitmap_count else 0, bitmap_count * block_size * word_count(block_size)]
    if min(lengths) < 0 or sum(lengths) != len(saved):
        raise ValueError(
            f"a saved pattern of {count} blocks and {bitmap_count} bitmaps has {sum(lengths)} numbers, got {len(saved)}"
        )
    _, offsets, indices, ids, bitmaps = saved.split(lengths)
    with torch.device(saved.device):
        return Pattern._checked(offsets, indices, shape, block_size, ids, bitmaps.view(bitmap_shape))[0]
