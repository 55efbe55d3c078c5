import random

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsa
from sparsa import BlockSparseTensor, Pattern, SparseCSRTensor
from sparsa.pattern.validate import BLOCK_SIZES
from tests.tensor.examples import assert_holds, example, random_example

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|BSR|BSC|invariant)")
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex128]


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("shared", [False, True])
def test_from_dense_keeps_whole_blocks(block_size, shared, device):
    x = torch.randn(2, 3, 130, 67, device=device) * (torch.rand(2, 3, 130, 67, device=device) < 0.002)
    s = BlockSparseTensor.from_dense(x, block_size, shared=shared)
    assert type(s) is (SparseCSRTensor if block_size == 1 else BlockSparseTensor)
    layout = torch.nn.functional.max_pool2d(x.abs(), block_size, ceil_mode=True) > 0
    assert torch.equal(s.pattern.to_layout(), layout.any(0).any(0) if shared else layout)
    assert_holds(s, x, exact=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [1, 4])
def test_every_dtype_converts_both_ways(dtype, block_size, device):
    s, dense, stored = example(block_size=block_size, dtype=dtype, device=device)
    assert s.dtype == s.values().dtype == dtype
    for same in (s, s.mT.mT, s.reblock(2), sparsa.from_torch(s.to_torch()), s * s.to(torch.bool)):
        assert_holds(same, dense, stored, exact=True)
    assert_holds(s.mT.clone(), dense.mT, stored.mT, exact=True)
    assert_holds(sparsa.from_scipy(s.to_scipy()).to(device, dtype), dense, stored, exact=True)


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_few_non_zeros_are_all_kept(count):
    x = torch.zeros(8, 8)
    x.view(-1)[[5, 40, 63][:count]] = 2
    s = SparseCSRTensor.from_dense(x)
    assert s.pattern.nnz == count
    assert_holds(s, x, x != 0)


def test_leading_entries_have_their_own_counts():
    x = torch.tensor([[[0, 1], [2, 9]], [[3, 0], [0, 4]]])
    s = SparseCSRTensor.from_dense(x)
    assert [s[0].values().tolist(), s[1].values().tolist()] == [[1, 2, 9], [3, 4]]
    assert_holds(s, x, x != 0, exact=True)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 4, 4), (2, 0, 0)])
@pytest.mark.parametrize("block_size", [1, 4])
def test_empty_shapes(shape, block_size):
    x = torch.zeros(shape)
    for shared in (False, True):
        s = BlockSparseTensor.from_dense(x, block_size, shared=shared)
        for same in (s, s.mT.clone().mT, s.reblock(2), s + s, s[None][0], sparsa.from_torch(s.to_torch())):
            assert_holds(same, x)


def test_a_layout_stands_for_the_pattern_and_values_are_shared(device):
    values = torch.arange(16.0, device=device).view(2, 2, 2, 2)
    s = BlockSparseTensor(values, [[0, 1], [1, 0]])
    assert s.shape == (2, 4, 4) and s.device == s.pattern.device == values.device
    assert s.to_dense()[1].tolist() == [[0, 0, 8, 9], [0, 0, 10, 11], [12, 13, 0, 0], [14, 15, 0, 0]]
    assert s.values().data_ptr() == values.data_ptr()


def test_absent_entries_read_zero_and_get_no_gradient():
    pattern = example().sparse.pattern
    values = torch.full((pattern.nnz, 4, 4), torch.nan, requires_grad=True)
    s = BlockSparseTensor(values, pattern)
    assert torch.equal(s.to_dense().isnan(), pattern.to_dense())
    s.values().sum().backward()
    assert torch.equal(values.grad, pattern._present().float())
    assert values.isnan().all()


def test_unsorted_columns_are_sorted_with_their_values():
    values = torch.tensor([[1.0, 2, 3], [4, 5, 6]], requires_grad=True)
    for shape in ((2, 3), (2, 2, 3)):
        s = SparseCSRTensor([0, 2, 3], [2, 0, 1], values, shape)
        assert s.to_dense().tolist() == [[[2, 0, 1], [0, 3, 0]], [[5, 0, 4], [0, 6, 0]]]
    assert torch.autograd.grad(s.to_dense()[0, 0, 0], values)[0].tolist() == [[0, 1, 0], [0, 0, 0]]


def test_indices_are_copied():
    offsets, columns = torch.tensor([0, 1], dtype=torch.int32), torch.tensor([1], dtype=torch.int32)
    s = SparseCSRTensor(offsets, columns, torch.ones(1), (1, 2))
    columns[0] = offsets[1] = 99
    assert s.to_dense().tolist() == [[0, 1]]


