"""The commonest call, with no gradient and no option but a scale, as one plan whose conditions are its checks."""

import math
from typing import Any

from torch import Tensor

from sparsa.functional.attention.checks import broadcast_lead, cached_sizes, checked_sizes, is_whole_mask
from sparsa.kernels.attention import plan
from sparsa.kernels.attention.call import CachedCall, Call
from sparsa.masks import Mask
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.plan import Planned, observed
from sparsa.runtime.torch_private.shortcuts import any_autocast, may_skip_dispatcher, needs_gradient
from sparsa.support.support import Support


def _plain_mask(operands: tuple[Any, ...], mask: Any, scale: Any) -> Any:
    """The mask as a planner takes it, or False if the call is not plain."""
    if not may_skip_dispatcher(operands) or operands[1] is None or operands[2] is None:
        return False
    if needs_gradient(operands) or any_autocast():
        return False
    if scale is not None and not (type(scale) is float and math.isfinite(scale)):
        return False
    if type(mask) is Mask:
        return mask._support
    return mask if mask is None or (type(mask) is str and mask == "causal") else False


def try_plain(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, may_group: bool = True) -> Tensor | None:
    """The output, or None for any other call. With `may_group`, `k` and `v` may have fewer heads."""
    mask = _plain_mask((q, k, v), mask, scale)
    return None if mask is False else _planned(q, k, v, mask, scale, may_group, forced_backend())


def try_plain_step(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, lengths: Any, table: Any) -> Tensor | None:
    """`try_plain`, over a cache."""
    mask = lengths is not None and _plain_mask((q, k, v, lengths, table), mask, scale)
    return None if mask is False else _planned_step(q, k, v, mask, scale, lengths, table, forced_backend())


def are_usual(q: Tensor, k: Tensor, v: Tensor, may_group: bool) -> bool:
    """Whether they are `(B, H, L, D)`, with nothing to broadcast."""
    if not q.ndim == k.ndim == v.ndim == 4:
        return False
    return (
        q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1] and (may_group or q.shape[1] == k.shape[1])
    )


def _plan(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, may_group: bool, backend: str | None) -> Any:
    if not are_usual(q, k, v, may_group):
        return None
    sizes, key_heads = checked_sizes(q, k, v)
    if isinstance(mask, Support):
        if mask.shape[-2] != sizes[2] or mask.shape[-1] != sizes[3]:  # It may broadcast.
            return None
        lead = broadcast_lead("the mask", mask.shape, sizes, key_heads)
    else:
        mask, lead = observed(Support.up_to)(*sizes[2:], sizes[3] - (0 if mask is None else sizes[2])), (1, 1)
    return plan.forward(Call(q, k, v, mask=mask, mask_lead=lead, scale=scale, backend=backend))[0]


def _plan_step(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, lengths: Any, table: Any, backend: Any) -> Any:
    (batch, heads, q_len, capacity), key_heads = cached_sizes(q, k, v, lengths, table)
    if isinstance(mask, Support):
        is_whole = is_whole_mask("the mask", mask.shape, (batch, heads, q_len, capacity))
        if not is_whole and (mask.shape[-2] != q_len or mask.shape[-1] != capacity):  # It broadcasts.
            return None
        lead = broadcast_lead("the mask", mask.shape, (batch, heads, mask.shape[-2], capacity), key_heads)
    else:
        mask, lead, is_whole = observed(Support.up_to)(capacity, capacity, 0 if mask else capacity), (1, 1), True
    call = CachedCall(lengths, table, is_whole, q, k, v, mask=mask, mask_lead=lead, scale=scale, backend=backend)
    return plan.cached_forward(call)[0]


def _hint(q: Tensor, k: Tensor, v: Tensor, mask: Any, *_: Any) -> type:
    return type(getattr(mask, "rule", mask))


_planned, _planned_step = Planned(_plan, _hint), Planned(_plan_step, _hint)
