"""The attention operator: a direct route for eager calls, and `torch.library` ops for everything that traces."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsa.kernels.attention import passes
from sparsa.kernels.attention.call import DIFFERENTIABLE, Operands, Settings
from sparsa.kernels.attention.mask_source import MaskSource
from sparsa.pattern import Pattern
from sparsa.pattern.support import Support
from sparsa.runtime.torch_private.interception import forward_mode_is_active, is_eager, literal
from sparsa.runtime.torch_private.shortcuts import needs_gradient, shorten

_OPERANDS = len(Operands._fields)


def is_traced(q: Tensor) -> bool:
    """Whether a call must go through the dispatcher, because its tensors may hold no data or something records it."""
    return not is_eager(q)


def attend(
    operands: Operands, support: Support, bias_pattern: Pattern | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """`out` and `lse` of an eager call."""
    operands = Operands._make([x if x is None else literal(x) for x in operands])
    # In forward mode autograd refuses tangents, which would otherwise be dropped.
    if needs_gradient(operands[:DIFFERENTIABLE]) or forward_mode_is_active():
        return _Attention.apply(*operands, support, bias_pattern, settings)
    return passes.forward(operands, support, bias_pattern, settings)


def attend_traced(
    operands: Operands, mask: MaskSource, bias_pattern: Pattern | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """`out` and `lse`, through `sparsa::attention`."""
    return torch.ops.sparsa.attention(*operands, *mask, *_flattened(bias_pattern), *settings)


def attend_into(
    out: Tensor, operands: Operands, mask: MaskSource | Support, bias_pattern: Pattern | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The same, with no gradient, written to an `out` whose last stride is 1."""
    if isinstance(mask, Support):
        return passes.forward(operands, mask, bias_pattern, settings, out)
    return out, torch.ops.sparsa.attention_into(out, *operands, *mask, *_flattened(bias_pattern), *settings)


def _flattened(pattern: Pattern | None) -> tuple[list[Tensor], list[int], int]:
    return ([], [], 0) if pattern is None else (list(pattern._tensors), list(pattern.shape), pattern.block_size)


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "sparsa.attention has no second derivative; for one, compose masked_matmul, softmax and matmul instead"
    )


class _FirstDerivative(torch.autograd.Function):
    """Ties gradients to what they depend on, so that differentiating them raises instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], list[Tensor | None]], *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        _refuse_second_derivative()


def _incoming(out: Tensor, grad_out: Tensor | None) -> Tensor:
    """The output's gradient, which is None when the loss uses only `lse`."""
    return torch.zeros_like(out) if grad_out is None else grad_out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        operands, ctx.rest = Operands(*arguments[:_OPERANDS]), arguments[_OPERANDS:]
        out, lse = passes.forward(operands, *ctx.rest)
        ctx.save_for_backward(*operands, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        *operands, out, lse = ctx.saved_tensors
        support, bias_pattern, settings = ctx.rest
        results = out, lse, _incoming(out, literal(incoming[0])), literal(incoming[1])

        def compute() -> list[Tensor | None]:
            needed = ctx.needs_input_grad[:DIFFERENTIABLE]
            return passes.backward(Operands(*operands), support, bias_pattern, settings, results, needed)

        grads = _FirstDerivative.apply(compute, *operands, *results) if torch.is_grad_enabled() else compute()
        return *grads, *[None] * (_OPERANDS + len(ctx.rest) - DIFFERENTIABLE)


# The fields of Operands, of MaskSource, of the bias's pattern and of Settings, in their order.
_ARGUMENTS = """
    Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, Tensor? table,
    Tensor? q_coords, Tensor? k_coords, Tensor? seed,
    str mask_kind, Tensor[] mask, SymInt[] mask_shape, int mask_block_size, SymInt? last_diagonal,
    Tensor[] bias_pattern, SymInt[] bias_shape, int bias_block_size,
    SymInt[] mask_lead, SymInt[] bias_lead, SymInt[] relative_bounds, float? scale, float? softcap, str activation,
    float out_scale, float dropout_p, str? backend
""".replace("\n", "")
_MASK_END = _OPERANDS + len(MaskSource._fields)

# Results follow the inputs' memory order, and tables are looked up by the mask's contents, which a replay would skip.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)

torch.library.define("sparsa::attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
torch.library.define("sparsa::attention_into", f"(Tensor(a!) out, {_ARGUMENTS}) -> Tensor", tags=_TAGS)
torch.library.define(
    "sparsa::attention_backward",
    f"(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool[] needed, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)


def parse(arguments: Sequence[Any]) -> tuple[Operands, Support, Pattern | None, Settings]:
    operands = Operands(*arguments[:_OPERANDS])
    support = MaskSource(*arguments[_OPERANDS:_MASK_END]).support(operands.q.shape[2], operands.k.shape[2])
    tensors, shape, block_size, mask_lead, bias_lead, bounds, *rest = arguments[_MASK_END:]
    bias_pattern = Pattern._from_tensors(tensors, tuple(shape), block_size) if tensors else None
    return operands, support, bias_pattern, Settings(tuple(mask_lead), tuple(bias_lead), tuple(bounds), *rest)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return passes.forward(*parse(arguments))


@torch.library.register_fake("sparsa::attention")
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return passes.allocate_results(q, v)


@torch.library.impl("sparsa::attention_into", "default")
def _forward_into(out: Tensor, *arguments: Any) -> Tensor:
    return passes.forward(*parse(arguments), out=out)[1]


@torch.library.register_fake("sparsa::attention_into")
def _fake_forward_into(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return passes.allocate_results(q, v)[1]


def _backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, needed: list[bool], *arguments: Any
) -> list[Tensor]:
    grads = passes.backward(*parse(arguments), (out, lse, grad_out, grad_lse), needed)
    return [grad for grad, wanted in zip(grads, needed, strict=True) if wanted and grad is not None]


@torch.library.register_fake("sparsa::attention_backward")
def _fake_backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, needed: list[bool], *arguments: Any
) -> list[Tensor]:
    return [
        passes.empty_in_order_of(x, x.shape[3]) if position < 3 else x.new_empty(x.shape)
        for position, x in enumerate(arguments[:DIFFERENTIABLE])
        if needed[position]
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_OPERANDS], *output)
    ctx.rest = inputs[_OPERANDS:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    *operands, out, lse = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:DIFFERENTIABLE])
    grads = iter(
        torch.ops.sparsa.attention_backward(out, lse, _incoming(out, grad_out), grad_lse, needed, *operands, *ctx.rest)
    )
    # Autograd wants the inputs' structure back: a list for each list of tensors.
    others = [[None] * len(need) if isinstance(need, list) else None for need in ctx.needs_input_grad[DIFFERENTIABLE:]]
    return *(next(grads) if wanted else None for wanted in needed), *others


torch.library.impl("sparsa::attention", "default", _forward)
torch.library.impl("sparsa::attention_backward", "default", _backward)
shorten(torch.ops.sparsa.attention.default, _forward)
shorten(torch.ops.sparsa.attention_backward.default, _backward)
torch.library.register_autograd("sparsa::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("sparsa::attention_backward", _refuse_second_derivative)