THREE = torch.ones(3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SparseCSRTensor([0, 3], [1, 1, 1], THREE, (1, 3)), ValueError, "unique"),
        (lambda: SparseCSRTensor([0, 3], [0, 1, 3], THREE, (1, 3)), ValueError, "got 3"),
        (lambda: SparseCSRTensor([0, 3], [-1, 1, 2], THREE, (1, 3)), ValueError, "got -1"),
        (lambda: SparseCSRTensor([0, 3, 2, 3], [0, 1, 2], THREE, (3, 3)), ValueError, "go down"),
        (lambda: SparseCSRTensor([0, 2], [0, 1], THREE, (1, 3)), ValueError, r"got \(3,\)"),
        (lambda: SparseCSRTensor([0, 3], [0.0, 1, 2], THREE, (1, 3)), TypeError, "integers"),
        (lambda: SparseCSRTensor([0, 3], [0, 1, 2], [1, 2, 3], (1, 3)), TypeError, "list"),
        (lambda: SparseCSRTensor([0, 3], [0, 1, 2], THREE, (1, 2**31)), ValueError, "at most"),
        (lambda: BlockSparseTensor(torch.ones(1, 3, 3), [[1]]), ValueError, "power of two"),
        (lambda: BlockSparseTensor(torch.ones(2, 4, 4), [[1]]), ValueError, r"got \(2, 4, 4\)"),
        (lambda: BlockSparseTensor(torch.ones(1, 4, 4), [[2]]), ValueError, "0 and 1"),
        (lambda: BlockSparseTensor.from_dense(THREE, 2), ValueError, "two dimensions"),
        (lambda: SparseCSRTensor.from_dense(torch.eye(2).to_sparse()), TypeError, "from_torch"),
        (lambda: SparseCSRTensor.from_sparse_coo(torch.eye(2)), TypeError, "strided"),
        (lambda: sparsa.SparseTensor(THREE), TypeError, "base class"),
        (lambda: sparsa.from_torch(torch.eye(2)), TypeError, "from_dense"),
        (lambda: sparsa.from_torch(torch.eye(2).to_sparse(1)), ValueError, "sparse dimensions"),
        (lambda: sparsa.from_torch(torch.sparse_coo_tensor([[0], [2]], [1], (2, 2))), ValueError, "got 2"),
        (lambda: sparsa.from_scipy(np.eye(2)), TypeError, "ndarray"),
        (lambda: sparsa.from_scipy(scipy.sparse.csr_array(([1], [7], [0, 1]), (1, 2))), ValueError, "got 7"),
        (lambda: sparsa.from_edge_index([[0, 1, 2]]), ValueError, r"\(1, 3\)"),
        (lambda: sparsa.from_edge_index([[0], [-1]]), ValueError, "got -1"),
        (lambda: sparsa.from_edge_index([[0], [2]], shape=(2, 2)), ValueError, "got 2"),
        (lambda: sparsa.from_edge_index([[0], [1]], THREE), ValueError, r"got \(3,\)"),
        (lambda: example().sparse.pattern.sample(torch.ones(7, 9)), ValueError, r"\(7, 9\)"),
        (lambda: example().sparse.with_pattern(example(size=(7, 9)).sparse.pattern), ValueError, r"\(7, 9\)"),
        (lambda: example(batch=(2,)).sparse.to_scipy(), ValueError, "matrix"),
        (lambda: example().sparse.to_torch(torch.sparse_bsr), ValueError, "divides"),
    ],
)
def test_bad_input_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_coordinates_sum_duplicates(device):
    edges = torch.tensor([[2, 0, 2, 1], [1, 2, 1, 1]], device=device)
    values = torch.tensor([1.0, 2, 3, 0], device=device, requires_grad=True)
    expected = torch.tensor([[0.0, 0, 2], [0, 0, 0], [0, 4, 0]], device=device)
    coo = torch.sparse_coo_tensor(edges, values, (3, 3))
    for s in (sparsa.from_edge_index(edges, values), SparseCSRTensor.from_sparse_coo(coo)):
        assert s.pattern.nnz == 3
        assert_holds(s, expected)
        assert torch.autograd.grad((s.to_dense() * expected).sum(), values)[0].tolist() == [4, 2, 4, 0]
    assert sparsa.from_edge_index(edges).values().tolist() == [1, 1, 2]
    assert sparsa.from_edge_index(edges, torch.ones(5, 4, device=device), (3, 4)).shape == (5, 3, 4)
    assert sparsa.from_edge_index(edges[:, :0]).shape == (0, 0)


