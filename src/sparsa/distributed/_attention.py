"""Context-parallel attention: keys and values go round a ring, to the ranks whose rows read them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsa.distributed._group import Exchange, agreed
from sparsa.distributed._plan import Plan, Step
from sparsa.functional.attention.checks import broadcast_lead, checked_inputs, checked_number
from sparsa.kernels.attention import op
from sparsa.kernels.attention.call import DIFFERENTIABLE, BackwardCall, Call
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.runtime.autocast import without_autocast
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.torch_private.shortcuts import needs_gradient
from sparsa.tensor.tracing import untraced

_KEYS, _GRADIENTS = 0, 1  # tags


class _Ring(NamedTuple):
    steps: list[Step]
    options: dict[str, Any]  # fields of `Call`
    group: Any


@untraced
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    group: Any = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """This rank's rows of attention under the plan's mask. Every rank must call it, and run its backward pass.

    `q`, `k` and `v` are this rank's shards, `(B, H, plan.lengths[rank], D)`; `k` and `v` may have fewer heads. `scale`
    and `softcap` are as in `sparsa.attention`.
    """

    def check() -> tuple[Any, str, list[int]]:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must come from sparsa.distributed.plan, got {type(plan).__name__}")
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if ranks != plan.world_size:
            raise ValueError(f"the plan is for {plan.world_size} ranks, but the group has {ranks}")
        *inputs, (batch, heads, q_len, kv_len), key_heads = checked_inputs(q, k, v)
        if not q_len == kv_len == plan.lengths[rank]:
            raise ValueError(f"rank {rank} has {plan.lengths[rank]} tokens, got {q_len} queries and {kv_len} keys")
        lead = broadcast_lead("the mask", plan._support.shape, (batch, heads, plan.length, plan.length), key_heads)
        numbers = [
            None if x is None else checked_number(name, x) for name, x in (("scale", scale), ("softcap", softcap))
        ]
        if softcap is not None and softcap <= 0:
            raise ValueError(f"softcap must be positive, got {softcap}")
        options = {"mask_lead": lead, "scale": numbers[0], "softcap": numbers[1], "backend": forced_backend()}
        learns = needs_gradient(inputs)
        description = (
            f"plan {plan._fingerprint.hex()[:16]}, batch {batch}, heads {heads} and {key_heads}, head sizes "
            f"{q.shape[3]} and {v.shape[3]}, {inputs[0].dtype}, scale and softcap {numbers}, gradients {learns}"
        )
        return (*inputs, _Ring(plan._steps_of(rank, q.device), options, group)), description, []

    arguments = agreed(check, 0, group, q)[0]
    with without_autocast(q.device):
        return _Attention.apply(*arguments)


def _circulate(k: Tensor, v: Tensor, ring: _Ring, exchange: Exchange) -> Iterator[tuple[Step, Tensor, Tensor]]:
    """Each turn's keys and values. While the caller works on them, the next turn's travel, with whatever it posted."""
    keys, values = k, v
    for step, upcoming in zip(ring.steps, [*ring.steps[1:], None], strict=True):
        incoming = None
        if upcoming is not None and len(upcoming.sent):
            exchange.send(torch.cat([x.index_select(2, upcoming.sent) for x in (k, v)], 3), upcoming.target, _KEYS)
        if upcoming is not None and upcoming.received:
            incoming = exchange.receive(_packed_shape(k, v, upcoming.received), k, upcoming.source, _KEYS)
        exchange.start()
        yield step, keys, values
        exchange.finish()
        keys, values = (k, v) if incoming is None else _unpacked(incoming, k)


def _packed_shape(k: Tensor, v: Tensor, tokens: int) -> tuple[int, ...]:
    return *k.shape[:2], tokens, k.shape[3] + v.shape[3]


def _unpacked(packed: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    return packed.to(k.device).tensor_split([k.shape[3]], 3)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring) -> Tensor:
        wide = wide_dtype(q.dtype)
        total, lse = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide), q.new_full(q.shape[:3], -math.inf, dtype=wide)
        for step, keys, values in _circulate(k, v, ring, Exchange(ring.group)):
            if step.support is not None:
                part, own = op.attention(Call(q, keys, values, mask=step.support, **ring.options))
                merged = torch.logaddexp(lse, own)
                origin = merged.masked_fill(merged == -math.inf, 0)
                total.mul_((lse - origin).exp()[..., None]).addcmul_(part, (own - origin).exp()[..., None])
                lse = merged
            del keys, values
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out := total.to(q.dtype), lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """A turn's gradients go back to the owner of its keys during the next turn."""
        (q, k, v, out, lse), ring = ctx.saved_tensors, ctx.ring
        grad_q, sums = torch.zeros_like(q, dtype=lse.dtype), lse.new_zeros(_packed_shape(k, v, k.shape[2]))
        needed = [name in ("q", "k", "v") for name in DIFFERENTIABLE]
        exchange, returning = Exchange(ring.group), list[tuple[Tensor, Tensor]]()

        def add_returned() -> None:
            exchange.finish()
            while returning:
                places, grads = returning.pop()
                sums.index_add_(2, places, grads.to(sums))

        for step, keys, values in _circulate(k, v, ring, exchange):
            packed = None
            if step.support is not None:
                grads = op.attention_backward(
                    BackwardCall(out, lse, grad_out, None, needed, q, keys, values, mask=step.support, **ring.options)
                )
                grad_q += grads[0]
                packed = torch.cat(grads[1:3], 3)
                del grads
            del keys, values
            add_returned()
            if packed is not None and step is ring.steps[0]:
                sums += packed
            elif packed is not None:
                exchange.send(packed, step.source, _GRADIENTS)
            if len(step.sent):
                shape = _packed_shape(k, v, len(step.sent))
                returning.append((step.sent, exchange.receive(shape, k, step.target, _GRADIENTS)))
        exchange.start()
        add_returned()
        return grad_q.to(q.dtype), *_unpacked(sums.to(k.dtype), k), None
