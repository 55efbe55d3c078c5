"""The kernels for single entries: sparse @ sparse by rows, and float64 and complex values everywhere."""

import os

import pytest
import torch

import sparsa
from benchmarks.harness import peak_bytes
from sparsa.kernels.matmul.op import sparse_matmul
from tests.support.accuracy import assert_accurate
from tests.support.targets import TARGETS

WIDE = [torch.float64, torch.complex128, torch.complex64]
SMALL = "test_long_rows", "test_a_small_chain", "test_a_bias_and_a_residual_are_added", "test_both_walks_in_triton"


@pytest.fixture(autouse=True, params=[x for x in TARGETS if x.backend in ("cpu", "triton")], ids=str)
def kernels(request):
    """A forced back end raises where the reference would stand in."""
    if request.param.interpreted and not (request.node.originalname in SMALL or "SPARSA_TEST_CASES" in os.environ):
        pytest.skip("it takes the interpreter minutes")
    with sparsa.backend(request.param.backend), request.param.device:
        yield request.param


def only_cpp(kernels):
    if kernels.backend != "cpu":
        pytest.skip("a property of the C++ kernels")


def stored_entries(*shape, density=0.2):
    """An empty row and column, and a full one of each beside them."""
    stored = torch.rand(shape) < density
    stored[..., 2, :] = stored[..., :, 2] = True
    stored[..., 1, :] = stored[..., :, 1] = False
    return stored


def strided(shape, dtype):
    """No stride is 1."""
    return torch.randn(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)[..., 1::2]


def on(stored, dense):
    """The sparse tensor, with values of an odd stride."""
    pattern = sparsa.Pattern.from_layout(stored, 1)
    values = dense.flatten(-stored.dim())[..., stored.flatten()]
    return sparsa.BlockSparseTensor(torch.stack([values, values], -1)[..., 0], pattern)


def assert_matches(ours, dense, *inputs):
    """The result and each gradient, twice: the second call runs the first one's plan."""
    wide = torch.complex128 if inputs[0].is_complex() else torch.float64
    weights = torch.randn_like(dense(*inputs))

    def results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, weights.to(dtype))

    exact, plain = results(dense, wide), results(dense, inputs[0].dtype)
    for _ in range(2):
        for compared in zip(results(ours, inputs[0].dtype), exact, plain, strict=True):
            assert_accurate(*compared)


@pytest.mark.parametrize("dtype", [torch.float32, *WIDE], ids=str)
@pytest.mark.parametrize("case", ["plain", "transposed", "onto few", "stacked"])
def test_sparse_products(dtype, case):
    lead, batch = ((2,), (3,)) if case == "stacked" else ((), ())
    first, second = stored_entries(*lead, 70, 90, density=0.03), stored_entries(*lead, 90, 80, density=0.03)
    wanted = stored_entries(70, 80, density=0.01) if case == "onto few" else None

    def ours(x, y):
        a, b = (on(s.mT, z.mT).mT if case == "transposed" else on(s, z) for s, z in ((first, x), (second, y)))
        product = sparsa.matmul(a, b, pattern=None if wanted is None else sparsa.Pattern.from_layout(wanted, 1))
        assert torch.equal(product.pattern.to_dense(), first.float() @ second.float() > 0 if wanted is None else wanted)
        return product.to_dense()

    def dense(x, y):
        return (x * first) @ (y * second) * (1 if wanted is None else wanted)

    assert_matches(ours, dense, strided((*batch, *first.shape), dtype), strided(second.shape, dtype))


