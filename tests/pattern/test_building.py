"""Patterns that C++ and Triton build, against dense tensors and against their twins in plain PyTorch."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.pattern import compiled, gpu, products
from tests.support.targets import TARGETS
from tests.tensor import examples
from tests.tensor.examples import assert_holds
from tests.tensor.test_pointwise import assert_same_gradients

# Rows of more than 64 entries are sorted another way.
SIZES = [((), (9, 11), 0.4), ((2,), (5, 150), 0.9), ((), (40, 3000), 0.002), ((2,), (0, 4), 1), ((), (4, 0), 1)]
sizes = pytest.mark.parametrize(("lead", "size", "density"), SIZES, ids=str)


ON_A_GPU = {
    "transpose": "pattern_transpose",
    "take_rows": "pattern_take",
    "take_columns": "pattern_take",
    "multiply": "pattern_pairs",
    "unite": "pattern_keys",
    "from_coordinates": "pattern_fill",
}


@pytest.fixture(params=[target for target in TARGETS if target.backend != "hopper"], ids=str)
def ran(request, monkeypatch):
    """Checks that a routine ran in C++ or in Triton, or with the reference back end that none did."""
    names, target = set(), request.param
    for module, entry in (compiled, "_call"), (gpu, "_run"):
        call = getattr(module, entry)
        monkeypatch.setattr(module, entry, lambda name, *rest, call=call: names.add(name) or call(name, *rest))
    monkeypatch.setattr(products, "_PAIRS_AT_ONCE", 500)
    if target.interpreted:
        monkeypatch.setattr(gpu, "_DEVICE", "cpu")
        monkeypatch.setattr(gpu, "MOST_CELLS", 4000)  # The interpreter scans one element at a time.
        monkeypatch.setattr(compiled, "serves", lambda *_: False)

    def has_run(name, is_empty=False):
        if target.backend == "triton":  # It leaves empty patterns to PyTorch.
            return is_empty or ON_A_GPU[name] in names
        return name in names if target.backend == "cpu" else not names

    with sparsa.backend(target.backend), torch.device(target.device):
        yield has_run


def example(*arguments, **options):
    return examples.example(*arguments, device=torch.get_default_device(), **options)


def assert_bounds_hold(pattern):
    layout = F.pad(pattern.to_layout(), (0, 1, 0, 1))
    for bound, dim in zip(pattern._longest, (-1, -2), strict=True):
        assert bound in (None, layout.sum(dim).max())


def assert_same(result, dense, stored, operands):
    assert_holds(result, dense, stored)
    assert_bounds_hold(result.pattern)
    assert result.pattern == sparsa.Pattern.from_layout(stored[(0,) * (stored.dim() - len(result.pattern.shape))], 1)
    if dense.numel():
        assert_same_gradients(result, dense, [x.sparse for x in operands], [x.dense for x in operands])


@sizes
def test_transposes_and_products(ran, lead, size, density):
    a, b = (example((), lead, one, 1, density=x) for one, x in (((6, size[0]), 0.1), (size, density)))
    assert b.sparse.pattern.mT == sparsa.Pattern.from_layout(b.stored.mT, 1)
    assert torch.equal(b.sparse.mT.values(), b.dense.mT[b.stored.mT])
    assert a.sparse.pattern @ b.sparse.pattern == sparsa.Pattern.from_layout(a.dense @ b.dense > 0, 1)
    assert ran("transpose", 0 in size) and ran("multiply", 0 in size)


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
    assert all(ran(name, 0 in size or kind == "none") for name in ("take_rows", "take_columns"))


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
    assert torch.equal(result.pattern.column_indices[order], edges[1]) and ran("from_coordinates", not count)
    assert_bounds_hold(result.pattern)
    assert_bounds_hold(result.pattern.mT)
    weights = torch.randn_like(dense)
    torch.testing.assert_close(*(torch.autograd.grad(x, values, weights) for x in (result.to_dense(), dense)))


@pytest.mark.parametrize("edge", [(-1, 0), (0, -1), (9, 0), (0, 11), (2**62, 3), (1, -(2**63))])
def test_an_edge_out_of_range_is_refused(ran, edge):
    with pytest.raises(ValueError, match="must lie in"):
        sparsa.from_edge_index(torch.tensor([(1, 2), edge, (8, 10)]).T, shape=(9, 11))


@pytest.mark.parametrize("line", [-10, 9, 2**40])
def test_a_line_out_of_range_is_refused(ran, line):
    a, lines = example((), (), (9, 9), 1).sparse, torch.tensor([0, line])
    for index in lines, (slice(None), lines):
        with pytest.raises(IndexError, match=str(line)):
            a[index]


@pytest.mark.parametrize("shape", [(1, 1), (700, 3), (2, 3, 5, 130)], ids=str)
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_layouts_and_their_unions(ran, shape, density):
    first, second = (torch.rand(shape[::-1]).permute(*range(len(shape))[::-1]) < x for x in (density, 0.3))
    a, b = sparsa.Pattern.from_layout(first, 16), sparsa.Pattern.from_layout(second.long(), 16)
    for pattern, layout in (a, first), (a.mT, first.mT), (a | b, first | second):
        assert torch.equal(pattern.row_offsets.diff(), layout.sum(-1).flatten())
        assert torch.equal(pattern.column_indices, layout.nonzero()[:, -1])
        assert_bounds_hold(pattern)


@pytest.mark.gpu
@pytest.mark.parametrize("job", ["edges", "layout", "union", "rows", "columns"])
def test_a_new_pattern_and_its_products_wait_once(job):
    skewed = (torch.rand(2, 30_000, device="cuda") ** 4 * 2048).long()
    weights, lines = torch.rand(30_000, device="cuda").half(), torch.randperm(2048, device="cuda")
    x, layout = torch.randn(2048, 2048, device="cuda").half().requires_grad_(), torch.rand(16, 16, device="cuda") < 0.3

    def waits():
        a, b = (sparsa.from_edge_index(x, weights[: x.shape[1]], (2048, 2048)) for x in skewed.split(20_000, 1))
        builders = {
            "edges": lambda: sparsa.from_edge_index(skewed, weights, (2048, 2048)) @ x[:, :64],
            "layout": lambda: sparsa.masked_matmul(x, x, sparsa.Pattern.from_layout(layout, 128)) @ x,
            "union": lambda: (a + b) @ x[:, :64],
            "rows": lambda: a[lines] @ x.detach()[:, :64],
            "columns": lambda: a[:, lines].mT @ x.detach()[:, :64],
        }
        with warnings.catch_warnings(record=True) as caught, torch.autograd.set_multithreading_enabled(False):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                if (out := builders[job]()).requires_grad:
                    out.sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    waits()
    assert waits() == 1


def test_columns_of_a_very_wide_matrix_need_no_table_of_them(ran):
    width = 2**31 - 1
    wide = sparsa.from_edge_index(torch.tensor([[1, 0], [width - 1, 5]]), torch.tensor([2.0, 3.0]), (2, width))
    assert wide[:, torch.tensor([-1, 5])].to_dense().tolist() == [[0, 3], [2, 0]]


def test_a_selection_with_too_many_entries_is_refused(device):
    row = sparsa.Pattern.from_layout(ones := torch.ones(1, 2**16, device=device), 1).sample(ones)
    with pytest.raises(ValueError, match=f"at most {2**31 - 1} blocks, got {2**32}"):
        row[torch.zeros(2**16, dtype=torch.int64, device=device)]
