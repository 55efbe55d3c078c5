"""Patterns that C++ builds, against dense tensors and against their twins in plain PyTorch."""

import pytest
import torch

import sparsa
from sparsa.pattern import compiled, products
from tests.tensor.examples import assert_holds, example
from tests.tensor.test_pointwise import assert_same_gradients

# Rows of more than 64 entries are sorted another way.
SIZES = [((), (9, 11), 0.4), ((2,), (5, 150), 0.9), ((), (40, 3000), 0.002), ((2,), (0, 4), 1), ((), (4, 0), 1)]
sizes = pytest.mark.parametrize(("lead", "size", "density"), SIZES, ids=str)


@pytest.fixture(params=["cpu", "reference"])
def ran(request, monkeypatch):
    """Checks that a routine ran in C++, or with the reference back end that none did."""
    names, call = set(), compiled._call
    monkeypatch.setattr(compiled, "_call", lambda name, *rest: names.add(name) or call(name, *rest))
    monkeypatch.setattr(products, "_PAIRS_AT_ONCE", 500)
    with sparsa.backend(request.param):
        yield lambda name: name in names if request.param == "cpu" else not names


def assert_same(result, dense, stored, operands):
    assert_holds(result, dense, stored)
    assert result.pattern == sparsa.Pattern.from_layout(stored[(0,) * (stored.dim() - len(result.pattern.shape))], 1)
    if dense.numel():
        assert_same_gradients(result, dense, [x.sparse for x in operands], [x.dense for x in operands])


@sizes
def test_transposes_and_products(ran, lead, size, density):
    a, b = (example((), lead, one, 1, density=x) for one, x in (((6, size[0]), 0.1), (size, density)))
    assert b.sparse.pattern.mT == sparsa.Pattern.from_layout(b.stored.mT, 1)
    assert torch.equal(b.sparse.mT.values(), b.dense.mT[b.stored.mT])
    assert a.sparse.pattern @ b.sparse.pattern == sparsa.Pattern.from_layout(a.dense @ b.dense > 0, 1)
    assert ran("transpose") and ran("multiply")


@pytest.mark.parametrize("count", [200, 3000])
def test_long_rows_of_a_wide_product_are_in_order(ran, count):
    edges = torch.stack([torch.randint(3, (count,)), torch.randint(200_000, (count,))])
    wide, ones = sparsa.from_edge_index(edges, shape=(3, 200_000)), sparsa.Pattern.from_layout(torch.ones(2, 3), 1)
    assert torch.equal((ones @ wide.pattern).column_indices.long(), edges[1].unique().repeat(2)) and ran("multiply")


@sizes
@pytest.mark.parametrize("kind", ["sorted", "shuffled", "repeated", "none"])
def test_selections(ran, lead, size, density, kind):
    def chosen(extent):
        if kind == "repeated" and extent:
            return torch.randint(-extent, extent, (4 * extent,), dtype=torch.int32)[::2]
        lines = torch.randperm(extent)[: 0 if kind == "none" else extent * 2 // 3]
        return lines.sort().values if kind == "sorted" else lines

    a, (rows, columns) = example((2,), lead, size, 1, density=density, grad=True), map(chosen, size)
    for _ in range(2):
        assert_same(*(x[..., rows, :][..., columns] for x in a), [a])
        rows.copy_(rows.flip(0))
    assert_same(*(x.mT[..., rows] for x in a), [a])
    assert ran("take_rows") and ran("take_columns")


@sizes
def test_unions(ran, lead, size, density):
    a, b = (example((2,), lead, size, 1, density=density, grad=True) for _ in range(2))
    with torch.inference_mode():  # The tables that this leaves must serve gradients later.
        a.sparse.detach() + b.sparse.detach()
    assert_same(a.sparse - b.sparse, a.dense - b.dense, a.stored | b.stored, [a, b])
    assert_same(a.sparse.triu() + a.sparse, a.dense.triu() + a.dense, a.stored, [a])
    assert not a.dense.numel() or ran("unite")


@pytest.mark.parametrize(("size", "count"), [((9, 11), 0), ((9, 11), 60), ((3, 150), 900), ((50, 3000), 30)])
def test_edges(ran, size, count):
    edges = torch.stack([torch.randint(extent, (count,), dtype=torch.int32) for extent in size], 1).T
    values = torch.rand(2, count, dtype=torch.float64, requires_grad=True)
    dense = values.new_zeros(2, size[0] * size[1]).index_add(1, edges[0] * size[1] + edges[1], values).view(2, *size)
    result, order = sparsa.from_edge_index(edges, values, size, return_order=True)
    assert_holds(result, dense, dense != 0)
    assert torch.equal(result.pattern.column_indices[order], edges[1]) and ran("from_coordinates")
    weights = torch.randn_like(dense)
    torch.testing.assert_close(*(torch.autograd.grad(x, values, weights) for x in (result.to_dense(), dense)))


def test_columns_of_a_very_wide_matrix_need_no_table_of_them():
    width = 2**31 - 1
    wide = sparsa.from_edge_index(torch.tensor([[1, 0], [width - 1, 5]]), torch.tensor([2.0, 3.0]), (2, width))
    assert wide[:, torch.tensor([-1, 5])].to_dense().tolist() == [[0, 3], [2, 0]]


def test_a_selection_with_too_many_entries_is_refused():
    row = sparsa.Pattern.from_layout(torch.ones(1, 2**16), 1).sample(torch.ones(()).expand(1, 2**16))
    with pytest.raises(ValueError, match=f"at most {2**31 - 1} blocks, got {2**32}"):
        row[torch.zeros(2**16, dtype=torch.int64)]