def test_products_of_even_rows_take_every_walk(plans_made, kernels):
    only_cpp(kernels)
    first, second = torch.rand(300, 200) < 0.05, torch.rand(200, 400) < 0.05
    inputs = (torch.randn(x.shape, dtype=torch.float64) for x in (first, second))
    assert_matches(
        lambda x, y: (on(first, x) @ on(second, y)).to_dense(), lambda x, y: (x * first) @ (y * second), *inputs
    )
    names = [step.name for plan in plans_made for step in plan.steps]
    assert (names.count("by_rows"), names.count("by_dots")) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex128], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_both_walks_in_triton(plans_made, kernels, request, dtype, deterministic):
    """Deterministic mode leaves out the one that adds with atomics."""
    if kernels.backend != "triton":
        pytest.skip("a property of the Triton kernels")
    first, second, wanted = stored_entries(2, 5, 6), stored_entries(2, 7, 6), stored_entries(2, 5, 7, density=0.8)
    x, y = strided((2, 2, 5, 6), dtype), strided((2, 2, 7, 6), dtype)
    a, b, pattern = on(first, x), on(second, y).mT, sparsa.Pattern.from_layout(wanted, 1)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    found = sparsa.matmul(a, b, pattern=pattern)
    torch.use_deterministic_algorithms(False)
    wide = torch.promote_types(dtype, torch.float64)
    exact, plain = ((x.to(kind) * first) @ (y.to(kind) * second).mT * wanted for kind in (wide, dtype))
    assert_accurate(found.to_dense(), exact, plain)
    assert any(step.name == "paired_rows_kernel" for plan in plans_made for step in plan.steps) != deterministic


@pytest.mark.parametrize("density", [0.01, 1.0])
def test_an_infinity_reaches_only_the_entries_that_it_meets(density):
    first, second, wanted = stored_entries(40, 40), stored_entries(40, 40), torch.rand(40, 40) < density
    wanted[:, 2] = True
    y = torch.ones(40, 40, dtype=torch.float64)
    y[5, 2] = torch.inf
    product = sparsa.matmul(on(first, torch.ones_like(y)), on(second, y), pattern=sparsa.Pattern.from_layout(wanted, 1))
    expected = first.double() @ second.double() * wanted
    expected[first[:, 5], 2] = torch.inf
    assert torch.equal(product.to_dense(), expected)


