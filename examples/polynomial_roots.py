"""Finds the roots of 100,000 polynomials as eigenvalues, and differentiates them with respect to the coefficients."""

import argparse
import time

import torch
from torch import Tensor

import sparsa


def roots(coefficients: Tensor) -> Tensor:
    """The roots of `x^n + c[0] x^(n-1) + ... + c[n-1]`, for `coefficients` `(count, n)`."""
    count, n = coefficients.shape
    shift = torch.eye(n - 1, n, dtype=coefficients.dtype, device=coefficients.device).expand(count, -1, -1)
    return sparsa.linalg.eigvals(torch.cat([-coefficients[:, None], shift], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--degree", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    coefficients = torch.randn(options.count, options.degree, dtype=torch.float64, device=options.device)
    roots(coefficients)  # builds the kernel
    start = time.perf_counter()
    roots(coefficients)
    print(f"{options.count} polynomials of degree {options.degree}: {(time.perf_counter() - start) * 1e3:.1f} ms")

    found = roots(coefficients.requires_grad_())
    (gradient,) = torch.autograd.grad(found.abs().square().sum(), coefficients)

    # A root r moves by -r^(n-1-k) / p'(r) for each unit of c[k].
    with torch.no_grad():
        value, slope = torch.ones_like(found), torch.zeros_like(found)
        for coefficient in coefficients.T:
            value, slope = value * found + coefficient[:, None], slope * found + value
        moves = -torch.linalg.vander(found).flip(-1) / slope[..., None]
        expected = 2 * (found.conj()[..., None] * moves).real.sum(1)
    print(f"largest Newton correction to a root: {(value / slope).abs().max():.1e}")
    print(
        f"largest relative error of a gradient: {((gradient - expected).norm(dim=1) / expected.norm(dim=1)).max():.1e}"
    )


if __name__ == "__main__":
    main()
