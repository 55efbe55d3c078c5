import pytest
import torch

from sparsa import BlockSparseTensor, Pattern, SparseCSRTensor
from sparsa.linalg import eig, eig_ex, eigvals
from tests.eig.matrices import residuals


def block_diagonal(present, size, length, batch=(), dtype=torch.float64, device="cpu"):
    pattern = Pattern.from_layout(torch.diag_embed(torch.tensor(present, device=device)), size, (length, length))
    return BlockSparseTensor(torch.randn(*batch, pattern.nnz, size, size, dtype=dtype, device=device), pattern)


@pytest.mark.parametrize(
    ("present", "length", "batch"),
    [([1, 1, 1], 12, ()), ([1, 0, 1], 10, (2,)), ([[1, 1], [0, 1], [0, 0]], 7, (2,)), ([1], 3, ())],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_blocks_are_solved_as_a_batch(device, dtype, present, length, batch):
    sparse = block_diagonal(present, 4, length, batch, dtype, device)
    for matrix in (sparse, sparse.mT):
        values, vectors, info = eig_ex(matrix)
        assert isinstance(vectors, BlockSparseTensor) and vectors.shape == matrix.shape
        assert (vectors.pattern.to_layout() == torch.eye(-(-length // 4), device=device)).all()
        assert info.shape == (*matrix.shape[:-2], -(-length // 4)) and not info.any()
        assert residuals(matrix.to_dense(), values, vectors.to_dense()).max() < 20
        assert (torch.linalg.matrix_rank(vectors.to_dense().cpu()) == length).all()
        assert torch.equal(eigvals(matrix), values)


def test_a_diagonal_csr_tensor():
    values, vectors = eig(SparseCSRTensor.from_dense(torch.diag(torch.tensor([3.0, 0, 5]))))
    assert values.tolist() == [3, 0, 5] and (vectors.to_dense() == torch.eye(3)).all()


def loss(values, vectors):
    return ((values * 1j).exp().real * vectors.abs().pow(3).sum(-2)).sum()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_equal_dense(device, compiled):
    def sparse_loss(matrix):
        values, vectors = eig(matrix)
        return loss(values, vectors.to_dense())

    sparse = block_diagonal([1, 1, 1], 4, 10, device=device).requires_grad_()
    dense = sparse.detach().to_dense().cpu().requires_grad_()
    (torch.compile(sparse_loss, fullgraph=True, backend="aot_eager") if compiled else sparse_loss)(sparse).backward()
    loss(*torch.linalg.eig(dense)).backward()
    torch.testing.assert_close(sparse.grad.to_dense().cpu(), dense.grad * sparse.pattern.to_dense().cpu())


def test_errors():
    with pytest.raises(ValueError, match=r"block-diagonal pattern, got 1 blocks .* at \(0, 1\)"):
        eig(BlockSparseTensor(torch.ones(2, 2, 2), torch.tensor([[1, 1], [0, 0]])))
    with pytest.raises(ValueError, match="square"):
        eig(BlockSparseTensor(torch.ones(1, 2, 2), torch.tensor([[1, 0]])))
    for block in range(3):
        dense = torch.eye(5)
        dense[2 * block, 2 * block] = torch.nan
        with pytest.raises(torch.linalg.LinAlgError, match=rf"matrix \[{block}\]"):
            eig(BlockSparseTensor.from_dense(dense, 2))
