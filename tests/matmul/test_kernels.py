"""Each back end against dense float64."""

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.kernels.matmul.problem import ACTIVATIONS
from tests.matmul.operands import assert_matches_dense, random_sparse
from tests.support.accuracy import assert_accurate


def operands(target, shape, block_size, dense_shape, dtype=None, **options):
    like = {"dtype": dtype or target.dtypes[0], "device": target.device}
    return random_sparse(shape, block_size, **options, **like), torch.randn(dense_shape, **like)


@pytest.mark.parametrize("block_size", [1, 2, 4, 8, 16, 32, 64, 128])
def test_ragged_blocks_and_empty_rows(target, block_size):
    shape = (2 * block_size + 3, block_size + 5)
    sparse, dense = operands(target, shape, block_size, (shape[1], 19), partial=True)
    assert_matches_dense(torch.matmul, sparse, dense, gradients=block_size in (1, 16) or not target.interpreted)


@pytest.mark.parametrize("block_size", [1, 16])
def test_linear_in_every_dtype(target, block_size):
    for dtype in target.dtypes:
        weight, x = operands(target, (48, 32), block_size, (2, 16, 32), dtype, density=0.1)
        assert_matches_dense(F.linear, x, weight, x.new_ones(48).normal_(), gradients=not target.interpreted)


@pytest.mark.parametrize("block_size", [1, 16])
def test_both_batching_models(target, block_size):
    shape = (2, 3 * block_size, 2 * block_size)
    sparse, dense = operands(target, shape, block_size, (3, 2, shape[2], 16), batch=(3,))
    assert_matches_dense(torch.matmul, sparse, dense)


@pytest.mark.parametrize("block_size", [1, 16])
def test_vectors(target, block_size):
    sparse, vector = operands(target, (35, 21), block_size, (21,))
    assert_matches_dense(torch.matmul, sparse, vector, gradients=False)
    assert_matches_dense(torch.matmul, vector.new_ones(35).normal_(), sparse, gradients=False)


@pytest.mark.parametrize("block_size", [1, 16])
def test_any_strides(target, block_size):
    sparse, wide = operands(target, (35, 21), block_size, (43, 40))
    scattered = torch.stack([sparse.values()] * 2, -1)[..., 0]
    sparse = sparsa.tensor.wrap(scattered, sparse.pattern)
    for dense in (wide[1::2, 1:39:2], wide[:1, :1].expand(21, 19), wide[1:22, 3:22]):
        assert_matches_dense(torch.matmul, sparse, dense, gradients=False)


@pytest.mark.parametrize(("block_size", "activation"), list(zip([1, 16, 16, 1], ACTIVATIONS, strict=True)))
def test_fused_epilogue(target, block_size, activation):
    weight, x = operands(target, (35, 21), block_size, (33, 21))
    bias, residual = x.new_ones(35).normal_(), x.new_ones(33, 35).normal_()
    assert_matches_dense(
        lambda x, weight, bias, residual: sparsa.linear(x, weight, bias, activation=activation, residual=residual),
        x, weight, bias, residual,
        twin=lambda x, weight, bias, residual: ACTIVATIONS[activation](F.linear(x, weight, bias)) + residual,
        gradients=False,
    )  # fmt: skip


@pytest.mark.parametrize(("block_size", "tokens"), [(32, 5), (32, 443), (64, 216), (128, 19)])
def test_a_float32_layer_of_wide_blocks_on_a_cpu(block_size, tokens):
    """Its full first row is packed in several parts, and both edges are ragged."""
    weight, x = random_sparse((3 * block_size + 21, 601), block_size, 0.3, partial=True), torch.randn(tokens, 601)
    bias, residual = torch.randn(weight.shape[0]), torch.randn(tokens, weight.shape[0])
    assert_matches_dense(F.linear, x, weight, bias)
    assert_matches_dense(
        lambda x, weight, bias, residual: sparsa.linear(x, weight, bias, activation="silu", residual=residual),
        x, weight, bias, residual,
        twin=lambda x, weight, bias, residual: F.silu(F.linear(x, weight, bias)) + residual,
        gradients=False,
    )  # fmt: skip
    batch = random_sparse((2, 70, 601), block_size, 0.3, batch=(3,))
    assert_matches_dense(lambda x, weights: x @ weights.mT, torch.randn(3, 2, tokens, 601), batch)


