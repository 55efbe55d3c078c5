"""The ``sparsa::eig`` op, its back ends, and its place in autograd and vmap."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.eig.gradients import pull_back, push_forward
from sparsa.kernels.eig.problem import LARGEST_KERNEL_SIZE, NOT_FINITE, Problem
from sparsa.runtime import nvrtc
from sparsa.runtime.backend import choose_backend, kernel_module
from sparsa.runtime.torch_private.readable import is_readable
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher, needs_gradient

_DTYPES = {
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}

_library = torch.library.Library("sparsa", "FRAGMENT")
_library.define(
    "eig(Tensor matrices, bool with_vectors, bool check_errors, str? backend, SymInt first_index) "
    "-> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),  # Checking for errors waits for the GPU.
)
_library.define(
    "eig_backward(Tensor matrices, Tensor values, Tensor vectors, Tensor? grad_values, Tensor? grad_vectors) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_op, _backward_op = torch.ops.sparsa.eig.default, torch.ops.sparsa.eig_backward.default


def eig(
    matrices: Tensor, with_vectors: bool, check_errors: bool, backend: str | None, first_index: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Eigenvalues, eigenvectors and statuses. The vectors have no columns unless the caller or autograd needs them.

    An error counts the last batch dimension from `first_index`, for a caller that passes a slice.
    """
    if torch.compiler.is_compiling():
        needs_vectors = torch.is_grad_enabled() and matrices.requires_grad
        return _Eig.apply(matrices, with_vectors or needs_vectors, check_errors, backend, first_index)
    if may_skip_dispatcher([matrices]) and not needs_gradient([matrices]):
        return _run(matrices, with_vectors, check_errors, backend, first_index)
    needs_vectors = not with_vectors and _may_be_differentiated(matrices)
    return _EigWithTangents.apply(matrices, with_vectors or needs_vectors, check_errors, backend, first_index)


def _may_be_differentiated(matrices: Tensor) -> bool:
    # The wrappers of torch.func hide whether the tensor inside them is tracked.
    if torch.func.debug_unwrap(matrices, recurse=False) is not matrices:
        return True
    tracked = torch.is_grad_enabled() and matrices.requires_grad
    return tracked or torch.autograd.forward_ad.unpack_dual(matrices).tangent is not None


def check_matrices(matrices: Tensor) -> None:
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"eig needs square matrices of shape (..., n, n), got {tuple(matrices.shape)}")
    if matrices.dtype not in _DTYPES:
        raise TypeError(f"eig needs float32, float64, complex64 or complex128, got {matrices.dtype}")


def _allocate(matrices: Tensor, with_vectors: bool, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    check_matrices(matrices)
    *batch, n, _columns = matrices.shape
    dtype = _DTYPES[matrices.dtype]
    return (
        matrices.new_empty((*batch, n), dtype=dtype),
        matrices.new_empty((*batch, n, n if with_vectors else 0), dtype=dtype),
        matrices.new_empty(batch, dtype=torch.int32),
    )


def _choose_backend(matrices: Tensor, forced: str | None) -> str:
    n = matrices.shape[-1]
    obstacle = f"it takes sizes up to {LARGEST_KERNEL_SIZE}, got {n}" if n > LARGEST_KERNEL_SIZE else None
    if matrices.is_cuda and torch.version.hip is None and forced != "reference" and not nvrtc.available():
        obstacle = "NVRTC is not installed"
    # The CPU kernel takes as long for one matrix as for a vector's worth of them.
    if forced is None and matrices.is_cpu and matrices.shape[:-2].numel() * 24 < n:
        return "reference"
    return choose_backend("eig", matrices.device, forced, {"cuda": obstacle, "cpu": obstacle, "reference": None})


def _run(
    matrices: Tensor, with_vectors: bool, check_errors: bool, backend: str | None, first_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    values, vectors, info = _allocate(matrices, with_vectors)
    name = _choose_backend(matrices, backend)
    if matrices.numel() == 0:
        return values, vectors, info.zero_()
    n = matrices.shape[-1]
    flat = matrices.contiguous().view(-1, n, n)
    problem = Problem(flat, values.view(-1, n), vectors.view(-1, n, n) if with_vectors else None, info.view(-1))
    kernel_module("eig", name).solve(problem)
    if check_errors and info.any():
        _raise_first_failure(info, first_index)
    return values, vectors, info


def _raise_first_failure(info: Tensor, first_index: int) -> None:
    index = info.nonzero()[0].tolist()
    reason = "holds a NaN or an infinity" if info[tuple(index)] == NOT_FINITE else "did not converge"
    if not index:
        raise torch.linalg.LinAlgError(f"eig: the matrix {reason}")
    index[-1] += first_index
    raise torch.linalg.LinAlgError(f"eig: matrix {index} of the batch {reason}; eig_ex flags it and solves the rest")


def _batched(_: Any, dims: tuple[int | None, ...], matrices: Tensor, *options: Any) -> tuple[Any, tuple[int, ...]]:
    assert dims[0] is not None
    return _op(matrices.movedim(dims[0], 0), *options), (0, 0, 0)


class _Eig(torch.autograd.Function):
    """Unlike the op's own formula, a Function also serves torch.func's transforms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrices: Tensor, with_vectors: bool, check_errors: bool, backend: str | None, first_index: int) -> Any:
        return _op(matrices, with_vectors, check_errors, backend, first_index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(inputs[0], *output[:2])

    @staticmethod
    def backward(ctx: Any, grad_values: Tensor, grad_vectors: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        matrices, values, vectors = ctx.saved_tensors
        if vectors.shape != matrices.shape:
            raise RuntimeError("the gradient of sparsa::eig needs with_vectors=True")
        # Inside an op, a traced gradient can still skip the work that few matrices need. The op has no derivative.
        formula = pull_back if torch.is_grad_enabled() or is_readable(vectors) else _backward_op
        grad = formula(matrices, values, vectors, grad_values, grad_vectors)
        return grad if matrices.is_complex() else grad.real, None, None, None, None


class _EigWithTangents(_Eig):
    """Adds what torch.compile cannot trace: forward mode, and absent gradients."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _Eig.setup_context(ctx, inputs, output)
        ctx.save_for_forward(inputs[0], *output[:2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        matrices, values, vectors = ctx.saved_tensors
        return *push_forward(matrices, values, vectors, change), None


_library.impl("eig", _run, "CompositeExplicitAutograd")
torch.library.register_fake(_op, _allocate, lib=_library)
torch.library.register_vmap(_op, _batched, lib=_library)
torch.library.register_autograd(_op, _Eig.backward, setup_context=_Eig.setup_context, lib=_library)
_library.impl("eig_backward", pull_back, "CompositeExplicitAutograd")
torch.library.register_fake(_backward_op, lambda _a, _w, vectors, *_: vectors.new_empty(vectors.shape), lib=_library)
