"""Every spelling and broadcast of sparse @ dense, and the dense route."""

import importlib
import random

import pytest
import torch

import sparsa
from sparsa.kernels.common.structure import structure_of
from sparsa.kernels.matmul import dense_route
from sparsa.kernels.matmul.problem import Epilogue, Product
from sparsa.runtime.plan import Planned
from sparsa.tensor import entries
from tests.support.accuracy import assert_accurate
from tests.tensor.examples import example, random_example
from tests.tensor.test_pointwise import assert_same_gradients


@pytest.mark.parametrize("seed", range(40))
def test_broadcasting_equals_dense(seed, device):
    rng = random.Random(seed)
    leading = [rng.choice([(), (3,), (1,), (2, 3), (2, 1)]) for _ in range(2)]
    s, dense, _ = random_example(rng, (*leading[0], 9, 9), device, grad=True)
    shape = rng.choice([(9,), (*leading[1], 9, 9)])
    x = torch.randn(shape, dtype=s.dtype, device=device, requires_grad=True)
    result, expected = (a @ x if seed % 2 else x @ a for a in (s, dense))
    torch.testing.assert_close(result, expected)
    assert_same_gradients(result, expected, [s, x], [dense, x])


def test_spellings():
    s, dense, _ = example()
    x = torch.randn(10, 7, dtype=s.dtype)
    for call in (
        torch.mm,
        lambda a, b: torch.bmm(a[None], b[None]),
        lambda a, b: a.mv(b[:, 0]),
        lambda a, b: torch.addmm(b[0], a, b, alpha=2),
    ):
        torch.testing.assert_close(call(s, x), call(dense, x))
    with pytest.raises(TypeError, match=r"float64, and the dense one torch\.float32"):
        s @ x.float()
    with pytest.raises(ValueError, match=r"\(7, 10\) and \(7, 10\)"):
        s @ x.T


@pytest.mark.parametrize("block_size", [1, 4, 32])
@pytest.mark.parametrize("transpose", [False, True])
def test_the_dense_route_in_panels(target, block_size, transpose, monkeypatch):
    if target.backend not in ("cpu", "triton"):
        pytest.skip("it has no dense route of its own")
    monkeypatch.setattr(dense_route, "MAX_BYTES", 11_000)
    s, dense, _ = example((2,), (2,), (70, 45), block_size, target.device, dtype=torch.float32)
    dense = dense.mT if transpose else dense
    x, bias = (torch.randn(shape, device=target.device) for shape in ((2, 2, dense.shape[-1], 9), dense.shape[-2]))
    product = Product(entries.to_blocks(s.values(), s.pattern), structure_of(s.pattern, transpose), x, Epilogue(bias))
    out = torch.empty(*dense.shape[:-1], 9, device=target.device)
    planned = Planned(importlib.import_module(f"sparsa.kernels.matmul.{target.backend}.launches").multiply_expanded)
    planned(product, out)
    assert len(planned.plans[0].buffers) == 1
    assert_accurate(out, dense.double() @ x.double() + bias[:, None], dense @ x + bias[:, None])


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
@pytest.mark.parametrize("density", [0.08, 0.25])
def test_large_layers(block_size, density):
    """Large enough for the Gluon kernel, with ragged edges."""
    grid = [-(-size // block_size) for size in (2056, 1032)]
    pattern = sparsa.Pattern.from_layout(torch.rand(grid) < density, block_size, (2056, 1032))
    tensors = [
        torch.randn(shape, device="cuda").bfloat16() for shape in ((2056, 1032), (4104, 1032), 2056, (4104, 2056))
    ]
    kept = pattern.to_dense().cuda()

    def results(linear, weight, x, bias, residual):
        with torch.no_grad():
            fused = linear(x, weight, bias, activation="silu", residual=residual)
        leaves = [t.detach().requires_grad_() for t in (weight, x, bias)]
        grads = torch.autograd.grad(linear(leaves[1], leaves[0], leaves[2]), leaves, residual)
        return fused, grads[0].to_dense() * kept, *grads[1:]

    tensors[0] *= kept
    expected = (results(sparsa.linear, *(t.to(dtype) for t in tensors)) for dtype in (torch.float64, torch.bfloat16))
    for compared in zip(results(sparsa.linear, pattern.sample(tensors[0]), *tensors[1:]), *expected, strict=True):
        assert_accurate(*compared)


@pytest.mark.gpu
def test_a_large_unstructured_product():
    s, dense, _ = example(size=(2050, 3000), block_size=1, device="cuda", density=0.08, dtype=torch.float32)
    x = torch.randn(3000, 1100, device="cuda")
    assert_accurate(s @ x, dense.double() @ x.double(), dense @ x)
