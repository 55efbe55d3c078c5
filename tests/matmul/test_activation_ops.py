"""The products on either side of an activation, against dense float64."""

import pytest
import torch

from sparsa.kernels.matmul.activation_ops import activated_matmul, gated_matmul
from sparsa.kernels.matmul.problem import ACTIVATIONS
from sparsa.pattern import Pattern
from tests.support.accuracy import assert_accurate


def _dense(weight, x, bias, inputs, activation, dtype):
    weight, x, bias, inputs = (operand.to(dtype, copy=True) for operand in (weight, x, bias, inputs))
    sums = torch.addmm(bias[:, None], weight, x)
    gated = torch.autograd.grad(ACTIVATIONS[activation](inputs.requires_grad_()), inputs, weight @ x)
    return sums, ACTIVATIONS[activation](sums), *gated


@pytest.mark.parametrize(
    ("activation", "size", "density", "transpose"),
    [
        ("gelu", 64, 0.1, False),
        ("gelu", 64, 0.1, True),
        ("gelu_tanh", 64, 0.3, True),
        ("silu", 128, 0.3, False),
        ("relu", 32, 0.1, True),
        ("gelu", 16, 0.09, False),
    ],
)
def test_both_products(target, plans_made, activation, size, density, transpose):
    is_large = target.backend == "hopper"
    shape, tokens = ((1544, 1032), 5000) if is_large else ((2 * size + 8, size + 8), 9)
    like = {"device": target.device, "dtype": torch.float16 if is_large else torch.float32}
    layout = torch.rand([-(-side // size) for side in shape]) < density
    layout[0, 0], layout[1], layout[:, 1] = True, False, False
    sparse = Pattern.from_layout(layout, size, shape).sample(torch.randn(shape, **like) / 8)
    weight = sparse.to_dense().T if transpose else sparse.to_dense()
    x, inputs = (torch.randn(tokens, side, **like).T for side in weight.shape[::-1])
    bias, operands = torch.randn(len(weight), **like), (sparse.values(), sparse.pattern, x, transpose)
    plans_made.clear()
    found = [*activated_matmul(*operands, bias, activation, target.backend)]
    found.append(gated_matmul(*operands, inputs, activation, target.backend))
    if is_large:
        assert [plan.steps[-1].name for plan in plans_made].count("bsr_spmm_hopper") == 2
    expected = (_dense(weight, x, bias, inputs, activation, dtype) for dtype in (torch.float64, x.dtype))
    for results in zip(found, *expected, strict=True):
        assert_accurate(*results)
