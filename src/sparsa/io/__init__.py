"""Reading and writing sparse matrices: Matrix Market, SciPy's `.npz` and DLMC's `.smtx`."""

from sparsa.io.files import read, write

__all__ = ["read", "write"]
