"""The one table behind ``__torch_function__`` of sparse tensors and masks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

HANDLERS: dict[Callable[..., Any], list[Callable[..., Any]]] = {}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which PyTorch's functions take too
_NEAREST = {
    name: nearest
    for names, nearest in {
        "sort argsort kthvalue median": "topk",
        "std var": "mean of the tensor and of its square",
        "all prod unique cumsum": "values(), which has the stored entries",
        "aminmax": "amin and amax",
        "__setitem__ index_put index_put_ fill_diagonal_": "with_values, or a sum of sparse tensors",
        "numpy __array__ tolist": "to_scipy()",
        "to_sparse to_sparse_coo to_sparse_csr": "to_torch()",
        "linalg_solve linalg_inv inverse linalg_eigh linalg_svd linalg_cholesky": "to_scipy() and scipy.sparse.linalg",
        "dot tensordot inner baddbmm addmv linalg_multi_dot linalg_matrix_power matrix_power": "matmul or einsum",
        "flip roll pad column_stack diff": "index_select or cat",
        "tile": "repeat",
        "_nnz": "nnz",
        "__getitem__": "s[..., rows, columns] or values()",
        "triu_ tril_": "triu or tril",
        "nansum nanmean": "nan_to_num and sum",
        "dist mse_loss l1_loss": "the norm of the difference",
        "cosine_similarity": "F.normalize, a product and sum",
        "masked_select": "nonzero and indexing",
    }.items()
    for name in names.split()
}


def implements(*functions: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Register the decorated handler for PyTorch functions and methods, whose arguments it receives.

    Several handlers may share a function (``&`` has one for masks and one for sparse tensors), so a handler returns
    ``NotImplemented`` for operands that are not its own.
    """

    def register(handler: Handler) -> Handler:
        for function in functions:
            HANDLERS.setdefault(function, []).append(handler)
        return handler

    return register


def dispatch(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of the first handler that accepts the call, or ``NotImplemented``."""
    if kwargs:
        kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    for handler in HANDLERS.get(function, ()):
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def unsupported(operation: object, kind: str = "sparse tensors", nearest: str | None = None) -> NotImplementedError:
    """The error for an operation that would need a dense copy."""
    name = getattr(operation, "__name__", operation)
    nearest = _NEAREST.get(name, nearest) if kind == "sparse tensors" else None  # type: ignore[call-overload]
    advice = "call to_dense() first" if nearest is None else f"use {nearest}, or call to_dense() first"
    return NotImplementedError(f"{name} is not supported for sparsa's {kind}; {advice}")
