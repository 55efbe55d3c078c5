"""Random operands, and the comparison of a sparse computation with its dense twin."""

import torch

from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from tests.support.accuracy import assert_accurate


def random_pattern(shape, block_size, density=0.4, *, partial=False):
    """Random blocks. Where there are three block rows or more, the first is full and the second is empty."""
    layout = torch.rand(*shape[:-2], *(-(-size // block_size) for size in shape[-2:])) < density
    if layout.shape[-2] > 2:
        layout[..., 0, :], layout[..., 1, :] = True, False
    elif layout.numel():
        layout[..., 0, -1] = True
    pattern = Pattern.from_layout(layout, block_size, shape)
    return Pattern._from_dense(pattern.to_dense() & (torch.rand(shape) < 0.7), block_size) if partial else pattern


def random_sparse(shape, block_size, density=0.4, *, batch=(), partial=False, dtype=torch.float32, device="cpu"):
    pattern = random_pattern(shape, block_size, density, partial=partial).to(device)
    return pattern.sample(torch.randn(*batch, *shape, dtype=dtype, device=device))


def _run(function, operands, grad):
    operands = [operand.detach().requires_grad_(grad is not None) for operand in operands]
    out = function(*operands)
    return [out, *(() if grad is None else torch.autograd.grad(out, operands, grad.to(out)))]


def assert_matches_dense(function, *operands, twin=None, gradients=True):
    """Compares `function`, and its gradients, with `twin` (by default itself) on dense float64 copies."""
    twin = twin or function
    dense = [(x.to_dense() if isinstance(x, SparseTensor) else x).detach().cpu() for x in operands]
    wide = [x.to(torch.promote_types(x.dtype, torch.float64)) for x in dense]
    grad = torch.randn(twin(*wide).shape, dtype=dense[0].dtype) if gradients else None
    results = zip(_run(function, operands, grad), _run(twin, wide, grad), _run(twin, dense, grad), strict=True)
    for index, (actual, exact, plain) in enumerate(results):
        operand = operands[index - 1]
        if index == 0:
            assert type(actual) is torch.Tensor and actual.is_contiguous() and actual.dtype == plain.dtype
        elif isinstance(operand, SparseTensor):
            assert actual.pattern == operand.pattern
            stored = operand.pattern.to_dense().cpu()
            actual, exact, plain = actual.to_dense(), exact * stored, plain * stored
        assert_accurate(actual, exact, plain, f"gradient {index}" if index else "result")
