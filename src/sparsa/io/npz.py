"""The files of `scipy.sparse.save_npz`."""

import math
import tokenize
import zipfile
from typing import IO, Any

import numpy as np

from sparsa.io.claims import check_shape
from sparsa.tensor import SparseTensor, from_scipy


def _check_members(archive: zipfile.ZipFile) -> None:
    """NumPy allocates what an array's header claims before it reads the data."""
    for member in archive.infolist():
        with archive.open(member) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
                file
            )
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims shape {shape} but holds only {member.file_size} bytes")


def read(stream: IO[bytes], limit: int) -> SparseTensor:
    try:
        return _read(stream, limit)
    except (SyntaxError, tokenize.TokenError, OSError, RuntimeError, AttributeError, IndexError) as error:
        raise ValueError(f"it is a damaged zip of arrays ({type(error).__name__}: {error})") from None


def _read(stream: IO[bytes], limit: int) -> SparseTensor:
    import scipy.sparse

    with zipfile.ZipFile(stream) as archive:
        if not {"format.npy", "shape.npy"} <= set(archive.namelist()):
            raise ValueError(f"it holds {archive.namelist()}, which is no matrix from scipy.sparse.save_npz")
        _check_members(archive)
        with archive.open("shape.npy") as file:
            check_shape(np.lib.format.read_array(file).tolist(), limit)
    stream.seek(0)
    return from_scipy(scipy.sparse.load_npz(stream))


def write(stream: IO[bytes], matrix: Any) -> None:
    import scipy.sparse

    scipy.sparse.save_npz(stream, matrix)