@pytest.mark.filterwarnings("ignore:overflow")  # NumPy's, in the interpreter
def test_gelu_is_accurate_at_every_magnitude(target):
    extremes = torch.tensor([0, 1e-30, 1e-6, 20, 1e3, 1e10, 1e38])
    x = torch.cat([torch.linspace(-9, 9, 2034), extremes, -extremes]).view(-1, 16).to(target.device)
    identity = sparsa.BlockSparseTensor.from_dense(torch.eye(16, device=target.device), 16)
    error = sparsa.linear(x, identity, activation="gelu") - F.gelu(x.double())
    assert (error.abs() <= 2 * torch.finfo(x.dtype).eps * x.abs()).all()
    for bias in (torch.inf, torch.nan):
        found = sparsa.linear(x[:1], identity, x.new_full((16,), bias), activation="gelu")
        torch.testing.assert_close(found, torch.full_like(found, bias), equal_nan=True)


@pytest.mark.parametrize("block_size", [1, 16])
def test_one_very_long_row(target, block_size):
    sparse, dense = operands(
        target, (3 * block_size, 300 * block_size), block_size, (300 * block_size, 32), density=0.02
    )
    assert_matches_dense(torch.matmul, sparse, dense, gradients=False)


@pytest.mark.gpu
def test_thousands_of_launches_lose_no_tile():
    weight = random_sparse((3072, 768), 64, 0.1, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(16384, 768, dtype=torch.bfloat16, device="cuda")
    expected, differences = F.linear(x, weight), x.new_zeros((), dtype=torch.bool)
    for _ in range(2000):
        differences |= (F.linear(x, weight)[::64] != expected[::64]).any()
    assert not differences


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 300])
def test_a_cuda_graph_captures_the_first_product_with_a_pattern(tokens):
    warm, weight = (random_sparse((512, 512), 64, 0.2, dtype=torch.float16, device="cuda") for _ in range(2))
    x, graph = torch.randn(tokens, 512, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    with sparsa.backend("triton"):
        F.linear(x, warm)
    with torch.cuda.graph(graph):
        out = F.linear(x, weight)
    x.normal_()
    graph.replay()
    assert_accurate(out, F.linear(x.double(), weight.to_dense().double()), F.linear(x, weight.to_dense()))


def test_rows_without_blocks_are_written(target):
    like = {"dtype": target.dtypes[0], "device": target.device}
    sparse = sparsa.BlockSparseTensor(torch.ones(1, 16, 16, **like), torch.tensor([[1, 0], [0, 0]]))
    assert (sparse @ torch.ones(32, 16, **like)).tolist() == [[16] * 16] * 16 + [[0] * 16] * 16


def test_gradient_of_values(target):
    like = {"dtype": target.dtypes[0], "device": target.device}
    a = sparsa.SparseCSRTensor.from_dense(torch.tensor([[1, 0, 2], [0, 3, 0]], **like)).requires_grad_()
    (a @ torch.tensor([[1, 2], [3, 4], [5, 6]], **like)).sum().backward()
    assert a.grad.values().tolist() == [3, 11, 7]


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize("block_size", [1, 4])
def test_reductions_over_stored_entries(target, block_size, reduce):
    sparse, dense = operands(target, (2, 11, 90), block_size, (2, 90, 32), partial=True, density=0.1)
    stored = sparse.pattern.to_dense().cpu()
    counts = stored.sum(-1, keepdim=True)

    def twin(a, x):
        if reduce == "mean":
            return a @ x / counts.clamp(min=1)
        terms = (a.double()[..., None] * x.double()[..., None, :, :]).masked_fill(~stored[..., None], -torch.inf)
        return terms.max(-2).values.masked_fill(counts == 0, 0).to(x.dtype)

    assert_matches_dense(lambda a, x: sparsa.matmul(a, x, reduce=reduce), sparse, dense, twin=twin)


def test_maximum_with_ties_and_non_finite_terms(target):
    like = {"dtype": target.dtypes[0], "device": target.device}
    a = sparsa.SparseCSRTensor([0, 3, 3], [0, 1, 2], torch.ones(3, **like), (2, 3))
    x = torch.tensor([[1, -torch.inf, 1], [2, -torch.inf, torch.nan], [2, -torch.inf, 3]], **like, requires_grad=True)
    out = sparsa.matmul(a, x, reduce="amax")
    torch.testing.assert_close(out, x.new_tensor([[2, -torch.inf, torch.nan], [0, 0, 0]]), equal_nan=True)
    out.backward(torch.ones_like(out))
    assert x.grad.tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0]]
