import pickle

import pytest
import torch

import sparsa
from sparsa.kernels.eig import op, problem
from sparsa.linalg import eig, eig_ex, eigvals
from sparsa.runtime.plan import Planned
from tests.eig.matrices import DTYPES, assert_solves, companion, hard_matrices, residuals


def distance(values, expected):
    """How far each expected eigenvalue is from the nearest one found."""
    return (values.cpu()[..., None, :] - torch.as_tensor(expected)[..., :, None]).abs().amin(-1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 16, 33])
def test_hard_matrices(kernel, dtype, n):
    named = hard_matrices(n, dtype)
    matrices = torch.stack(list(named.values())).to(kernel)
    before = matrices.clone()
    values, vectors = eig(matrices)
    assert values.dtype == vectors.dtype == dtype.to_complex()
    assert_solves(matrices, values, vectors, list(named))
    assert torch.equal(eigvals(matrices), values)
    assert torch.equal(matrices, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [71, 128])
def test_large_matrices(kernel, dtype, n):
    named = hard_matrices(n, dtype)
    names = ["random", "jordan", "cyclic", "random companion", "graded", "unbalanced", "huge", "tiny"]
    matrices = torch.stack([named[name] for name in names]).to(kernel)
    assert_solves(matrices, *eig(matrices), names)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_batches_agree_with_lapack(solver, dtype):
    for n, count in ((2, 1), (3, 37), (6, 19), (11, 17)):
        matrices = torch.randn(count, n, n, dtype=dtype)
        values, vectors = eig(matrices.to(solver))
        assert_solves(matrices, values, vectors)
        assert distance(values, torch.linalg.eigvals(matrices.cdouble())).max() < 1000 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_integer_matrices_all_converge(kernel, dtype):
    for n in (3, 4, 6):
        matrices = torch.randint(-1, 2, (3000, n, n)).to(kernel, dtype)
        assert residuals(matrices, *eig(matrices)).max() < 20


def test_a_result_does_not_depend_on_its_neighbours(kernel):
    matrices = torch.stack(list(hard_matrices(7, torch.float32).values())).to(kernel)
    together = eig(matrices)
    for index, matrix in enumerate(matrices):
        assert all(torch.equal(alone, batch[index]) for alone, batch in zip(eig(matrix), together, strict=True))


def test_known_eigenvalues(solver):
    cubic = torch.tensor([[6.0, -11, 6], [1, 0, 0], [0, 1, 0]], device=solver)
    assert distance(eigvals(cubic), [1, 2, 3]).max() < 2e-5
    assert distance(eigvals(torch.tensor([[0.0, -1], [1, 0]], device=solver)), [1j, -1j]).max() < 1e-6


def test_many_identities(kernel):
    values, vectors = eig(torch.eye(4, device=kernel).expand(4000, 4, 4))
    assert (values == 1).all() and (vectors == torch.eye(4, device=kernel)).all()


def test_a_permuted_triangle_has_exact_eigenvalues(kernel):
    triangle, order = torch.randn(9, 9).tril(), torch.randperm(9)
    assert distance(eigvals(triangle[order][:, order].to(kernel)), triangle.diagonal()).max() == 0


def test_small_eigenvalues_keep_their_digits(kernel):
    roots = torch.tensor([1e4, -1e2, 1, 1e-2, -1e-4])
    matrix = companion(roots.tolist()).float().to(kernel)
    for form in (matrix, matrix.mT, matrix.flip(0, 1), matrix.flip(0, 1).mT):
        assert (distance(eigvals(form), roots) / roots.abs()).max() < 1e-4
    assert distance(eigvals(torch.tensor([[1, 1e15], [1e-15, 1]], device=kernel)), [0, 2]).max() < 1e-6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_ends_of_the_range(kernel, dtype):
    limits, matrix = torch.finfo(dtype), torch.tensor([[1, 2, 0], [-3, 1, 1], [1, 0, 2]], dtype=dtype)
    expected = torch.linalg.eigvals(matrix)
    for scale in (limits.max / 4, limits.tiny):
        values, vectors = eig((matrix * scale).to(kernel))
        values = torch.view_as_complex(torch.view_as_real(values.cpu()) / torch.tensor(scale, dtype=dtype.to_real()))
        assert distance(values, expected).max() < 50 * limits.eps
        assert residuals(matrix, values, vectors) < 20


