"""The ``sparsa::paired_product`` op, whose gradients are two more of itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.common.lines import clear_absent_, lines_of
from sparsa.kernels.common.patterns import check_values
from sparsa.kernels.common.routing import entry_obstacles, plan_kernel
from sparsa.kernels.paired.problem import Factor
from sparsa.pattern import Pattern
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Operator, Wire
from sparsa.runtime.plan import Planned, step


class Product(NamedTuple):
    a: Tensor
    b: Tensor
    patterns: tuple[Pattern, ...]  # of `a` and of `b` as they are stored, and of the result
    a_transposed: bool
    b_transposed: bool
    backend: str | None


def paired_product(left: Factor, right: Factor, pattern: Pattern, backend: str | None = None) -> Tensor:
    """The values ``(*batch, nnz, b, b)`` of ``left @ right`` on `pattern`. The factors have those batch dimensions."""
    patterns = left.stored, right.stored, pattern
    return _op(Product(left.values, right.values, patterns, left.transposed, right.transposed, backend))


def _flatten(patterns: Sequence[Pattern]) -> list[Any]:
    return [[tensor for one in patterns for tensor in one._tensors], *[list(one.shape) for one in patterns]]


def _restore(indices: list[Tensor], *shapes: Sequence[int]) -> tuple[Pattern, ...]:
    size = indices[3].shape[1]  # Even an empty table of bitmaps has a row for each of a block's.
    return tuple(Pattern._from_tensors(indices[4 * n : 4 * n + 4], shape, size) for n, shape in enumerate(shapes))


def _allocate(call: Product) -> Tensor:
    return call.a.new_empty((*call.a.shape[:-3], call.patterns[-1].nnz, *call.a.shape[-2:]))


def _plan(call: Product) -> Tensor:
    a, b, (first, second, pattern), a_transposed, b_transposed, backend = call
    check_values(a, first)
    check_values(b, second)
    (*lead, height, inner), (*other_lead, depth, width) = (
        (*shape[:-2], shape[-1], shape[-2]) if flip else shape
        for shape, flip in ((first.shape, a_transposed), (second.shape, b_transposed))
    )
    wanted = a.shape[:-3], a.shape[-1], a.dtype, a.device, a.device, lead, inner, (*lead, height, width)
    if (b.shape[:-3], b.shape[-1], b.dtype, b.device, pattern.device, other_lead, depth, pattern.shape) != wanted:
        shapes = [list(one.shape) for one in call.patterns]
        raise ValueError(f"values {tuple(a.shape)} and {tuple(b.shape)} on patterns of shapes {shapes} do not multiply")
    out = _allocate(call)
    if not (out.numel() and a.numel() and b.numel()):
        return out.zero_()
    a, b, flat = (x.contiguous().view(-1, *x.shape[-3:]) for x in (a, b, out))
    factors = Factor(a, first, a_transposed), Factor(b, second, b_transposed)
    obstacles = entry_obstacles(a.dtype, a.shape[-1])
    plan_kernel("sparse @ sparse", "paired.multiply", backend, obstacles, *factors, pattern, flat)
    if lines_of(pattern, False).bitmaps is not None:
        step(clear_absent_, flat, pattern)
    return out


def _save(ctx: Any, call: Product, _: Tensor) -> None:
    ctx.patterns, ctx.transposed, ctx.backend = call.patterns, (call.a_transposed, call.b_transposed), call.backend
    ctx.save_for_backward(call.a, call.b)


def _gradient(ctx: Any, needed: Any, grad: Tensor) -> dict[str, Tensor | None]:
    (a, b), (first, second, pattern), (a_transposed, b_transposed) = ctx.saved_tensors, ctx.patterns, ctx.transposed
    upstream = Factor(grad, pattern, False)

    def product(left: Factor, right: Factor, onto: Pattern, transposed: bool) -> Tensor:
        if transposed:
            left, right = (factor._replace(transposed=not factor.transposed) for factor in (right, left))
        return paired_product(left, right, onto, ctx.backend)

    return {
        "a": product(upstream, Factor(b.conj(), second, not b_transposed), first, a_transposed) if needed.a else None,
        "b": product(Factor(a.conj(), first, not a_transposed), upstream, second, b_transposed) if needed.b else None,
    }


_op: Operator[Product] = Operator(
    "paired_product(Tensor a, Tensor b, Tensor[] patterns, SymInt[] a_shape, SymInt[] b_shape, SymInt[] shape, "
    "bool a_transposed, bool b_transposed, str? backend) -> Tensor",
    Product,
    Planned(_plan, lambda call: (call.a.dtype, call.a.shape[-1], call.a_transposed, call.b_transposed)),
    _allocate,
    wires={"patterns": Wire(4, _flatten, _restore)},
    save=_save,
    gradient=_gradient,
    broadcasts=["a", "b"],
    tags=OUTSIDE_GRAPHS,  # Listing the pairs of blocks waits for the GPU.
)
