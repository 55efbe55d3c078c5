"""Eigenvalues of graded and badly scaled matrices, where a small residual proves nothing."""

import json
import math

import pytest
import torch

from sparsa.linalg import eig, eigvals
from tests.eig.matrices import DTYPES, assert_solves, companion, residuals, tridiagonal, tridiagonal_spectrum

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_spectra(matrices, expected, roundings, relative=False):
    """Each eigenvalue is near an expected one and the other way round, beside itself or else beside the largest."""
    values, expected = eigvals(matrices).cpu().cdouble(), expected.cdouble()[..., None, :]
    sizes = expected.abs() if relative else expected.abs().amax(-1, keepdim=True)
    errors = (values[..., None] - expected).abs() / sizes / torch.finfo(matrices.dtype).eps
    assert errors.amin(-1).max() < roundings and errors.amin(-2).max() < roundings


def random(*shape, dtype):
    """In double precision, with values that `dtype` holds exactly."""
    return torch.randn(shape, dtype=dtype).to(torch.promote_types(dtype, torch.float64))


def exponent_range(dtype):
    return -int(math.log2(torch.finfo(dtype).tiny))


def forms(matrix):
    return torch.stack([matrix, matrix.mT, matrix.flip(-2, -1), matrix.flip(-2, -1).mT])


@pytest.mark.parametrize("n", [2, 6, 40])
def test_a_chain_of_large_entries(kernel, dtype, n):
    limit = exponent_range(dtype)
    for g in (100, 1e12 if limit < 200 else 1e80, 2.0**limit):
        matrices = forms(tridiagonal(n, g, 1 / g, dtype)).to(kernel)
        assert_spectra(matrices, tridiagonal_spectrum(n), 100)
        assert residuals(matrices, *eig(matrices)).max() < 20


def test_a_chain_beside_a_large_eigenvalue(kernel, dtype):
    matrix = torch.block_diag(torch.tensor([[1e20]], dtype=dtype), tridiagonal(6, 1e12, 1e-12, dtype))
    matrix[0, 1:] = 1
    expected = torch.cat([matrix[0, :1].cdouble(), tridiagonal_spectrum(6)])
    assert_spectra(forms(matrix).to(kernel), expected, 100, relative=True)


@pytest.mark.parametrize("density", [1, 0.25])
def test_diagonal_similarities(kernel, dtype, density):
    plain = random(20, 9, 9, dtype=dtype) * ((torch.rand(20, 9, 9) < density) | torch.eye(9, dtype=torch.bool))
    scales = 2 ** torch.randint(exponent_range(dtype) - 16, (20, 9, 1)).double()
    matrices = (plain * (scales / scales.mT)).to(kernel, dtype)
    assert_spectra(matrices, torch.linalg.eigvals(plain), 1000)


def test_bands_that_lean_either_way(kernel, dtype):
    plain = random(20, 30, 30, dtype=dtype).triu(-1).tril(1)
    plain[:, 15] *= 2.0**-10
    leaning = plain.triu(1) * 32 + plain.tril(-1) / 32 + plain.triu().tril()
    assert_spectra(forms(leaning).to(kernel, dtype), torch.linalg.eigvals(plain), 10_000)


def test_a_cycle_with_one_tiny_link(kernel, dtype):
    matrix, step = torch.eye(6, dtype=dtype).roll(1, 0), exponent_range(dtype) // 6
    matrix[0, -1] = 2.0 ** (-6 * step)
    roots = torch.exp(torch.arange(6, dtype=torch.float64) * 2j * torch.pi / 6)
    assert_spectra(forms(matrix).to(kernel), roots * 2.0**-step, 20)


def test_blocks_of_any_size_keep_their_digits(kernel, dtype):
    turn, pair = torch.tensor([[1.0, -2], [2, 1]], dtype=dtype), torch.tensor([1 + 2j, 1 - 2j], dtype=torch.cdouble)
    large, small = 2.0 ** (exponent_range(dtype) - 2), torch.finfo(dtype).tiny
    for first, second, coupling in ((large, small, 1), (1, small, 0), (small, 3 * small, large)):
        matrix = torch.block_diag(first * turn, second * turn, torch.tensor([[7 * second]], dtype=dtype))
        matrix[:2, 2:] = coupling
        order = torch.randperm(5)
        matrices = forms(matrix[order][:, order]).to(kernel)
        expected = torch.cat([first * pair, second * pair, matrix[-1, -1:]])
        assert_spectra(matrices, expected, 10, relative=True)
        assert eig(matrices).eigenvectors.isfinite().all()


def test_graded_companions(kernel, dtype):
    roots = torch.tensor([2.0**24, -(2.0**12), 1, 2.0**-12, -(2.0**-24)], dtype=torch.float64)
    assert_spectra(forms(companion(roots.tolist())).to(kernel, dtype), roots, 1000, relative=True)


def test_small_blocks_above_a_large_one(kernel, dtype):
    matrix = torch.randn(6, 6, dtype=dtype).triu(1)
    matrix[:4, :4] = torch.kron(torch.eye(2), torch.tensor([[1e-7, -1e-7], [3e-7, 1e-7]]))
    matrix[:2, 2:4], matrix[2, 2], matrix[4:, 4:] = 1, 3e-7, torch.tensor([[4e-6, 5], [3, 4e-6]])
    orders = [torch.arange(6), *(torch.randperm(6) for _ in range(7))]
    matrices = torch.cat([forms(matrix[order][:, order]) for order in orders]).to(kernel)
    assert residuals(matrices, *eig(matrices)).max() < 20


def test_lapack_matrices(kernel, dtype, data_dir):
    for case in json.loads((data_dir / "lapack_eig_matrices.json").read_text()):
        real, imaginary = (torch.tensor(case[part], dtype=torch.float64) for part in ("real", "imag"))
        matrix = (torch.complex(real, imaginary) if dtype.is_complex else real).to(kernel, dtype)
        if not matrix.isfinite().all():
            continue
        values, vectors = eig(matrix)
        assert_solves(matrix, values, vectors, [case["name"]])
        expected, basis = torch.linalg.eig(matrix.cpu().cdouble())
        # To first order, an eigenvalue's error is the matrix's times the length of its left eigenvector.
        conditions = torch.linalg.inv_ex(basis).inverse.norm(dim=-1).nan_to_num(torch.inf, torch.inf)
        errors = (values.cpu()[:, None] - expected).abs().amin(0)
        bound = 20 * torch.finfo(dtype).eps * matrix.cpu().cdouble().abs().sum(0).max()
        assert (errors / conditions <= bound).all(), case["name"]
