"""Extremes, single entries, triangles, norms and `einsum`, against dense tensors and with gradients."""

import random

import pytest
import torch
import torch.nn.functional as F

import sparsa
from tests.tensor.examples import assert_holds, example, random_example


def _examples(device, shapes=((7, 10), (2, 9, 5), (3, 2, 4, 6)), count=9):
    rng = random.Random(0)
    for case in range(count):
        sparse, dense, stored = random_example(rng, shapes[case % len(shapes)], device)
        shift = 3 * stored  # Both signs, so that an absent entry's 0 would win either way.
        yield (sparse - 3).requires_grad_(), (dense - shift).requires_grad_(), stored


def _assert_same(result, expected, sparse, dense, stored):
    result = result.to_dense()
    torch.testing.assert_close(result, expected)
    if expected.requires_grad:
        incoming = torch.randn_like(expected)
        (ours,), (theirs,) = (torch.autograd.grad(*pair, incoming) for pair in ((result, sparse), (expected, dense)))
        assert_holds(ours, theirs.masked_fill(~stored, 0))


@pytest.mark.parametrize("name", ["max", "min"])
def test_extremes_run_over_stored_entries(name, device):
    for case in _examples(device):
        sparse, dense, stored = case

        def filled():
            return dense.masked_fill(~stored, -torch.inf if name == "max" else torch.inf)  # noqa: B023

        for dim in range(sparse.dim()):
            ours, theirs = (getattr(x, name)(dim, keepdim=dim == 1) for x in (sparse, filled()))
            places = theirs.indices.masked_fill(~stored.any(dim, keepdim=dim == 1), -1)
            assert torch.equal(ours.indices, places) and torch.equal(
                getattr(sparse, f"arg{name}")(dim, dim == 1), places
            )
            _assert_same(ours.values, theirs.values, *case)
            _assert_same(getattr(sparse, f"a{name}")(dim), getattr(filled(), f"a{name}")(dim), *case)
            ours, theirs = (x.topk(2, dim, name == "max") for x in (sparse, filled()))
            assert torch.equal(ours.indices, theirs.indices.masked_fill(theirs.values.isinf(), -1))
            _assert_same(ours.values, theirs.values, *case)
        _assert_same(getattr(torch, name)(sparse), getattr(torch, name)(filled()), *case)
        assert getattr(sparse, f"arg{name}")() == (getattr(filled(), f"arg{name}")() if stored.any() else -1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8, torch.int8, torch.bool])
def test_ties_nan_and_other_dtypes(dtype, device):
    dense = torch.tensor([[0, 3, 3, 1], [0, 0, 0, 0], [2, 0, -128, 2]], device=device).to(dtype)
    if dtype.is_floating_point:
        dense[2, 2] = torch.nan
    sparse = sparsa.SparseCSRTensor.from_dense(dense)
    for name in "max", "min":
        values, places = getattr(sparse, name)(1)
        for row in 0, 2:
            kept = dense[row].nonzero()[:, 0]
            value, place = getattr(dense[row, kept], name)(0)
            torch.testing.assert_close((values[row], places[row]), (value, kept[place]), equal_nan=True)
        torch.testing.assert_close(getattr(sparse, f"a{name}")(1), values, equal_nan=True)
        assert places[1] == -1


