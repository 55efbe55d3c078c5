"""The dropout draws: a function of the seed and the position alone, which every back end reproduces bit for bit.

All arithmetic is on unsigned 32-bit words. A draw costs one wide multiplication, and is as cheap along keys as along
queries, which is what lets a backward pass that holds the scores transposed repeat it.
"""

import torch
from torch import Tensor

QUERY_STEP = 0x9E3779B1
KEY_STEP = 0x85EBCA77
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B
_WORD = 0xFFFFFFFF


def drop_threshold(dropout_p: float) -> int:
    """A weight is kept when its draw, an unsigned 32-bit word, is at least this."""
    return min(round(dropout_p * 2**32), _WORD)


def _mix(word: Tensor) -> Tensor:
    word = (word ^ (word >> 16)) * MIX_FIRST & _WORD
    word = (word ^ (word >> 15)) * MIX_SECOND & _WORD
    return word ^ (word >> 16)


def kept(seed: Tensor, stream: Tensor, query: Tensor, key: Tensor, dropout_p: float) -> Tensor:
    """Which weights survive. `stream` is `batch * H + head`; the three int64 indices broadcast together."""
    of_query = (_mix(_mix(seed[0] ^ stream) ^ seed[1]) + query * QUERY_STEP) & _WORD
    of_key = (_mix(_mix(seed[1] ^ stream) + seed[0] & _WORD) + key * KEY_STEP) & _WORD
    product = ((of_query + of_key) & _WORD) * (of_query ^ of_key)
    return torch.bitwise_and(product ^ (product >> 32), _WORD) >= drop_threshold(dropout_p)
