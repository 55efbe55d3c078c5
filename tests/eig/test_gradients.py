import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from sparsa.kernels.eig import gradients
from sparsa.linalg import eig, eig_ex, eigvals
from tests.eig.matrices import DTYPES, assert_solves

WIDE = [torch.float64, torch.complex128]


def in_order(matrices):
    """The decomposition in an order that a small change of the input leaves alone."""
    values, vectors = eig(matrices)
    order = (values.real + 0.3 * values.imag).argsort(-1)
    return values.gather(-1, order), vectors.gather(-1, order[..., None, :].expand_as(vectors))


def phase_free_loss(values, vectors):
    return ((values * (1 + 2j)).sin().real * vectors.abs().pow(3).sum(-2)).sum()


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_gradcheck(kernel, dtype):
    matrices = torch.randn(2, 4, 4, dtype=dtype).to(kernel).requires_grad_()
    assert torch.autograd.gradcheck(in_order, matrices, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(in_order, matrices, fast_mode=True)
    assert torch.autograd.gradcheck(lambda a: eigvals(a).exp().sum(-1), matrices, check_forward_ad=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_equal_pytorchs(solver, dtype):
    matrices = torch.randn(5, 6, 6, dtype=dtype)
    wide = matrices.to(WIDE[dtype.is_complex]).requires_grad_()
    (expected,) = torch.autograd.grad(phase_free_loss(*torch.linalg.eig(wide)), wide)
    matrices = matrices.to(solver).requires_grad_()
    (actual,) = torch.autograd.grad(phase_free_loss(*eig(matrices)), matrices)
    assert actual.dtype == dtype
    assert (actual.cpu() - expected).abs().max() < 200 * torch.finfo(dtype).eps * expected.abs().max()


def test_the_largest_eigenvalue(solver):
    matrix = torch.tensor([[2.0, 1], [0, 3]], device=solver, requires_grad=True)
    eigvals(matrix).real.max().backward()
    torch.testing.assert_close(matrix.grad.cpu(), torch.tensor([[0.0, 0], [1, 1]]))


def top_pair(matrix):
    values, vectors = eig(matrix)
    top = values.real.argmax()
    return values[top], vectors[:, top]


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_a_repeated_eigenvalue_that_the_loss_ignores(kernel, dtype):
    basis = torch.randn(3, 3, dtype=dtype)
    diagonal = torch.diag(torch.tensor([4, 1, 1], dtype=dtype))
    for matrix in (diagonal, basis @ diagonal @ basis.inverse()):
        assert torch.autograd.gradcheck(top_pair, matrix.to(kernel).requires_grad_(), check_batched_grad=False)


def jordan_beside_five(size, value, dtype):
    block = value * torch.eye(size, dtype=dtype) + torch.eye(size, dtype=dtype).roll(1, 1).triu(1)
    return torch.block_diag(block, torch.tensor([[5]], dtype=dtype))


def spectral_radius(matrices):
    return eigvals(matrices).abs().amax(-1).sum()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "value"), [(2, 0), (3, 0), (3, 1), (7, -2)])
def test_the_spectral_radius_beside_a_jordan_block(solver, dtype, size, value):
    wide = WIDE[dtype.is_complex]
    eye = torch.eye(size + 1, dtype=wide)
    rotation = torch.linalg.qr(torch.randn_like(eye)).Q
    bases = torch.stack([eye, eye.flip(0), rotation, eye + torch.ones_like(eye).triu(1), eye])
    matrices = (bases @ jordan_beside_five(size, value, wide) @ bases.inverse()).to(solver, dtype).requires_grad_()
    expected = (bases[:, :, -1:] @ bases.inverse()[:, -1:]).mH
    expected[-1] = 0  # The loss leaves the last matrix out.
    (actual,) = torch.autograd.grad(eigvals(matrices)[:-1].abs().amax(-1).sum(), matrices)
    assert (actual.cpu() - expected).abs().max() < 100 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_a_simple_pair_beside_a_jordan_block(kernel, dtype):
    triangle = jordan_beside_five(3, 0, dtype)
    triangle[:3, 3] = torch.randn(3, dtype=dtype)
    basis = torch.linalg.qr(torch.randn_like(triangle)).Q
    for matrix in (triangle, triangle.mT, basis @ triangle @ basis.mH):
        matrix = matrix.to(kernel).clone().requires_grad_()
        assert torch.autograd.gradcheck(top_pair, matrix, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(top_pair, matrix, fast_mode=True)


def test_a_jordan_block_under_transforms(device):
    matrices = torch.stack([jordan_beside_five(3, 0, torch.float64), torch.arange(4.0).diag()]).to(device)
    expected = torch.tensor([0.0, 0, 0, 1]).diag().to(matrices).expand(2, 4, 4)
    per_matrix = torch.vmap(torch.func.grad(spectral_radius))
    for gradient in (per_matrix, torch.func.jacrev(spectral_radius)):
        torch.testing.assert_close(gradient(matrices), expected)
    compiled = torch.compile(spectral_radius, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(matrices.requires_grad_()), matrices)[0], expected)


