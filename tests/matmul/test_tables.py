"""The tables that Triton kernels build for products, and the kernel of a matrix @ vector."""

import pytest
import torch

import sparsa
from sparsa.kernels.common.structure import structure_of
from tests.matmul.operands import assert_matches_dense
from tests.support.targets import TARGETS

pytest.importorskip("triton")

from sparsa.kernels.common.strips import strips_of
from sparsa.kernels.matmul.triton import launches, vector
from sparsa.kernels.sampled.triton.tiles import tiles_of

DEVICE = next(target.device for target in TARGETS if target.backend == "triton")


def _skewed(*shape):
    """Rows from empty to full."""
    layout = torch.rand(shape) < torch.rand(*shape[:-1], 1) ** 4 * 1.5 - 0.05
    layout[..., 2, :], layout[..., 0, :], layout[..., -1, :] = True, False, False
    return layout.to(DEVICE)


@pytest.mark.parametrize("members", [1, 2, 3, 8])
@pytest.mark.parametrize("transposed", [False, True])
def test_strips_walk_the_union_of_their_rows(members, transposed):
    layout = _skewed(11, 150)
    numbers = torch.where(layout, layout.flatten().cumsum(0).view_as(layout) - 1, -1)
    pattern = sparsa.Pattern.from_layout(layout.mT if transposed else layout, 16)
    if transposed:
        numbers = torch.where(layout, layout.mT.flatten().cumsum(0).view(150, 11).mT - 1, -1)
    _, ranked, steps, count = strips_of(structure_of(pattern, transposed), members)
    numbers = torch.nn.functional.pad(numbers, (0, 0, 0, -11 % members), value=-1)
    assert sorted(ranked[:, 2:].flatten().tolist()) == list(range(count * members))
    for first, stop, *rows in ranked.tolist():
        columns = (numbers[rows] >= 0).any(0).nonzero()
        assert torch.equal(steps[first:stop], torch.cat([columns, numbers[rows].T[columns[:, 0]]], 1))
    assert ((numbers >= 0).sum(1)[ranked[:, 2:]].sum(1).diff() <= 0).all()


@pytest.mark.parametrize(("members", "group", "band"), [(1, 1, 1), (1, 4, 4), (4, 8, 2), (2, 2, 256)])
def test_tiles_hold_each_block_once_and_bands_go_by_column(members, group, band):
    pattern = sparsa.Pattern.from_layout(_skewed(2, 7, 40), 4)
    table = tiles_of(pattern, members, group, band).long()
    table = table[table[:, 0] >= 0]
    tile, member, slot = ((blocks := table[:, 1 + group :].view(-1, members, group)) >= 0).nonzero().T
    found, per_lead = blocks[tile, member, slot], -(-7 // members)
    assert sorted(found.tolist()) == list(range(pattern.nnz))
    assert torch.equal(table[tile, 1 + slot], pattern.column_indices[found])
    assert torch.equal(
        table[tile, 0] // per_lead * 7 + table[tile, 0] % per_lead * members + member, pattern._rows()[found]
    )
    assert ((table[:, 0] // band * 40 + table[:, 1]).diff() >= 0).all()


@pytest.mark.parametrize("width", [300, 30])
def test_sorting_the_segments_changes_no_bit(monkeypatch, width):
    """Short rows are not cut, and have no table before that."""
    monkeypatch.setattr(launches, "prefers_dense", lambda _: False)
    layout, x = _skewed(2, 10, width), torch.randn(2, width, 32, device=DEVICE)
    a = sparsa.Pattern.from_layout(layout, 1).sample(torch.randn(2, 10, width, device=DEVICE))
    structure = structure_of(a.pattern, False)
    structure.unsorted_products = 3
    with sparsa.backend("triton"):
        results = [a @ x for _ in range(4)]
        assert_matches_dense(torch.matmul, a, x, gradients=False)
    assert structure.unsorted_products == 0 and all(torch.equal(one, results[0]) for one in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("shape", "batch"), [((9, 2500), ()), ((700, 12), (2,)), ((4, 1024), ())], ids=str)
def test_a_matrix_times_a_vector(monkeypatch, plans_made, dtype, shape, batch):
    """Rows that cross several spans, spans of many rows, and a row that ends with its span."""
    monkeypatch.setattr(vector, "FEWEST_ENTRIES", 0)
    monkeypatch.setattr(launches, "prefers_dense", lambda _: False)
    layout, like = _skewed(*shape), {"device": DEVICE, "dtype": dtype}
    layout[1], is_narrow = False, dtype.itemsize <= 4

    def drawn(*sizes):
        """The wide types have no wider oracle, so their sums are exact."""
        if is_narrow:
            return torch.randn(sizes, **like)
        parts = torch.randint(-(2**19), 2**19, (2, *sizes), dtype=torch.float64, device=DEVICE)
        return torch.complex(*parts) if dtype.is_complex else parts[0]

    a = sparsa.Pattern.from_layout(layout, 1).sample(drawn(*batch, *shape))
    with sparsa.backend("triton"):
        assert_matches_dense(torch.matmul, a, drawn(*batch, shape[1], 3)[..., 1:2], gradients=is_narrow)
        if is_narrow and not batch:
            assert_matches_dense(torch.nn.functional.linear, drawn(1, shape[1]), a, drawn(shape[0]))
    assert any(step.name == "csr_spmv" for plan in plans_made for step in plan.steps)