@pytest.mark.parametrize("shape", [(3, 3), (2, 1, 5, 3, 3), (0, 3, 3), (2, 0, 3, 3), (0, 0), (4, 0, 0)], ids=str)
def test_shapes(solver, shape):
    values, vectors, info = eig_ex(torch.randn(shape, device=solver))
    assert (values.shape, vectors.shape, info.shape) == (shape[:-1], shape, shape[:-2])
    assert info.dtype == torch.int32 and not info.any()


def test_views(solver):
    base = torch.randn(6, 9, 8, dtype=torch.complex64, device=solver)
    for view in (base[::2, 1::2, ::2], base[:, :8].mT, base[:, :8].contiguous().conj(), base.conj().imag[:, 1:]):
        assert_solves(view.resolve_conj().resolve_neg(), *eig(view))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_matrix(solver, dtype, poison):
    matrices = torch.randn(3, 7, 5, 5, dtype=dtype, device=solver)
    (matrices.imag if dtype.is_complex else matrices)[1, 4, 0, 3] = poison
    for function in (eig, eigvals, lambda a: eig_ex(a, check_errors=True)):
        with pytest.raises(torch.linalg.LinAlgError, match=r"matrix \[1, 4\] of the batch holds a NaN"):
            function(matrices)
    values, vectors, info = eig_ex(matrices)
    assert info.nonzero().tolist() == [[1, 4]] and info[1, 4] == 1
    assert values[1, 4].isnan().all() and vectors[1, 4].isnan().all()
    assert_solves(matrices[info == 0], values[info == 0], vectors[info == 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_iterations_are_bounded(kernel, dtype, monkeypatch):
    monkeypatch.setattr(problem, "MAX_SWEEPS", 1)
    monkeypatch.setattr(op._op, "run", Planned(op._plan))  # A plan holds the bound.
    matrices = torch.stack([torch.randn(8, 8).triu(), torch.eye(8).roll(1, 0)]).to(kernel, dtype)
    values, vectors, info = eig_ex(matrices)
    assert info.tolist() == [0, 2] and values[1].isnan().all()
    assert_solves(matrices[0], values[0], vectors[0])
    with pytest.raises(torch.linalg.LinAlgError, match=r"\[1\] of the batch did not converge"):
        eig(matrices)


def test_the_reference_flags_what_lapack_gives_up_on(monkeypatch):
    lapack = torch.linalg.eig

    def fussy(matrices):
        if (matrices == 7).any():
            raise torch.linalg.LinAlgError
        return lapack(matrices)

    monkeypatch.setattr(torch.linalg, "eig", fussy)
    matrices = torch.randn(5, 3, 3)
    matrices[3] = 7
    with sparsa.backend("reference"):
        values, vectors, info = eig_ex(matrices)
    assert info.tolist() == [0, 0, 0, 2, 0]
    assert_solves(matrices[info == 0], values[info == 0], vectors[info == 0])


def test_larger_matrices_go_to_pytorch(device):
    matrix = torch.randn(129, 129, device=device)
    assert_solves(matrix, *eig(matrix))
    with sparsa.backend(device.type), pytest.raises(ValueError, match="up to 128, got 129"):
        eig(matrix)


def test_bad_input():
    for shape in ((3,), (2, 3), (0, 3, 4)):
        with pytest.raises(ValueError, match="square"):
            eig(torch.ones(shape))
    for wrong in (torch.eye(2).half(), torch.eye(2).long(), [[1.0]], torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="eig needs"):
            eigvals(wrong)


def test_results_pickle_under_public_names():
    result = eig(torch.eye(2))
    assert b"_eig" not in pickle.dumps(type(result))
    assert torch.equal(pickle.loads(pickle.dumps(result)).eigenvectors, result.eigenvectors)
