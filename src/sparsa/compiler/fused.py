"""The functions that the passes put into a graph. Each is traced on fake tensors, like any other operation."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.api import dense_attention
from sparsa.functional.linear import linear_from_values
from sparsa.functional.matmul import cast_operands
from sparsa.kernels.matmul.activation_ops import activated_matmul, gated_matmul
from sparsa.kernels.matmul.op import sparse_matmul
from sparsa.kernels.matmul.stacked_op import stacked_matmul
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import autocast
from sparsa.runtime.backend import forced_backend
from sparsa.tensor import SparseTensor, entries, traced, unwrap_stored
from sparsa.tensor.tracing import run_by_name, unflatten

# A sparse tensor, or its values and its flattened pattern.
Weight = SparseTensor | tuple[Tensor, Any]


def _stored(weight: Weight) -> tuple[Tensor, Pattern, bool]:
    return unwrap_stored(weight) if isinstance(weight, SparseTensor) else (weight[0], unflatten(weight[1]), False)


@traced
def attention_chain(
    q: Tensor,
    keys_transposed: Tensor,
    v: Tensor,
    mask: Any,
    scales: list[tuple[Any, bool]],
    bias: Tensor | None,
    activation: str,
    dropout_p: float,
    out: Tensor | None = None,
) -> Tensor:
    """`scales` are numbers or tensors that broadcast to `q`, each with whether it divides."""
    scale, (q, k, v) = 1.0, autocast(q, keys_transposed.mT, v)
    for factor, divides in scales:
        if isinstance(factor, Tensor):
            q = (q / factor if divides else q * factor).to(q.dtype)
        else:
            scale *= 1 / float(factor) if divides else float(factor)
    lead = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask, bias) if x is not None))
    q, k, v = (x.expand(*(1, 1, *lead)[-2:], -1, -1) for x in (q, k, v))
    target = None if out is None else out[(None,) * (2 - len(lead))]
    options = {"scale": scale, "bias": bias, "dropout_p": float(dropout_p), "activation": activation}
    return attention_into(q, k, v, mask, options, target)[(0,) * (2 - len(lead))]


@traced
def fused_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, residual: Tensor | None, out: Any = None
) -> Tensor:
    values, pattern, transposed = _stored(weight)
    return linear_from_values(x, values, pattern, bias, activation, residual, transposed, out)


@traced
def matrix_product(sparse: SparseTensor, dense: Tensor, out: Tensor | None = None) -> Tensor:
    values, pattern, transposed = unwrap_stored(sparse)
    values, dense = cast_operands(values, dense)
    return sparse_matmul(entries.to_blocks(values, pattern), pattern, dense, transposed, forced_backend(), out=out)


@traced
def attention_into(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any], out: Tensor | None = None
) -> Tensor:
    return dense_attention(q, k, v, unflatten(mask), **{"backend": forced_backend(), **options}, out=out)


class _Standing(torch.autograd.Function):
    """`value` stands for the concatenation of `parts`, which get its gradient. Unused, they are never computed."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, dim: int, *parts: Tensor) -> Tensor:
        ctx.dim, ctx.sizes = dim, [part.shape[dim] for part in parts]
        ctx.mark_dirty(value)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *grad.split(ctx.sizes, ctx.dim)


def _standing_for(value: Tensor, dim: int, parts: list[Tensor]) -> Tensor:
    return _Standing.apply(value, dim, *parts) if any(part.requires_grad for part in parts) else value


@traced
def parallel_linears(x: Tensor, weights: list[Weight], biases: list[Tensor | None]) -> tuple[Tensor, ...]:
    """Several layers' results, as views of one product. Their gradients are taken one by one."""
    parts = [fused_linear(x, weight, bias, None, None) for weight, bias in zip(weights, biases, strict=True)]
    widths, dtype = [part.shape[-1] for part in parts], parts[0].dtype
    with torch.no_grad():
        stored = [_stored(weight) for weight in weights]
        blocks = [entries.to_blocks(values.to(dtype), pattern) for values, pattern, _ in stored]
        bias = None
        if any(own is not None for own in biases):
            filled = [x.new_zeros(()) if own is None else own for own in biases]
            bias = torch.cat([own.to(dtype).expand(width) for own, width in zip(filled, widths, strict=True)])
        tokens = x.to(dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])
        joint = stacked_matmul(blocks, [pattern for _, pattern, _ in stored], tokens, bias, forced_backend())
    # Each slice stands for its own layer, so that a layer whose result is unused gets no gradient.
    slices = joint.view(*x.shape[:-1], sum(widths)).split(widths, -1)
    return tuple(_standing_for(own.detach(), -1, [part]) for own, part in zip(slices, parts, strict=True))


class _Gate(torch.autograd.Function):
    """`out` is a layer's result on the activation of `inputs`, which get their gradient from here."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, inputs: Tensor, blocks: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(inputs, blocks)
        ctx.rest = rest
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, blocks), (pattern, transposed, *options) = ctx.saved_tensors, ctx.rest
        by_token = grad.to(blocks.dtype).reshape(inputs.shape[0], grad.shape[-1])
        gated = gated_matmul(blocks, pattern, by_token.t(), not transposed, inputs.t(), *options)
        return grad, gated.t(), None, *[None] * len(ctx.rest)


@traced
def linear_pair(x: Tensor, first: tuple[Weight, Tensor | None, str], second: tuple[Weight, Any, Any]) -> Tensor:
    """Two layers in training: a weight, a bias and an activation, then a weight, a bias and a residual."""
    (weight, bias, activation), backend = first, forced_backend()
    unfused, tokens = fused_linear(x, weight, bias, None, None), math.prod(x.shape[:-1])
    dtype, width = unfused.dtype, unfused.shape[-1]

    def operands(weight: Weight) -> tuple[Tensor, Pattern, bool]:
        values, pattern, transposed = _stored(weight)
        return entries.to_blocks(values.detach().to(dtype), pattern), pattern, transposed

    with torch.no_grad():
        (blocks, pattern, transposed), dense = operands(weight), x.to(dtype).reshape(tokens, x.shape[-1]).t()
        bias = None if bias is None else bias.to(dtype).expand(width)
        sums, hidden = activated_matmul(blocks, pattern, dense, transposed, bias, activation, backend)
    out = fused_linear(hidden.t().view(unfused.shape), *second[:2], None, second[2])
    inputs = _standing_for(sums.t().detach(), 0, [unfused.reshape(tokens, width)])
    return _Gate.apply(out, inputs, *operands(second[0]), activation, backend)


@traced
def concatenated(pieces: list[Any], dim: int, stacks: bool) -> Tensor:
    """Each piece is a tensor, or the name and arguments of a function of this module that takes `out`."""
    parts = [piece if isinstance(piece, Tensor) else run_by_name(*piece) for piece in pieces]
    parts = [part.unsqueeze(dim) for part in parts] if stacks else parts
    shape, done = list(parts[0].shape), 0
    shape[dim] = sum(part.shape[dim] for part in parts)
    whole = torch.empty(shape, dtype=parts[0].dtype, device=parts[0].device)
    with torch.no_grad():
        for piece, part in zip(pieces, parts, strict=True):
            place = whole.narrow(dim, done, part.shape[dim])
            if isinstance(piece, Tensor):
                place.copy_(part)
            else:
                run_by_name(*piece, out=place.squeeze(dim) if stacks else place)
            done = done + part.shape[dim]
    return _standing_for(whole, dim, parts)
