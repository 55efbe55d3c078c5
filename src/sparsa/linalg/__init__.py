"""Linear algebra on large batches of small matrices."""

from sparsa.linalg._eig import EigExResult, EigResult, eig, eig_ex, eigvals

__all__ = ["EigExResult", "EigResult", "eig", "eig_ex", "eigvals"]
