"""The ``sparsa::eig`` op, its back ends, and its place in autograd and vmap."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.routing import plan_kernel
from sparsa.kernels.eig.gradients import pull_back, push_forward
from sparsa.kernels.eig.problem import LARGEST_KERNEL_SIZE, NOT_FINITE, Problem
from sparsa.runtime.build import nvrtc
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Operator
from sparsa.runtime.plan import Planned, step
from sparsa.runtime.torch_private.interception import forward_mode_is_active, is_eager

_DTYPES = {
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


class Eig(NamedTuple):
    matrices: Tensor
    with_vectors: bool
    check_errors: bool
    backend: str | None
    first_index: int


class EigBackward(NamedTuple):
    matrices: Tensor
    values: Tensor
    vectors: Tensor
    grad_values: Tensor | None
    grad_vectors: Tensor | None


def eig(
    matrices: Tensor, with_vectors: bool, check_errors: bool, backend: str | None, first_index: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Eigenvalues, eigenvectors and statuses. The vectors have no columns unless the caller or autograd needs them.

    An error counts the last batch dimension from `first_index`, for a caller that passes a slice.
    """
    return _op(Eig(matrices, with_vectors or _may_be_differentiated(matrices), check_errors, backend, first_index))


def _may_be_differentiated(matrices: Tensor) -> bool:
    # The wrappers of torch.func hide whether the tensor inside them is tracked.
    if torch.func.debug_unwrap(matrices, recurse=False) is not matrices:
        return True
    tracked = torch.is_grad_enabled() and matrices.requires_grad
    return tracked or (forward_mode_is_active() and torch.autograd.forward_ad.unpack_dual(matrices).tangent is not None)


def check_matrices(matrices: Tensor) -> None:
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"eig needs square matrices of shape (..., n, n), got {tuple(matrices.shape)}")
    if matrices.dtype not in _DTYPES:
        raise TypeError(f"eig needs float32, float64, complex64 or complex128, got {matrices.dtype}")


def _allocate(call: Eig) -> tuple[Tensor, Tensor, Tensor]:
    check_matrices(matrices := call.matrices)
    *batch, n, _columns = matrices.shape
    dtype = _DTYPES[matrices.dtype]
    return (
        matrices.new_empty((*batch, n), dtype=dtype),
        matrices.new_empty((*batch, n, n if call.with_vectors else 0), dtype=dtype),
        matrices.new_empty(batch, dtype=torch.int32),
    )


def _plan(call: Eig) -> tuple[Tensor, Tensor, Tensor]:
    values, vectors, info = _allocate(call)
    matrices, backend, n = call.matrices, call.backend, call.matrices.shape[-1]
    if matrices.numel() == 0:
        return values, vectors, info.zero_()
    obstacle = f"it takes sizes up to {LARGEST_KERNEL_SIZE}, got {n}" if n > LARGEST_KERNEL_SIZE else None
    if matrices.is_cuda and torch.version.hip is None and backend != "reference" and not nvrtc.available():
        obstacle = "NVRTC is not installed"
    # The CPU kernel takes as long for one matrix as for a vector's worth of them.
    if backend is None and matrices.is_cpu and info.numel() * 24 < n:
        backend = "reference"
    flat = matrices.contiguous().view(-1, n, n)
    problem = Problem(flat, values.view(-1, n), vectors.view(-1, n, n) if call.with_vectors else None, info.view(-1))
    plan_kernel("eig", "eig.solve", backend, {"cuda": obstacle, "cpu": obstacle}, problem)
    if call.check_errors:
        step(_raise_first_failure, info, call.first_index)
    return values, vectors, info


def _raise_first_failure(info: Tensor, first_index: int) -> None:
    if not info.any():
        return
    index = info.nonzero()[0].tolist()
    reason = "holds a NaN or an infinity" if info[tuple(index)] == NOT_FINITE else "did not converge"
    if not index:
        raise torch.linalg.LinAlgError(f"eig: the matrix {reason}")
    index[-1] += first_index
    raise torch.linalg.LinAlgError(f"eig: matrix {index} of the batch {reason}; eig_ex flags it and solves the rest")


def _save(ctx: Any, call: Eig, results: tuple[Tensor, Tensor, Tensor]) -> None:
    values, vectors, _ = results
    ctx.save_for_backward(call.matrices, values, vectors)
    ctx.save_for_forward(call.matrices, values, vectors)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, _: Eig, grad_values: Tensor, grad_vectors: Tensor, _status: None) -> dict[str, Tensor]:
    matrices, values, vectors = ctx.saved_tensors
    if vectors.shape != matrices.shape:
        raise RuntimeError("the gradient of sparsa::eig needs with_vectors=True")
    call = EigBackward(matrices, values, vectors, grad_values, grad_vectors)
    # Inside an op, a traced gradient can still skip the work that few matrices need. The op has no derivative.
    grad = pull_back(*call) if torch.is_grad_enabled() or is_eager(vectors) else _backward_op(call)
    return {"matrices": grad if matrices.is_complex() else grad.real}


_op = Operator(
    "eig(Tensor matrices, bool with_vectors, bool check_errors, str? backend, SymInt first_index) "
    "-> (Tensor, Tensor, Tensor)",
    Eig,
    Planned(_plan, lambda call: (call.matrices.dtype, call.matrices.shape[-1:], call.with_vectors, call.check_errors)),
    _allocate,
    save=_save,
    gradient=_gradient,
    tangent=lambda ctx, changes: (*push_forward(*ctx.saved_tensors, changes.matrices), None),  # type: ignore[call-arg]
    broadcasts=["matrices"],
    tags=OUTSIDE_GRAPHS,  # Checking for errors waits for the GPU.
)
_backward_op = Operator(
    "eig_backward(Tensor matrices, Tensor values, Tensor vectors, Tensor? grad_values, Tensor? grad_vectors) -> Tensor",
    EigBackward,
    lambda call: pull_back(*call),
    lambda call: call.vectors.new_empty(call.vectors.shape),
    broadcasts=EigBackward._fields,
    tags=OUTSIDE_GRAPHS,
)
