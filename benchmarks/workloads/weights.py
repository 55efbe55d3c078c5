"""Random sparse matrices, and the checks and calls that the suites of products share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import sparsa
from benchmarks.workloads.blocks import random_layout


def random_weight(
    shape: tuple[int, int], block_size: int, density: float, dtype: torch.dtype, device: torch.device
) -> sparsa.SparseTensor:
    """Each block is kept with probability ``density``."""
    layout = random_layout((shape[0] // block_size, shape[1] // block_size), density, device)
    pattern = sparsa.Pattern.from_layout(layout, block_size)
    return sparsa.BlockSparseTensor(
        torch.randn(pattern.nnz, block_size, block_size, dtype=dtype, device=device), pattern
    )


def check_product(actual: Tensor, expected: Tensor) -> None:
    """Two products in one dtype may differ by the rounding of their largest element."""
    tolerance = (2**-6 if actual.element_size() == 2 else 2**-15) * float(expected.abs().max())
    error = float((actual - expected).abs().max())
    if actual.shape != expected.shape or not error <= tolerance:
        raise AssertionError(f"a result of shape {tuple(actual.shape)} is off by {error}, more than {tolerance}")


def with_gradients(
    function: Callable[..., Tensor], operands: Sequence[Tensor], grad: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    """A call that runs forward and backward, and returns the gradient of each operand."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)
