"""The commonest call, with no gradient and no option but a scale, as one plan whose conditions are its checks."""

import math
from typing import Any

from torch import Tensor

from sparsa.functional.attention.checks import broadcast_lead, checked_sizes
from sparsa.kernels.attention import plan
from sparsa.kernels.attention.call import Call
from sparsa.masks import Mask
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.plan import Planned, observed
from sparsa.runtime.torch_private.shortcuts import any_autocast, may_skip_dispatcher, needs_gradient
from sparsa.support.support import Support


def try_plain(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, may_group: bool = True) -> Tensor | None:
    """The output, or None for any other call. With `may_group`, `k` and `v` may have fewer heads."""
    operands = q, k, v
    if not may_skip_dispatcher(operands) or k is None or v is None or needs_gradient(operands) or any_autocast():
        return None
    if scale is not None and not (type(scale) is float and math.isfinite(scale)):
        return None
    if type(mask) is Mask:
        mask = mask._support
    elif mask is not None and not (type(mask) is str and mask == "causal"):
        return None
    return _planned(q, k, v, mask, scale, may_group, forced_backend())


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


_planned = Planned(_plan, lambda q, k, v, mask, *_: type(getattr(mask, "rule", mask)))