def test_ordinary_matrices_need_no_extra_solves(device, monkeypatch):
    monkeypatch.delattr(gradients, "_solve_each")
    matrices = torch.randn(3, 4, 4, dtype=torch.float64, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(spectral_radius(matrices), matrices)
    for gradient in (torch.vmap(torch.func.grad(spectral_radius)), torch.func.jacfwd(spectral_radius)):
        torch.testing.assert_close(gradient(matrices), expected)


def test_a_defective_eigenvalue_has_no_gradient(kernel):
    matrix = jordan_beside_five(3, 0, torch.float32).to(kernel).requires_grad_()
    eigvals(matrix).real.min().backward()
    assert not matrix.grad.isfinite().all()


def test_a_failed_matrix_leaves_other_gradients_alone(solver):
    matrices = torch.randn(3, 4, 4, device=solver)
    matrices[1, 0, 0] = torch.nan
    values, _, info = eig_ex(matrices.requires_grad_())
    values[info == 0].real.sum().backward()
    torch.testing.assert_close(matrices.grad[::2].cpu(), torch.eye(4).expand(2, 4, 4), atol=1e-4, rtol=0)


def test_vmap_and_function_transforms(kernel):
    matrices = torch.randn(4, 3, 4, dtype=torch.float64, device=kernel)
    batch = matrices.movedim(1, 0).clone().requires_grad_()
    assert_solves(batch, *torch.vmap(eig, in_dims=1)(matrices))
    (expected,) = torch.autograd.grad(phase_free_loss(*eig(batch)), batch)
    torch.testing.assert_close(torch.vmap(torch.func.grad(lambda a: phase_free_loss(*eig(a))))(batch), expected)
    (through_vmap,) = torch.autograd.grad(torch.vmap(eigvals)(batch).real.sum(), batch)
    torch.testing.assert_close(through_vmap, torch.eye(4).to(batch).expand_as(batch))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(lambda a: eigvals(a).real.sum())(batch[0]), torch.eye(4).to(batch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_compiled(device, dtype):
    def loss(matrices):
        return phase_free_loss(*eig(matrices)) + eigvals(matrices).abs().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    matrices = torch.randn(5, 4, 4, dtype=dtype, device=device, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(matrices), matrices) for f in (compiled, loss)))
    with pytest.raises(torch.linalg.LinAlgError, match="NaN"):
        compiled(torch.full_like(matrices, torch.nan, requires_grad=True))


def test_opcheck(device):
    matrices = torch.randn(3, 4, 4, device=device, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for with_vectors in (True, False):
        torch.library.opcheck(torch.ops.sparsa.eig.default, (matrices, with_vectors, True, None, 0), test_utils=checks)


def test_function_transforms_inside_a_compiled_graph(device):
    def transformed(x):
        loss = lambda matrices: eigvals(matrices).abs().sum()  # noqa: E731
        return torch.vmap(loss)(x), torch.vmap(torch.func.grad(loss))(x), torch.func.jvp(loss, (x,), (x * x,))[1]

    matrices = torch.randn(2, 3, 3, dtype=torch.float64, device=device)
    compiled = torch.compile(transformed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(matrices), transformed(matrices))


def test_vmap_of_a_traced_graph_solves_one_batch(device):
    matrices = torch.randn(5, 3, 3, dtype=torch.float64, device=device, requires_grad=True)
    mapped = torch.vmap(make_fx(lambda matrix: eigvals(matrix).abs().sum())(matrices[0]))
    assert [node.target for node in make_fx(mapped)(matrices).graph.nodes].count(torch.ops.sparsa.eig.default) == 1
    results = mapped(matrices), torch.linalg.eigvals(matrices).abs().sum(-1)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), matrices)) for out in results))
