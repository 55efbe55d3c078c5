"""The attention operators: `sparsa::attention`, its gradient, and its forms with a score function, output or cache."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsa.kernels.attention import plan
from sparsa.kernels.attention.call import (
    CAPTURED,
    DIFFERENTIABLE,
    BackwardCall,
    CachedCall,
    Call,
    IntoCall,
    ScoredBackwardCall,
    ScoredCachedCall,
    ScoredCall,
)
from sparsa.kernels.attention.mask_source import JAGGED, MaskSource, source_of
from sparsa.kernels.attention.routes import cached
from sparsa.kernels.common.patterns import pattern_from
from sparsa.pattern import Pattern
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Operator, Wire, with_batch
from sparsa.runtime.plan import Planned
from sparsa.scores.mods import program

_ARGUMENTS = """
    Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, Tensor? table,
    Tensor? q_coords, Tensor? k_coords, Tensor? seed,
    str mask_kind, Tensor[] mask, SymInt[] mask_shape, int mask_block_size, SymInt? last_diagonal,
    Tensor[] bias_pattern, SymInt[] bias_shape, int bias_block_size,
    SymInt[] mask_lead, SymInt[] bias_lead, SymInt[] relative_bounds, float? scale, float? softcap, str activation,
    float out_scale, float dropout_p, str? backend, bool split_lse=False
""".replace("\n", "")


def _flattened(pattern: Pattern | None) -> tuple[list[Tensor], list[int], int]:
    return ([], [], 0) if pattern is None else (list(pattern._tensors), list(pattern.shape), pattern.block_size)


_WIRES = {
    "score": Wire(2, program.flattened, program.restored),
    "mask": Wire(len(MaskSource._fields), source_of, MaskSource),
    "bias_pattern": Wire(
        3, _flattened, lambda tensors, *shape_and_size: pattern_from(*tensors, *shape_and_size) if tensors else None
    ),
}


def _hint(call: Any) -> Any:
    return call.q.shape[2] == 1, type(getattr(call.mask, "rule", None))


def _runner(planner: Callable[[Any], Any], is_scored: bool, is_cached: bool) -> Callable[[Any], Any]:
    planned = Planned(planner, (lambda call: (call.score.program, _hint(call))) if is_scored else _hint)

    def run(call: Any) -> Any:
        if type(call.mask) is MaskSource:
            support = cached.support_of(call) if is_cached else call.mask.support(call.q.shape[2], call.k.shape[2])
            call = call._replace(mask=support)
        return planned(call)

    return run


def _save(ctx: Any, call: Call, results: tuple[Tensor, ...]) -> None:
    # The backward pass reads a jagged batch's offsets again, so autograd must see them written.
    offsets = call.mask.offsets if isinstance(call.mask, MaskSource) else ()
    ctx.save_for_backward(*results, *call[:_TENSORS], *[x for x in offsets if not x.is_inference()])
    ctx.options = call[_TENSORS:]
    ctx.set_materialize_grads(False)


_TENSORS = Call._fields.index("mask")


def _gradient(ctx: Any, needed: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> dict[str, Tensor]:
    out, lse, *tensors = ctx.saved_tensors[: 2 + _TENSORS]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out  # The loss may use only `lse`.
    wanted = list(needed[: len(DIFFERENTIABLE)])
    grads = attention_backward(BackwardCall(out, lse, grad_out, grad_lse, wanted, *tensors, *ctx.options))
    return dict(zip([name for name in DIFFERENTIABLE if getattr(needed, name)], grads, strict=True))


def _save_scored(ctx: Any, call: Any, results: tuple[Tensor, Tensor]) -> None:
    ctx.score = call.score
    _save(ctx, Call._make(call[1 + len(CAPTURED) :]), (*results, *call[1 : 1 + len(CAPTURED)]))


def _scored_gradient(ctx: Any, needed: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> dict[str, Tensor]:
    out, lse, *tensors = ctx.saved_tensors[: 2 + len(CAPTURED) + _TENSORS]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    wanted = {name: getattr(needed, name) for name in DIFFERENTIABLE + CAPTURED}
    call = ScoredBackwardCall(out, lse, grad_out, grad_lse, list(wanted.values()), ctx.score, *tensors, *ctx.options)
    return dict(zip(filter(wanted.get, wanted), scored_attention_backward(call), strict=True))


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "sparsa.attention has no second derivative; for one, compose masked_matmul, softmax and matmul instead"
    )


def _folded(size: int, dims: Any, call: Any, *more: str) -> Any:
    """The call with the mapped dimension as part of its batch, or None where an item's place there matters."""
    if call.mask_lead[0] > 1 or call.seed is not None or call.table is not None or not call.split_lse:
        return None
    if call.bias is not None and (call.bias_lead[0] > 1 or call.bias.shape[0] > 1):
        return None
    names = "q", "k", "v", "alibi_slopes", *more
    if (call := with_batch(size, dims, call, *names)) is None:
        return None
    given = {name: x for name in names if (x := getattr(call, name)) is not None}
    return call._replace(
        **{name: x.transpose(0, 1).flatten(1, 2) if "lse" in name else x.flatten(0, 1) for name, x in given.items()}
    )


