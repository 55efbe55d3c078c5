"""What the products plan, and which kernels then run."""

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.functional.linear import linear_from_values
from sparsa.kernels.matmul import linear
from sparsa.kernels.matmul.op import sampled_product
from tests.matmul.operands import assert_matches_dense, random_pattern, random_sparse
from tests.support.accuracy import assert_accurate


def test_new_sizes_and_patterns_find_the_old_plans(target):
    like = {"device": target.device, "dtype": target.dtypes[0]}
    for turn in range(2 if target.interpreted else 12):
        weight = random_sparse((160 + 16 * turn, 192 + 32 * turn), 16, 0.0, **like)
        x, bias = torch.randn(33 + 2 * turn, weight.shape[1], **like), torch.randn(weight.shape[0], **like)
        assert_matches_dense(F.linear, x, weight, bias)
    assert 0 < len(linear._forward.plans) <= len(linear._backward.plans) <= 2  # Rules change with the size.


@pytest.mark.parametrize("block_size", [1, 4])
@pytest.mark.parametrize("lead", [(), (0,), (1, 1), (2, 3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_layer_on_any_tokens(device, block_size, lead, transposed):
    weight = random_sparse((9, 14) if transposed else (14, 9), block_size, partial=True, device=device)
    x, bias, residual = (torch.randn(shape, device=device) for shape in ((9, *lead), 14, (*lead, 14)))
    assert_matches_dense(
        lambda x, w, b, r: sparsa.linear(x.permute(*range(len(lead), -1, -1)), w.T if transposed else w, b, residual=r),
        x.permute(0, *range(len(lead), 0, -1)).contiguous(), weight, bias, residual,
        twin=lambda x, w, b, r: F.linear(x.permute(*range(len(lead), -1, -1)), w.T if transposed else w, b) + r,
    )  # fmt: skip


@pytest.mark.parametrize("block_size", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_layer_is_one_node_with_second_derivatives(block_size, transposed):
    pattern = random_pattern((6, 6), block_size)
    shapes = (2, 3, 6), (pattern.nnz, 2, 2)[: 2 * block_size - 1], (6,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def layer(x, values, bias):
        return linear_from_values(x, values, pattern, bias, transposed=transposed)

    out = layer(*leaves)  # Under torch 2.11 its node dies with it.
    assert all(node.variable is leaf for (node, _), leaf in zip(out.grad_fn.next_functions, leaves, strict=True))
    assert torch.autograd.gradcheck(layer, leaves, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, leaves, fast_mode=True)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_long_rows_are_split_even_in_a_graph(target, plans_made, monkeypatch, is_capturing):
    if target.backend != "triton":
        pytest.skip("a table of the Triton kernels")
    monkeypatch.setattr("sparsa.kernels.common.structure.is_capturing", lambda: is_capturing)
    sparse, x = random_sparse((48, 2400), 16, 0.02, device=target.device), torch.randn(2400, 16, device=target.device)
    assert_matches_dense(torch.matmul, sparse, x, gradients=False)
    assert any(step.name == "spmm_combine" for plan in plans_made for step in plan.steps)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32")
def test_tf32_follows_the_setting(monkeypatch):
    """TF32 has ten bits after the point, so it takes 1 + 2**-14 for 1. These sums are exact in either format."""
    pattern = sparsa.Pattern.from_layout(torch.eye(64, device="cuda"), 32)
    identity, x = pattern.sample(torch.eye(2048, device="cuda")), torch.full((2048, 32), 1 + 2**-14, device="cuda")
    for precision, element in (("ieee", 1 + 2**-14), ("tf32", 1), ("ieee", 1 + 2**-14)):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        assert (identity @ x).eq(element).all()
        assert sampled_product(x, torch.ones_like(x).T, pattern).eq(32 * element).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize(("block_size", "tokens"), [(16, 4096), (32, 4096), (64, 4096), (128, 4096), (64, 40)])
def test_hopper_runs_the_gluon_kernel(block_size, tokens):
    blocks = torch.arange(2048 // block_size)
    pattern = sparsa.Pattern.from_layout((blocks[:, None] + blocks) % 12 == 0, block_size)
    weight, x = (torch.randn(rows, 2048, device="cuda").bfloat16() for rows in (2048, tokens))
    weight = pattern.sample(weight)
    for backend in ("hopper", "triton"):
        with sparsa.backend(backend), torch.profiler.profile(acc_events=True) as profile:
            out = F.linear(x, weight)
            torch.cuda.synchronize()
        assert ("bsr_spmm_hopper" in [event.name for event in profile.events()]) == (backend == "hopper")
        assert_accurate(out, F.linear(x.double(), weight.to_dense().double()), F.linear(x, weight.to_dense()))