@pytest.mark.parametrize(
    ("layout", "blocks", "block_size"),
    [
        (torch.sparse_coo, None, 1),
        (torch.sparse_csr, None, 1),
        (torch.sparse_csc, None, 1),
        (torch.sparse_bsr, (4, 4), 4),
        (torch.sparse_bsr, (2, 4), 2),
        (torch.sparse_bsr, (3, 3), 1),
        (torch.sparse_bsc, (6, 4), 2),
    ],
)
def test_from_torch(layout, blocks, block_size, device):
    x = example(size=(12, 24), density=0.05, device=device).dense
    for dense in (x, torch.stack([x, x.flip(0) * 2])):
        s = sparsa.from_torch(dense.to_sparse(layout=layout, blocksize=blocks))
        assert s.pattern.block_size == block_size
        assert_holds(s, dense, exact=True)


def test_to_torch_in_blocks():
    s, dense, _ = example(size=(8, 12))
    assert torch.equal(s.mT.to_torch(torch.sparse_bsr).to_dense(), dense.mT)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_from_scipy(kind):
    dense = example(size=(8, 12)).dense
    assert_holds(sparsa.from_scipy(scipy.sparse.coo_matrix(dense.numpy()).asformat(kind)), dense, exact=True)


@pytest.mark.parametrize("seed", range(40))
def test_conversions_match_dense(seed, device):
    rng = random.Random(seed)
    shape = (*rng.choice([(), (2,), (2, 3), (1, 2)]), rng.choice([1, 8, 37]), rng.choice([1, 16, 21]))
    s, dense, stored = random_example(rng, shape, device, grad=True)
    assert torch.equal(s.to_dense(fill_value=-7), dense.masked_fill(~stored, -7))
    assert torch.equal(s.to_torch().to_dense(), dense)
    assert_holds(s.reblock(rng.choice(BLOCK_SIZES)), dense, stored, exact=True)

    other = random_example(rng, rng.choice([shape, shape[-2:], (*[1] * len(shape[:-2]), *shape[-2:])]), device)
    pattern = other.sparse.pattern
    moved, kept, weights = s.with_pattern(pattern), pattern.to_dense(), torch.randn_like(dense)
    assert_holds(moved, dense * kept, kept, exact=True)
    (moved.to_dense() * weights).sum().backward()
    assert_holds(s.grad, weights * kept * stored, stored)

    source = torch.randn([rng.choice([1, size]) for size in (2, *shape)], device=device, requires_grad=True)
    sampled, expected = pattern.sample(source), source * kept
    assert_holds(sampled, expected, kept)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), source) for x in (sampled.values(), expected)))


def test_huge_shapes_cost_only_their_entries():
    size = 2**21
    s = sparsa.from_edge_index([[0, size - 1], [size - 1, 5]], torch.tensor([2.0, 3.0], requires_grad=True))
    scale = torch.full((size, 1), 2.0, requires_grad=True)
    result = (s.mT * scale + s).exp().reblock(4)
    result.values().sum().backward()
    assert result.pattern.nnz == 4 and scale.grad.count_nonzero() == 2


def test_the_widest_shape():
    pattern = Pattern._from_csr(torch.tensor([0, 1]), torch.tensor([2**31 - 2]), (1, 2**31 - 1), 1)
    assert (pattern.sample(torch.tensor(3.0)) * 2).values().tolist() == [6]


@pytest.mark.parametrize("edges", [[[0, 1], [1, 0]], [[1, 0], [0, 1]]])
def test_conversions_copy_values_in_any_order(edges):
    weights = torch.ones(2)
    theirs = torch.sparse_coo_tensor(edges, weights, check_invariants=True)
    for s in (sparsa.from_edge_index(torch.tensor(edges), weights), sparsa.from_torch(theirs)):
        assert s.mul_(3).values().tolist() == [3, 3] and weights.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_unsigned_values_from_scipy_can_be_computed_with(dtype):
    top = min(np.iinfo(dtype).max, 2**62 - 1)
    sparse = sparsa.from_scipy(scipy.sparse.coo_array((np.array([top, 1, 2], dtype), ([1, 0, 0], [0, 1, 1]))))
    assert (sparse + sparse).to_dense().tolist() == [[0, 6], [2 * top, 0]]
    with pytest.raises(ValueError, match="does not fit int64"):
        sparsa.from_scipy(scipy.sparse.coo_array(np.array([[2**63]], "u8")))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_pytorchs_sparse_tensors_are_copied_and_joined(layout):
    first, second = torch.randn(2, 5, 4).relu()
    ours, theirs = SparseCSRTensor.from_dense(first), second.to_sparse(layout=layout)
    for join in (torch.cat, torch.stack):
        assert torch.equal(join([ours, theirs]).to_dense(), join([first, second]))
    assert torch.equal(ours.copy_(theirs).to_dense(), second)
