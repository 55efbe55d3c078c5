"""Bands around the diagonal. With two lengths, `i` is the query's index plus `kv_len - q_len`."""

from sparsa.masks.arguments import Device, both_lengths, finished, integer, plain_shape
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.support.rules import Band
from sparsa.support.support import Support


def causal_support(q_len: int, kv_len: int) -> Support:
    return window_support(q_len, kv_len, INDEX_LIMIT, 0)


def window_support(q_len: int, kv_len: int, left: int, right: int, step: int = 1) -> Support:
    """The band is not cut to the shape, because a jagged batch applies it to sequences of any length."""
    shift = kv_len - q_len
    lo, hi = shift - min(left, INDEX_LIMIT) // step * step, shift + min(right, INDEX_LIMIT) // step * step
    return Support((q_len, kv_len), Band(lo, hi, step if lo < hi else 1))


@builder(plain_shape)
def causal(q_len: int, *, kv_len: int | None = None, block_size: int | None = None, device: Device = None) -> Mask:
    """Keeps `j <= i`."""
    return finished(causal_support(*both_lengths(q_len, kv_len)), block_size, device)


@builder(plain_shape)
def sliding_window(
    q_len: int,
    left: int,
    right: int = 0,
    *,
    kv_len: int | None = None,
    block_size: int | None = None,
    device: Device = None,
) -> Mask:
    """Keeps `-right <= i - j <= left`: the query's own position, `left` keys before it and `right` after."""
    support = window_support(*both_lengths(q_len, kv_len), integer("left", left), integer("right", right))
    return finished(support, block_size, device)


@builder(plain_shape)
def dilated(
    q_len: int,
    left: int,
    right: int = 0,
    *,
    step: int,
    kv_len: int | None = None,
    block_size: int | None = None,
    device: Device = None,
) -> Mask:
    """Keeps `-right <= i - j <= left` where `(i - j) % step == 0`."""
    reach = integer("left", left), integer("right", right), integer("step", step, 1, INDEX_LIMIT)
    return finished(window_support(*both_lengths(q_len, kv_len), *reach), block_size, device)
