"""Hard inputs, and the measures by which a decomposition is judged."""

import torch

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def companion(roots):
    coefficients = torch.ones(1, dtype=torch.float64)
    for root in roots:
        coefficients = torch.nn.functional.pad(coefficients, (0, 1)) - root * torch.nn.functional.pad(
            coefficients, (1, 0)
        )
    matrix = torch.diag(torch.ones(len(roots) - 1, dtype=torch.float64), -1)
    matrix[0] = -coefficients[1:]
    return matrix


def tridiagonal(n, above, below, dtype):
    """1 on the diagonal. If `above * below` is 1, the eigenvalues are those of `tridiagonal_spectrum`."""
    ones = torch.ones(n - 1, dtype=dtype)
    return torch.eye(n, dtype=dtype) + torch.diag(ones * above, 1) + torch.diag(ones * below, -1)


def tridiagonal_spectrum(n):
    return 1 + 2 * torch.cos(torch.arange(1, n + 1, dtype=torch.float64) * torch.pi / (n + 1))


def hard_matrices(n, dtype):
    """Named n x n matrices that stress one part of the solver each."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    eye, ramp = torch.eye(n, dtype=wide), torch.linspace(0, 1, n, dtype=torch.float64)
    shift = eye.roll(1, 1).triu(1)

    def random():
        return torch.randn(n, n, dtype=wide)

    rotation = torch.linalg.qr(random()).Q
    turns = torch.block_diag(*[torch.tensor([[0.5, -1], [1, 0.5]], dtype=wide)] * (n // 2 + 1))[:n, :n]
    grades, order = 10 ** (-12 * ramp), torch.randperm(n)
    matrices = {
        "random": random(),
        "zero": 0 * eye,
        "identity": eye,
        "ones": torch.ones_like(eye),
        "jordan": 2 * eye + shift,
        "lower jordan": 2 * eye + shift.T,
        "nilpotent": shift,
        "rotated jordan": rotation @ (eye + shift) @ rotation.mH,
        "rotated nilpotent": rotation @ shift @ rotation.mH,
        "rotated repeats": rotation @ torch.diag(torch.arange(n) % 2 + 1).to(wide) @ rotation.mH,
        "repeated pairs": rotation @ turns @ rotation.mH,
        "defective pairs": turns + shift @ shift,
        "cyclic": eye.roll(1, 0),
        "cyclic backwards": eye.roll(1, 1),
        "permutation": eye[torch.randperm(n)],
        "reversal": eye.flip(0),
        "skew": shift - shift.T,
        "symmetric": (lambda a: a + a.mH)(random()),
        "companion": companion(torch.linspace(-1, 1.5, n).tolist()),
        "random companion": torch.cat([random()[:1], shift.T[1:]]),
        "graded": grades[:, None] * random() * grades,
        "graded upwards": (grades[:, None] * random()).flip(0, 1),
        "unbalanced": grades[:, None] * random() / grades,
        "nearly triangular": random().triu() + 1e-30 * eye.roll(-1, 1).tril(-1),
        "mostly zeros": random() * (torch.rand(n, n) < 1.5 / n),
        "small integers": torch.randint(-1, 2, (n, n)),
        "steep chain": tridiagonal(n, 1e12, 1e-12, wide),
        "leaning chain": tridiagonal(n, 0.25, 4, wide),
        "steep triangle": (random() * (torch.rand(n, n) < 0.5)).triu(1) + 1e-20 * random() * eye,
        "shuffled blocks": (1e-7 * turns + random().triu(2))[order][:, order],
        "huge": 1e30 * random(),
        "tiny": 1e-30 * random(),
    }
    return {name: matrix.to(dtype) for name, matrix in matrices.items()}


def residuals(matrices, values, vectors):
    """`|A V - V diag(w)| / (|A| n eps)` in the 1-norm, for each matrix."""
    unit = matrices.shape[-1] * torch.finfo(matrices.dtype).eps
    a, w, v = (tensor.detach().to("cpu", torch.complex128) for tensor in (matrices, values, vectors))
    error, size = (x.abs().sum(-2).amax(-1) for x in (a @ v - v * w[..., None, :], a))
    return torch.where(error == 0, 0, error / size / unit)


def assert_solves(matrices, values, vectors, names=None):
    """The residual is under 20, or within 10x of LAPACK's; the vectors are normalised; pairs are exact conjugates."""
    matrices, values, vectors = (tensor.detach().cpu() for tensor in (matrices, values, vectors))
    n, eps = matrices.shape[-1], torch.finfo(matrices.dtype).eps
    matrices, values, vectors = matrices.reshape(-1, n, n), values.reshape(-1, n), vectors.reshape(-1, n, n)
    for index, residual in enumerate(residuals(matrices, values, vectors).tolist()):
        if not residual < 20:
            lapack = residuals(matrices[index], *torch.linalg.eig(matrices[index])).item()
            assert residual <= 10 * lapack, f"{names[index] if names else index}: {residual:.3g}, LAPACK {lapack:.3g}"
    assert ((torch.linalg.vector_norm(vectors.cdouble(), dim=-2) - 1).abs() < (n + 8) * eps).all()
    anchors = vectors.gather(-2, vectors.real.argmax(-2, keepdim=True))
    assert (anchors.imag.abs() <= 8 * eps).all() and (anchors.imag == 0).float().mean() > 0.5
    assert (vectors.abs() <= anchors.real * (1 + 8 * eps)).all()
    # A small residual would also come from one eigenpair given n times.
    trace, size = matrices.cdouble().diagonal(dim1=-2, dim2=-1).sum(-1), matrices.cdouble().abs().sum(-2).amax(-1)
    assert ((values.cdouble().sum(-1) - trace).abs() <= 20 * n * eps * size).all()
    if not matrices.is_complex():
        first, second = values.imag > 0, values.imag < 0
        assert torch.equal(first.roll(1, -1), second)
        assert torch.equal(values[first].conj(), values[second])
        assert torch.equal(vectors.mT[first].conj(), vectors.mT[second])
        assert not vectors.mT[values.imag == 0].imag.any()
