"""The files of `scipy.sparse.save_npz`."""

import math
import tokenize
import zipfile
from typing import IO, Any

import numpy as np
import torch

from sparsa.io import values
from sparsa.io.claims import check_shape
from sparsa.tensor import SparseTensor

_INDICES = {"coo": ("row", "col"), "dia": ("offsets",), **dict.fromkeys(("csr", "csc", "bsr"), ("indices", "indptr"))}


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


def _arrays(stream: IO[bytes], limit: int) -> dict[str, Any]:
    try:
        with np.load(stream) as file:
            if not {"format", "shape"} <= set(file):
                raise ValueError(f"it holds {file.zip.namelist()}, which is no matrix from scipy.sparse.save_npz")
            _check_members(file.zip)
            check_shape(file["shape"].tolist(), limit)
            return dict(file)
    except (SyntaxError, tokenize.TokenError, OSError, RuntimeError, AttributeError, IndexError) as error:
        raise ValueError(f"it is a damaged zip of arrays ({type(error).__name__}: {error})") from None


def _checked_index(name: str, index: Any) -> Any:
    """SciPy casts indices without looking, so 1.5 and 2**32 + 1 could both become 1."""
    if index.size and index.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got {index.dtype}")
    if index.size and not -(2**31) <= int(index.min()) <= int(index.max()) < 2**31:
        raise ValueError(f"{name} must fit int32, got numbers from {index.min()} to {index.max()}")
    return index.astype(np.int32)


def read(stream: IO[bytes], limit: int, dtype: torch.dtype | None) -> SparseTensor:
    import scipy.sparse

    arrays = _arrays(stream, limit)
    shape = tuple(arrays["shape"].tolist())
    if (layout := arrays["format"].astype(str).item()) not in _INDICES:
        raise ValueError(f"its format must be one of {', '.join(_INDICES)}, got {layout!r}")
    if "coords" in arrays:
        arrays["row"], arrays["col"] = arrays["coords"]
    indices = tuple(_checked_index(name, arrays[name]) for name in _INDICES[layout])
    natural = values.natural_dtype(arrays["data"].dtype)
    data = values.widened(arrays["data"], dtype or natural)
    matrix = getattr(scipy.sparse, f"{layout}_array")((data, indices) if layout == "coo" else (data, *indices), shape)
    return values.cast(values.summed(matrix), dtype or natural)


def write(stream: IO[bytes], matrix: Any) -> None:
    import scipy.sparse

    scipy.sparse.save_npz(stream, matrix)
