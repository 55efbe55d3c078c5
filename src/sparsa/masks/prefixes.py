"""Prefix language models."""

from typing import Any

from sparsa.masks.arguments import Device, Integers, both_lengths, finished, integers, plain_shape, shape_of_integers
from sparsa.masks.mask import Mask
from sparsa.masks.packing import first_keys
from sparsa.masks.tracing import builder
from sparsa.masks.windows import causal_support
from sparsa.support.support import Support


def _shape(q_len: Any, prefix: Any, **keywords: Any) -> tuple[Any, ...]:
    batch = shape_of_integers(prefix)
    return *((*batch, 1) if batch else ()), *plain_shape(q_len, **keywords)


@builder(_shape)
def prefix_lm(
    q_len: int, prefix: Integers, *, kv_len: int | None = None, block_size: int | None = None, device: Device = None
) -> Mask:
    """Keeps `j <= i` or `j < prefix`. With one prefix per batch item, the shape is `(B, 1, q_len, kv_len)`."""
    q_len, kv_len = both_lengths(q_len, kv_len)
    batched = bool(shape_of_integers(prefix))
    keys = first_keys(integers("prefix", prefix, 0, kv_len, int(batched)).reshape(-1), q_len, kv_len)
    if not batched:
        keys = Support((q_len, kv_len), keys.rule)
    return finished(causal_support(q_len, kv_len) | keys, block_size, device)
