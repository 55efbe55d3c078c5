"""The ``sparsa::paired_product`` op, whose gradients are two more of itself."""

from typing import Any

from torch import Tensor

from sparsa.kernels.matmul.op import refuse_tangents
from sparsa.kernels.paired.problem import Factor
from sparsa.kernels.pattern_ops import backend_module, check_values, define
from sparsa.kernels.sampled.reference import clear_absent_
from sparsa.pattern import Pattern


def paired_product(left: Factor, right: Factor, pattern: Pattern, backend: str | None = None) -> Tensor:
    """The values ``(*batch, nnz, b, b)`` of ``left @ right`` on `pattern`. The factors have those batch dimensions."""
    refuse_tangents([left.values, right.values])
    patterns = left.stored, right.stored, pattern
    indices = [tensor for one in patterns for tensor in one._tensors]
    shapes = [list(one.shape) for one in patterns]
    return _op(left.values, right.values, indices, *shapes, left.transposed, right.transposed, backend)


def _patterns(indices: list[Tensor], shapes: Any, size: int) -> list[Pattern]:
    return [Pattern._from_tensors(indices[4 * n : 4 * n + 4], shape, size) for n, shape in enumerate(shapes)]


def _allocate(a: Tensor, b: Tensor, indices: list[Tensor], *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-3], indices[9].shape[0], *a.shape[-2:]))


def _run(a: Tensor, b: Tensor, indices: list[Tensor], *arguments: Any) -> Tensor:
    *shapes, a_transposed, b_transposed, backend = arguments
    first, second, pattern = _patterns(indices, shapes, a.shape[-1])
    check_values(a, first)
    check_values(b, second)
    (*lead, height, inner), (*other_lead, depth, width) = (
        (*shape[:-2], shape[-1], shape[-2]) if flip else shape
        for shape, flip in ((shapes[0], a_transposed), (shapes[1], b_transposed))
    )
    if (a.shape[:-3], a.dtype, lead, inner, [*lead, height, width]) != (
        b.shape[:-3],
        b.dtype,
        other_lead,
        depth,
        list(shapes[2]),
    ):
        raise ValueError(f"values {tuple(a.shape)} and {tuple(b.shape)} on patterns of shapes {shapes} do not multiply")
    module, out = backend_module("paired", "sparse @ sparse", a, backend), _allocate(a, b, indices)
    if not (out.numel() and a.numel() and b.numel()):
        return out.zero_()
    a, b = (x.resolve_conj().contiguous().view(-1, *x.shape[-3:]) for x in (a, b))
    flat = out.view(-1, *out.shape[-3:])
    module.multiply(Factor(a, first, a_transposed), Factor(b, second, b_transposed), pattern, flat)
    clear_absent_(flat, pattern)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, indices, *ctx.shapes, ctx.a_transposed, ctx.b_transposed, ctx.backend = inputs
    ctx.save_for_backward(a, b, *indices)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    a, b, *indices = ctx.saved_tensors
    first, second, pattern = _patterns(indices, ctx.shapes, a.shape[-1])
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        factors = Factor(grad, pattern, False), Factor(b.conj(), second, not ctx.b_transposed)
        grad_a = _maybe_transposed(*factors, first, ctx.a_transposed, ctx.backend)
    if ctx.needs_input_grad[1]:
        factors = Factor(a.conj(), first, not ctx.a_transposed), Factor(grad, pattern, False)
        grad_b = _maybe_transposed(*factors, second, ctx.b_transposed, ctx.backend)
    return grad_a, grad_b, [None] * len(indices), *[None] * 6


def _maybe_transposed(left: Factor, right: Factor, pattern: Pattern, transposed: bool, backend: str | None) -> Tensor:
    if transposed:
        left, right = (factor._replace(transposed=not factor.transposed) for factor in (right, left))
    return paired_product(left, right, pattern, backend)


_op = define(
    "paired_product(Tensor a, Tensor b, Tensor[] patterns, SymInt[] a_shape, SymInt[] b_shape, SymInt[] shape, "
    "bool a_transposed, bool b_transposed, str? backend) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
)
