"""Context-parallel attention: keys and values go round a ring, to the ranks whose rows read them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsa.distributed._group import Exchange, agreed
from sparsa.distributed._plan import Plan, Step
from sparsa.functional.attention.checks import broadcast_lead, checked_inputs, checked_number, per_head
from sparsa.functional.attention.score_mod import ScoreMod, passable, traced_function
from sparsa.kernels.attention import op
from sparsa.kernels.attention.call import DIFFERENTIABLE, BackwardCall, Call, ScoredBackwardCall, scored
from sparsa.kernels.attention.plan import sink_gradient
from sparsa.kernels.attention.problem import Results
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.runtime.autocast import without_autocast
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.torch_private.shortcuts import needs_gradient
from sparsa.scores.mods.program import MOST_TENSORS, Score, ScoreFunction, renumbered
from sparsa.tensor.tracing import untraced

_KEYS, _GRADIENTS = 0, 1  # tags


class _Ring(NamedTuple):
    steps: list[Step]
    options: dict[str, Any]  # fields of `Call`
    group: Any
    score: Score | None  # It reads two more tables: the positions of the queries and of the keys.
    seeds: Tensor | None  # for each turn

    def call(self, step: Step, q: Tensor, k: Tensor, v: Tensor, tables: Sequence[Tensor]) -> Any:
        seed = None if self.seeds is None else self.seeds[step.source]
        call = Call(q, k, v, seed=seed, mask=step.support, **self.options)  # type: ignore[arg-type]
        if self.score is None:
            return call
        return scored(ScoreFunction(*self.score, (*tables, self.steps[0].positions, step.positions)), call)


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
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: ScoreMod | None = None,
) -> Tensor:
    """This rank's rows of attention under the plan's mask. Every rank must call it, and run its backward pass.

    `q`, `k` and `v` are this rank's shards, `(B, H, plan.lengths[rank], D)`; `k` and `v` may have fewer heads. The
    keywords are as in `sparsa.attention`, with positions in the whole sequence. Slopes, sinks and the tensors that
    `score_mod` reads get this rank's part of their gradient, which the caller sums as for any replicated parameter.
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
        rate, seeds = checked_number("dropout_p", dropout_p, 0, 1), None
        if rate == 1:
            options["out_scale"] = 0.0
        elif rate:  # Ranks often share their generator's seed.
            options["dropout_p"], seeds = rate, torch.randint(2**31, (ranks, ranks, 2), device=q.device)[rank]
        own_sinks = None if sinks is None else per_head("sinks", sinks, inputs[0], (heads,))
        score, tables = _function(score_mod, alibi_slopes, inputs[0], (batch, heads, plan.length, plan.length))
        features = score and hashlib.sha256(score.program.text.encode()).hexdigest()[:8], sinks is not None, rate
        learns = needs_gradient([*inputs, own_sinks, *tables])
        description = (
            f"plan {plan._fingerprint.hex()[:16]}, batch {batch}, heads {heads} and {key_heads}, head sizes "
            f"{q.shape[3]} and {v.shape[3]}, {inputs[0].dtype}, scale and softcap {numbers}, gradients {learns}, "
            f"function, sinks and dropout {features}"
        )
        ring = _Ring(plan._steps_of(rank, q.device), options, group, score, seeds)
        return (ring, *inputs, own_sinks, *tables), description, []

    arguments = agreed(check, 0, group, q)[0]
    with without_autocast(q.device):
        return _Attention.apply(*arguments)


def _function(
    score_mod: ScoreMod | None, slopes: Tensor | None, q: Tensor, sizes: tuple[int, int, int, int]
) -> tuple[Score | None, tuple[Tensor, ...]]:
    """ALiBi and `score_mod`, traced once for the whole sequence."""
    if score_mod is None and slopes is None:
        return None, ()
    score_mod = None if score_mod is None else passable(score_mod, q)
    slopes = None if slopes is None else per_head("alibi_slopes", slopes, q, sizes[:2])

    def both(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = score if slopes is None else score - slopes[b, h] * (i - j).abs()
        return score if score_mod is None else score_mod(score, b, h, i, j)

    program, numbers, tables, _ = traced_function(both, q, sizes)
    if len(tables) > MOST_TENSORS - 2:
        raise NotImplementedError(f"here score_mod may read {MOST_TENSORS - 2} tensors, got {len(tables)}")
    return Score(renumbered(program), numbers), tables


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
    def forward(
        ctx: Any, ring: _Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *tables: Tensor
    ) -> Tensor:
        wide = wide_dtype(q.dtype)
        total, lse = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide), q.new_full(q.shape[:3], -math.inf, dtype=wide)
        if sinks is not None:
            lse[:] = sinks[:, None]
        attend = op.attention if ring.score is None else op.scored_attention
        for step, keys, values in _circulate(k, v, ring, Exchange(ring.group)):
            if step.support is not None:
                part, own = attend(ring.call(step, q, keys, values, tables))
                merged = torch.logaddexp(lse, own)
                origin = merged.masked_fill(merged == -math.inf, 0)
                total.mul_((lse - origin).exp()[..., None]).addcmul_(part, (own - origin).exp()[..., None])
                lse = merged
            del keys, values
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out := total.to(q.dtype), lse, sinks, *tables)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """A turn's gradients go back to the owner of its keys during the next turn."""
        (q, k, v, out, lse, sinks, *tables), ring = ctx.saved_tensors, ctx.ring
        grad_q, sums = torch.zeros_like(q, dtype=lse.dtype), lse.new_zeros(_packed_shape(k, v, k.shape[2]))
        needed, learned = [name in ("q", "k", "v") for name in DIFFERENTIABLE], ctx.needs_input_grad[5:]
        of_tables = [
            torch.zeros_like(x, dtype=lse.dtype) if wanted else None for x, wanted in zip(tables, learned, strict=True)
        ]
        differentiate, kind = op.attention_backward, BackwardCall
        if ring.score is not None:
            differentiate, kind, needed = op.scored_attention_backward, ScoredBackwardCall, [*needed, *learned]
        exchange, returning = Exchange(ring.group), list[tuple[Tensor, Tensor]]()

        def add_returned() -> None:
            exchange.finish()
            while returning:
                places, grads = returning.pop()
                sums.index_add_(2, places, grads.to(sums))

        for step, keys, values in _circulate(k, v, ring, exchange):
            packed = None
            if step.support is not None:
                grads = differentiate(kind(out, lse, grad_out, None, needed, *ring.call(step, q, keys, values, tables)))
                for total, grad in zip([x for x in of_tables if x is not None], grads[3:], strict=True):
                    total += grad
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
        of_sinks = None
        if ctx.needs_input_grad[4]:
            of_sinks = sink_gradient(
                sinks, Results(out, torch.stack([lse, torch.zeros_like(lse)]), grad_out, None)
            ).sum((0, 2))
        return None, grad_q.to(q.dtype), *_unpacked(sums.to(k.dtype), k), of_sinks, *of_tables
