"""Telling which pattern some values belong to, although they are a plain tensor.

Their memory is labelled with the pattern's checksum, which every alias then shows. Code that copies or averages them
also does so with the layer's buffers, and one of those is a fingerprint of the checksum.
"""

import zlib

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from sparsa.pattern import Pattern
from sparsa.tensor import entries


def checksum_of(pattern: Pattern) -> int:
    """The same for equal patterns, in whatever order their bitmaps are listed."""
    absent, checksum = entries.absent_entries(pattern), zlib.crc32(repr((*pattern.shape, pattern.block_size)).encode())
    for tensor in pattern.row_offsets, pattern.column_indices, *([] if absent is None else [absent]):
        checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
    return checksum


def fingerprint(checksum: int, like: Tensor) -> Tensor:
    """The checksum's bits and their complements, as floats.

    Any average of equal fingerprints keeps its zeros exactly, in any precision. Any share of another one fills some.
    On a GPU it has gaps, which keep it from `_foreach_lerp_`'s kernel: that writes without counting a version.
    """
    bits = [checksum >> place & 1 for place in range(32)]
    pairs = [[bit, 0] for bit in bits + [1 - bit for bit in bits]]
    spaced = torch.tensor(pairs, dtype=like.dtype, device=like.device)[:, 0].detach()
    return spaced if like.is_cuda else spaced.contiguous()


def differences(found: Tensor, checksum: int) -> Tensor:
    """Bool, True where `found` is not the fingerprint of the checksum."""
    return (found != 0) != (fingerprint(checksum, found) != 0)


def has_memory(tensor: Tensor) -> bool:
    """False for meta, fake and sharded tensors."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def label(values: Tensor, checksum: int) -> None:
    if (storage := _own_storage(values)) is not None:
        vars(storage)["sparsa_checksum"] = checksum


def label_of(values: Tensor) -> int | None:
    return getattr(_own_storage(values), "sparsa_checksum", None)


def _own_storage(values: Tensor) -> torch.UntypedStorage | None:
    """None for a part of a flat buffer, which may hold the values of many layers."""
    values = debug_unwrap(values)
    if has_memory(values) and values.layout is torch.strided and values.nbytes == values.untyped_storage().nbytes():
        return values.untyped_storage()
    return None