ANY_SHAPE = {
    "diagonal": lambda x: x.diagonal(-2, -2, -1),
    "mirrored diagonal": lambda x: torch.diagonal(x, 3, -1, -2),
    "diagonal outside": lambda x: x.diagonal(40, -2, -1),
    "triu": lambda x: x.triu(1),
    "tril": lambda x: torch.tril(x, -3),
    "whole triangle": lambda x: x.triu(-(2**40)),
    "pairs": lambda x: x[..., [0, -1, 2, 2], torch.tensor([[3], [-2]])],
    "a row's entries": lambda x: x[..., 2, [0, 3]],
    "nonzero": lambda x: x.relu().nonzero(),
    "nonzero as a tuple": lambda x: torch.stack(torch.nonzero(x, as_tuple=True)),
    "count_nonzero": lambda x: x.relu().count_nonzero(-2),
    "any": lambda x: x.relu().any(0, keepdim=True),
    "norm": lambda x: x.relu().norm(dim=-1),
    "other norms": lambda x: sum(torch.linalg.vector_norm(x, p, 0) for p in (0, 0.5, 1, 3, torch.inf)),
    "linalg.norm": lambda x: torch.linalg.norm(x) + torch.linalg.norm(x, 1, -1) + torch.linalg.norm(x, dim=[-1]),
    "matrix norms": lambda x: sum(torch.linalg.matrix_norm(x, p) for p in ("fro", 1, torch.inf)),
    "a matrix norm across": lambda x: torch.linalg.norm(x, torch.inf, (-1, 0), keepdim=True),
    "linalg.diagonal": lambda x: torch.linalg.diagonal(x, offset=1),
    "where": lambda x: torch.stack(torch.where(x.relu())),
    "vstack": lambda x: torch.vstack([x, x * 2]),
    "hstack": lambda x: torch.hstack([x, x * 2]),
    "to complex": lambda x: x.mT.to(x.device, dtype=torch.complex128) * (1 - 2j),
    "complex like another": lambda x: x.type_as(x.cdouble() * 1j) * 2j,
    "normalize": lambda x: F.normalize(x, 1, dim=-1) + F.normalize(x, dim=-2),
    "einsum": lambda x: torch.einsum("...ij,aib->b...aj", x, _fixed(x, 2, x.shape[-2], 3)),
    "einsum with a vector": lambda x: torch.einsum("...j,...ij", _fixed(x, *x.shape[:-2], x.shape[-1]), x),
    "einsum of two": lambda x: torch.einsum("...ij,...kj->...ki", x, x),
}
MATRICES = {
    "trace": lambda x: x.trace() + torch.diag(x, 1),
    "block_diag": lambda x: torch.block_diag(x, x.mT, x[:4, :4]),
    "kron": lambda x: torch.kron(x, x[:3]),
    "kron with dense": lambda x: torch.kron(_fixed(x, 2, 3), x),
    "sparse.addmm": lambda x: (torch.sparse.addmm if isinstance(x, sparsa.SparseTensor) else torch.addmm)(
        _fixed(x, 7, 2), x, _fixed(x, 10, 2), beta=0.5, alpha=2
    ),
}


def _fixed(like, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=like.dtype, device=like.device).sin().view(shape)


@pytest.mark.parametrize("name", ANY_SHAPE | MATRICES)
def test_as_dense(name, device):
    operation = (ANY_SHAPE | MATRICES)[name]
    for case in _examples(device, [(7, 10)]) if name in MATRICES else _examples(device):
        _assert_same(operation(case[0]), operation(case[1].contiguous()), *case)


@pytest.mark.parametrize("block_size", [1, 4])
def test_compiled(block_size):
    def operations(x):
        x = x * 2
        parts = x.max(1).values, x.topk(2, 0).values, x.amin(0), x.diagonal(), F.normalize(x).triu().sum(0), x[[1], [2]]
        return torch.cat([part.flatten() for part in parts]), x.argmin(0), x.with_values(x.values() + 1).sum()

    sparse = example(block_size=block_size, grad=True).sparse
    results = [run(sparse) for run in (torch.compile(operations, backend="aot_eager"), operations)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(one[0].sum() + one[2], sparse) for one in results))


def test_products_with_a_minimum_or_a_sample(device):
    for sparse, dense, stored in _examples(device, [(7, 10)], 4):
        x, y = _fixed(dense, 10, 3), _fixed(dense, 7, 3)
        least = (dense[..., None] * x).masked_fill(~stored[..., None], torch.inf).amin(1).nan_to_num(posinf=0)
        _assert_same(sparsa.matmul(sparse, x, reduce="amin"), least, sparse, dense, stored)
        sampled = torch.sparse.sampled_addmm(sparse, y, x.T, beta=3, alpha=2)
        _assert_same(sampled, (3 * dense + 2 * y @ x.T) * stored, sparse, dense, stored)


def test_indices_and_new_values(device):
    for sparse, dense, stored in _examples(device):
        assert sparse.nnz == stored.sum() and torch.equal(sparse.indices(), stored.nonzero().T)
        assert_holds(sparse.with_values(torch.ones_like(sparse.values())), stored.to(dense), stored)
        if sparse.dim() == 2:
            assert torch.equal(sparse.crow_indices().diff(), stored.sum(1))
            assert torch.equal(sparse.col_indices(), stored.nonzero()[:, 1])


def test_identities_diagonals_and_edge_order(device):
    vector = torch.randn(2, 5, device=device, requires_grad=True)
    assert_holds(sparsa.eye(5, device=device), torch.eye(5, device=device))
    assert_holds(sparsa.diag(vector), vector.diag_embed())
    assert torch.autograd.grad(sparsa.diag(vector).sum(), vector)[0].eq(1).all()
    edges, values = torch.tensor([[2, 0, 2, 1], [1, 3, 1, 0]], device=device), torch.arange(4.0, device=device)
    matrix, order = sparsa.from_edge_index(edges, values, return_order=True)
    assert matrix.values()[order].tolist() == [2, 1, 2, 3]


