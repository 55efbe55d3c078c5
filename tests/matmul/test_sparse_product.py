"""Sparse @ sparse."""

import random

import pytest
import torch

import sparsa
from sparsa.pattern import products
from tests.support.accuracy import assert_accurate
from tests.tensor.examples import assert_holds, example, random_example
from tests.tensor.test_pointwise import assert_same_gradients


@pytest.mark.parametrize("seed", range(40))
def test_it_equals_dense_on_the_exact_pattern(seed, device, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(products, "_PAIRS_AT_ONCE", rng.choice([50, 10**6]))
    a = random_example(rng, (*rng.choice([(), (3,), (2, 1), (2, 3)]), 9, 11), device, grad=True)
    b = random_example(rng, (*rng.choice([(), (3,), (2, 3)]), 11, 6), device, grad=True)
    expected, reached = a.dense @ b.dense, a.stored.double() @ b.stored.double() > 0
    if seed % 2:
        wanted = random_example(rng, (3, 9, 6), device)
        result = sparsa.matmul(a.sparse, b.sparse, pattern=wanted.sparse.pattern)
        reached = wanted.sparse.pattern.to_dense()
        expected = expected * reached
    else:
        result = a.sparse @ b.sparse
        assert torch.equal((a.sparse.pattern @ b.sparse.pattern).to_dense().expand_as(reached), reached)
    assert_holds(result, expected, reached)
    assert_same_gradients(result, expected, [a.sparse, b.sparse], [a.dense, b.dense])


@pytest.mark.parametrize("block_size", [1, 2, 8, 16, 32, 128])
def test_kernels(target, block_size):
    dtype = target.dtypes[block_size.bit_length() % len(target.dtypes)]
    sizes = [int(block_size * 2.4) + extra for extra in (9, 3, 5)]
    a = example((2,), (), sizes[:2], block_size, target.device, 0.3, dtype, grad=True)
    b = example((), (), sizes[:0:-1], block_size, target.device, 0.3, dtype, grad=True)
    weights = torch.randn(2, sizes[0], sizes[2], device=target.device).to(dtype)

    def results(x, y):
        product = (x @ y.mT).to_dense()
        grads = [grad.to_dense() for grad in torch.autograd.grad(product, (x, y), weights.to(x.dtype))]
        return product, grads[0] * a.stored, grads[1] * b.stored

    exact, plain = results(a.dense.double(), b.dense.double()), results(a.dense, b.dense)
    for compared in zip(results(a.sparse, b.sparse), exact, plain, strict=True):
        assert_accurate(*compared)


def test_blocks_that_never_meet_give_an_empty_pattern():
    a, b = (sparsa.BlockSparseTensor(torch.ones(1, 2, 2), layout) for layout in ([[1, 0]], [[0], [1]]))
    assert (a @ b).pattern.nnz == 0 and not (a @ b).to_dense().any()


def test_second_derivatives_and_complex_values():
    a, b = (example(size=size, block_size=2, dtype=torch.complex128).sparse for size in ((3, 4), (5, 4)))

    def product(x, y):
        return (sparsa.BlockSparseTensor(x, a.pattern) @ sparsa.BlockSparseTensor(y, b.pattern).mT).to_dense()

    leaves = [(x.values() * (1 + 0.5j)).requires_grad_() for x in (a, b)]
    assert torch.autograd.gradcheck(product, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, leaves, fast_mode=True)


def test_a_given_pattern_compiles_and_passes_opcheck():
    s, dense, stored = example(size=(9, 9), grad=True)
    torch.compiler.reset()
    result = torch.compile(lambda x: sparsa.matmul(x, x, pattern=x.pattern), fullgraph=True, backend="aot_eager")(s)
    assert_same_gradients(result, (dense @ dense) * stored, [s], [dense])
    values = s.values().detach().requires_grad_()
    arguments = values, values, [*s.pattern._tensors] * 3, [9, 9], [9, 9], [9, 9], False, True, None
    torch.library.opcheck(torch.ops.sparsa.paired_product.default, arguments)


def test_a_large_graph_costs_only_its_entries():
    nodes = torch.arange(200_000)
    ring = sparsa.from_edge_index(torch.stack([nodes, nodes.roll(1)]), torch.full((len(nodes),), 2.0))
    square = ring @ ring
    assert square.values().eq(4).all() and torch.equal(square.pattern.column_indices.long(), nodes.roll(2))


def test_bad_input():
    s, dense, _ = example()
    for error, message, call in [
        (ValueError, r"\(7, 10\) and \(7, 10\)", lambda: s @ s),
        (TypeError, "float32", lambda: s @ s.mT.float()),
        (ValueError, r"\(7, 7\).*\(7, 10\)", lambda: sparsa.matmul(s, s.mT, pattern=s.pattern)),
        (TypeError, "masked_matmul", lambda: sparsa.matmul(dense, dense.mT, pattern=s.pattern)),
    ]:
        with pytest.raises(error, match=message):
            call()