def test_a_very_wide_product_needs_no_dense_row(kernels):
    only_cpp(kernels)
    width, stored = 2**31 - 1, stored_entries(9, 8)
    x, y = torch.randn(7, 9, dtype=torch.float64), torch.randn(9, 8, dtype=torch.float64) * stored
    places, edges = torch.arange(8) * (width // 7), stored.nonzero().T
    wide = sparsa.from_edge_index(torch.stack([edges[0], places[edges[1]]]), y[stored], (9, width))
    product = on(x != 0, x) @ wide
    assert torch.equal(product.pattern.column_indices.long(), places[stored.any(0)].repeat(7))
    assert_accurate(product.values(), (x @ y)[:, stored.any(0)].flatten())


def test_memory_follows_the_result(kernels):
    only_cpp(kernels)
    a = on(torch.ones(100, 100, dtype=torch.bool), torch.randn(100, 100, dtype=torch.float64)).clone()
    assert peak_bytes(lambda: a @ a, a.device) < 2 * 12 * 100 * 100


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("columns", [1, 3, 70])
def test_products_with_dense_operands(dtype, columns):
    stored = stored_entries(2, 37, 29)
    x, right, left = (strided((3, 2, *size), dtype) for size in ((37, 29), (29, columns), (columns, 37)))
    assert_matches(lambda a, b: on(stored, a) @ b, lambda a, b: (a * stored) @ b, x, right)
    assert_matches(lambda a, b: b @ on(stored, a), lambda a, b: b @ (a * stored), x, left)
    pattern = sparsa.Pattern.from_layout(stored, 1)
    assert_matches(
        lambda a, b: sparsa.masked_matmul(a, b, pattern).to_dense(), lambda a, b: a @ b * stored, left.mT, right.mT
    )


@pytest.mark.parametrize("dtype", WIDE[:2], ids=str)
def test_a_matrix_that_threads_share(dtype, kernels):
    only_cpp(kernels)
    stored = stored_entries(301, 299, density=0.5)
    x, vector = torch.randn(301, 299, dtype=dtype), torch.randn(299, dtype=dtype)
    assert_matches(lambda a, b: on(stored, a) @ b, lambda a, b: (a * stored) @ b, x, vector)
    assert_matches(lambda a: on(stored, a).sum(1), lambda a: (a * stored).sum(1), x)


@pytest.mark.parametrize("dtype", WIDE[:2], ids=str)
def test_long_rows(dtype):
    stored = stored_entries(2, 4, 1100, density=0.01)
    x, right = ((4 * strided(shape, torch.complex128)) for shape in ((2, 4, 1100), (2, 1100, 3)))
    x, right = (
        torch.complex(z.real.round(), z.imag.round()) if dtype.is_complex else z.real.round() for z in (x, right)
    )
    assert torch.equal(on(stored, x) @ right, (x * stored) @ right)
    assert torch.equal(on(stored, x).sum(-1), (x * stored).sum(-1))


@pytest.mark.parametrize("dtype", WIDE[::2], ids=str)
def test_a_small_chain(dtype):
    stored = stored_entries(2, 4, 4)

    def ours(x, y):
        product = on(stored, x) @ on(stored, x)
        return (product if dtype.is_complex else product.softmax(-1)) @ y + product.sum(-2)[..., None]

    def dense(x, y):
        product, kept = (x * stored) @ (x * stored), stored.float() @ stored.float() > 0
        weights = product if dtype.is_complex else product.masked_fill(~kept, -1e300).softmax(-1) * kept
        return weights @ y + product.sum(-2)[..., None]

    assert_matches(ours, dense, strided((2, 4, 4), dtype), strided((2, 4, 3), dtype))


@pytest.mark.parametrize("dtype", WIDE[:2], ids=str)
def test_a_bias_and_a_residual_are_added(dtype):
    stored, (x, y, bias, residual) = stored_entries(9, 9), (torch.randn(9, n, dtype=dtype) for n in (9, 1, 1, 1))
    sparse = on(stored, x)
    out = sparse_matmul(sparse.values()[:, None, None], sparse.pattern, y, bias=bias[:, 0], residual=residual)
    assert_accurate(out, (x * stored) @ y + bias + residual)


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_sums(dtype, dim):
    stored = stored_entries(2, 37, 29)
    assert_matches(lambda a: on(stored, a).sum(dim), lambda a: (a * stored).sum(dim), strided((3, 2, 37, 29), dtype))


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize("name", ["amax", "logsumexp", "softmax", "log_softmax"])
def test_maxima_and_softmax(name, dim):
    stored, function = stored_entries(2, 37, 29), getattr(torch, name)
    kept = stored if "softmax" in name else stored.any(dim)
    x = strided((3, 2, 37, 29), torch.float64)
    assert_matches(
        lambda a: function(on(stored, a), dim).to_dense().where(kept, 0),
        lambda a: function(a.masked_fill(~stored, -1e300), dim).where(kept, 0),
        x,
    )
    x[0], x[1, 0], x[1, 1, 2, 2], x[2, 0, 2, 2] = x[0] + 1000, -torch.inf, torch.nan, torch.inf
    with sparsa.backend("reference"):
        expected = function(on(stored, x), dim).to_dense()
    torch.testing.assert_close(
        function(on(stored, x), dim).to_dense(), expected, equal_nan=True, rtol=1e-13, atol=1e-14
    )


def test_what_has_no_kernel_is_refused():
    sparse = on(stored_entries(8, 8), torch.randn(8, 8, dtype=torch.complex128))
    with pytest.raises(ValueError, match=r"complex128 kernel for blocks larger than 1"):
        sparse.reblock(4).sum(-1)
    values, pattern = sparse.values()[:, None, None], (*sparse.pattern._tensors, [8, 8], 1)
    with pytest.raises(TypeError, match=r"amax needs real values, got torch\.complex128"):
        torch.ops.sparsa.reduce_lines(values, *pattern, "amax", False, None)
    with pytest.raises(TypeError, match=r"floating-point values, got torch\.complex128"):
        torch.ops.sparsa.softmax_lines_backward(values, values, *pattern, False, False, None)