def test_nothing_is_as_large_as_the_dense_matrix():
    size = 2**20
    huge = sparsa.from_edge_index(torch.tensor([[0, size - 1], [size - 1, 5]]), torch.tensor([2.0, -3.0]))
    assert huge.argmin() == (size - 1) * size + 5 and huge.topk(2).indices[0].tolist() == [size - 1, -1]
    assert (huge + sparsa.eye(size)).triu().trace() == size and huge.norm(dim=0)[5] == 3
    assert torch.kron(huge, sparsa.eye(2)).nonzero()[-1].tolist() == [2 * size - 1, 11]
    torch.testing.assert_close(huge, huge.reblock(4))


@pytest.mark.parametrize("block_size", [1, 2])
def test_numpys_names_for_arguments(block_size):
    sparse, dense, _ = example(size=(6, 8), block_size=block_size, density=0.9)
    for call in (
        lambda x: torch.linalg.norm(x, axis=0),
        lambda x: torch.linalg.vector_norm(x, 1, axis=-1, keepdims=True),
        lambda x: x.count_nonzero(axis=1),
        lambda x: x.any(axis=0, keepdims=True),
        lambda x: x.max(axis=1).values.clamp(min=0),
        lambda x: x.sum(axis=1, keepdims=True),
        lambda x: x.chunk(2, axis=1)[1],
        lambda x: torch.stack([x, x], axis=0).unsqueeze(axis=1),
        lambda x: torch.cat([x, x], axis=1),
    ):
        torch.testing.assert_close(call(sparse).to_dense(), call(dense))


def test_torch_sparse_sum():
    sparse, dense, _ = example()
    for dims in (), (0,), ([0, 1],):
        torch.testing.assert_close(torch.sparse.sum(sparse, *dims), dense.sum(*dims))
    assert torch.sparse.sum(sparse, 1, torch.float16).dtype == torch.float16


def test_addmm_of_two_sparse_factors():
    (a, x, _), (c, z, _) = example(size=(7, 10), density=0.1), example(size=(7, 7))
    for addend, plain in (c, z), (z, z), (z[:1], z[:1]), (z[0, 0], z[0, 0]):
        found = torch.addmm(addend, a, a.mT, beta=2, alpha=3)
        assert isinstance(found, sparsa.SparseTensor) == (addend is c)
        torch.testing.assert_close(found.to_dense(), torch.addmm(plain, x, x.mT, beta=2, alpha=3))


def test_one_entry_by_any_kind_of_integer():
    sparse, dense, _ = example()
    for i, j in dense.nonzero()[:3]:
        assert sparse[i, j] == sparse[i.numpy()[()], j.numpy()[()]] == sparse[i, int(j)] == dense[i, j]


def test_assert_close():
    sparse, dense, _ = example()
    for first, second in (sparse, dense), (dense, sparse), (sparse, sparse.reblock(1)), (sparse.mT, sparse.mT.clone()):
        torch.testing.assert_close(first, second)
    for other in sparse.triu(), dense + 1e-3 * (dense == 0), sparse * 1.001:
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(sparse, other)


def test_bad_input():
    s, stack = example().sparse, example(lead=(2,)).sparse
    for error, message, call in [
        (ValueError, "10, got 11", lambda: s.topk(11)),
        (TypeError, "complex128", lambda: s.to(torch.complex128).max(0)),
        (IndexError, "index 7 .* size 7", lambda: s[[7], [0]]),
        (ValueError, r"\(2, 7, 10\)", stack.trace),
        (ValueError, r"\(2, 7, 10\)", lambda: torch.kron(s, stack)),
        (ValueError, "-1", lambda: sparsa.eye(-1)),
        (ValueError, "shape", lambda: s.with_values(torch.zeros(3))),
        (NotImplementedError, "not the last two", stack.diagonal),
        (NotImplementedError, "no product", lambda: torch.einsum("ij,ij->i", s, s)),
        (ValueError, "does not fit", lambda: torch.einsum("ijk,k", s, torch.ones(10))),
        (NotImplementedError, "use topk", s.sort),
        (NotImplementedError, r"or values\(\)", lambda: s[s != 0]),
        (NotImplementedError, "matrix norm of order 2", lambda: torch.linalg.norm(s, 2)),
        (ValueError, r"two dimensions, got \(0, 1, 2\)", lambda: torch.linalg.norm(stack, 1)),
    ]:
        with pytest.raises(error, match=message):
            call()