def _batched(size: int, dims: Any, call: Call) -> Any:
    if (folded := _folded(size, dims, call)) is None:
        return None
    out, lse = attention(folded)
    return out.unflatten(0, (size, -1)), lse.unflatten(1, (size, -1)).transpose(0, 1)


def _batched_backward(size: int, dims: Any, call: Any) -> Any:
    # The gradients of what the items share would be summed over them.
    folded = None if any(call.needed[3:]) else _folded(size, dims, call, "out", "lse", "grad_out", "grad_lse")
    return folded and [grad.unflatten(0, (size, -1)) for grad in attention_backward(folded)]


def _define(name: str, first: str, results: str, call_type: type, planner: Any, fake: Any, **rules: Any) -> Any:
    """Two overloads. Inductor's CUDA graphs may hold only one, whose mask has no description on the host to look up."""
    is_cached = hasattr(call_type, "kv_lengths")
    run, kinds = (
        _runner(planner, hasattr(call_type, "score"), is_cached),
        ("none", *(["dense"] if is_cached else JAGGED)),
    )
    tags = (torch.Tag.needs_exact_strides,)  # Results follow the inputs' memory order.
    usual, capturable = (
        Operator(
            f"{name}{overload}({first}{_ARGUMENTS}) -> {results}",
            call_type,
            run,
            fake,
            wires=_WIRES,
            tags=tags + more,
            **rules,
        )
        for overload, more in (("", OUTSIDE_GRAPHS), (".capturable", ()))
    )

    def operate(call: Any) -> Any:
        is_capturable = type(call.mask) is MaskSource and call.mask.kind in kinds and call.table is None
        return (capturable if is_capturable and call.bias_pattern is None else usual)(call)

    operate.operator = usual  # type: ignore[attr-defined]
    return operate


attention = _define(
    "attention", "", "(Tensor, Tensor)", Call, plan.forward, plan.allocate_results,
    save=_save, gradient=_gradient, batched=_batched,
)  # fmt: skip
attention_into = _define(
    "attention_into", "Tensor(a!) out, ", "Tensor", IntoCall, lambda call: plan.forward(call, call.out)[1],
    lambda call: plan.allocate_results(call)[1],
)  # fmt: skip
_RESULTS = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool[] needed, "
_SCORE = "str program, int[] numbers, " + "".join(f"Tensor? {name}, " for name in CAPTURED)
scored_attention = _define(
    "scored_attention", _SCORE, "(Tensor, Tensor)", ScoredCall, plan.forward, plan.allocate_results,
    save=_save_scored, gradient=_scored_gradient,
)  # fmt: skip
scored_attention_backward = _define(
    "scored_attention_backward", _RESULTS + _SCORE, "Tensor[]",
    ScoredBackwardCall, plan.backward, plan.allocate_gradients, gradient=_refuse_second_derivative,
)  # fmt: skip
attention_backward = _define(
    "attention_backward", _RESULTS, "Tensor[]",
    BackwardCall, plan.backward, plan.allocate_gradients, gradient=_refuse_second_derivative, batched=_batched_backward,
)  # fmt: skip
# These two have no gradient.
_CACHE = "Tensor kv_lengths, Tensor? page_table, bool is_whole, "
cached_attention = _define(
    "cached_attention", _CACHE, "(Tensor, Tensor)", CachedCall, plan.cached_forward, plan.allocate_results
)
scored_cached_attention = _define(
    "scored_cached_attention", _SCORE + _CACHE, "(Tensor, Tensor)",
    ScoredCachedCall, plan.cached_forward, plan.allocate_results,
)  # fmt: skip
