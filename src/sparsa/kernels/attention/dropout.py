"""The dropout draws: a function of the seed and the position alone, which every back end reproduces bit for bit.

All arithmetic is on unsigned 32-bit words. A draw is the product of an odd word of its query and one of its key, so it
costs one multiplication, whichever way round a kernel holds the scores. Each word is itself a product of two hashes:
one of the index's `FINE_BITS`, which in a tensor core's layout are known when compiling, and one of the rest.
"""

import torch
from torch import Tensor

from sparsa.runtime.symbols import smaller

STEP = 0x9E3779B1
FINE_BITS = 0b111001
QUERY_SALT, KEY_SALT = 0x100, 0x200
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B
_WORD = 0xFFFFFFFF


def drop_threshold(dropout_p: float) -> int:
    """A weight is kept when its draw, an unsigned 32-bit word, is at least this."""
    return smaller(round(dropout_p * 2**32), _WORD)


def _mix(word: Tensor) -> Tensor:
    word = (word ^ (word >> 16)) * MIX_FIRST & _WORD
    word = (word ^ (word >> 15)) * MIX_SECOND & _WORD
    return word ^ (word >> 16)


def _word(origin: Tensor, index: Tensor, salt: int) -> Tensor:
    coarse = _mix((origin + (index & ~FINE_BITS) * STEP) & _WORD)
    return (coarse | 1) * (_mix((index & FINE_BITS) + salt) | 1) & _WORD


def kept(seed: Tensor, stream: Tensor, query: Tensor, key: Tensor, dropout_p: float) -> Tensor:
    """Which weights survive. `stream` is `batch * H + head`; the three int64 indices broadcast together."""
    of_query = _word(_mix(_mix(seed[0] ^ stream) ^ seed[1]), query, QUERY_SALT)
    of_key = _word(_mix(_mix(seed[1] ^ stream) + seed[0] & _WORD), key, KEY_SALT)
    return torch.bitwise_and(of_query * of_key, _WORD) >= drop_threshold(dropout_p)
