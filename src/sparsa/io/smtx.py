"""The patterns of the Deep Learning Matrix Collection: `rows, columns, entries`, the row offsets, the columns."""

from typing import IO, Any

import numpy as np
import torch

from sparsa.io import values
from sparsa.io.claims import check_shape, parse_sizes
from sparsa.pattern import validate
from sparsa.pattern.pattern import rows_of
from sparsa.tensor import SparseTensor
from sparsa.tensor.interop import from_coordinates


def read(header: bytes, stream: IO[bytes], limit: int, dtype: torch.dtype | None) -> SparseTensor:
    rows, columns, count = parse_sizes(header.replace(b",", b" ").split(), ("rows", "columns", "entries"))
    check_shape((rows, columns), limit)
    text = stream.read()
    if others := text.translate(None, b"0123456789 \t\r\n"):
        raise ValueError(f"expected only digits and spaces after the first line, got {others[:20]!r}")
    numbers = torch.from_numpy(np.fromstring(text.strip(), dtype=np.int64, sep=" "))
    if len(numbers) != rows + 1 + count:
        raise ValueError(f"expected {rows + 1} row offsets and {count} columns, got {len(numbers)} numbers in all")
    offsets, indices = numbers.split([rows + 1, count])
    validate.check_structure(offsets, indices, validate.checked_shape((rows, columns), 1), 1)
    matrix = from_coordinates((rows_of(offsets, count), indices), torch.ones(count, device="cpu"), (rows, columns))
    return values.cast(matrix, dtype or matrix.dtype)


def write(stream: IO[bytes], matrix: Any) -> None:
    if (others := matrix.data[matrix.data != 1]).size:
        raise ValueError(
            f".smtx holds no values, so the value {others[0]} would be lost; write torch.ones_like(t) for the pattern"
        )
    stream.write(f"{matrix.shape[0]}, {matrix.shape[1]}, {matrix.nnz}\n".encode())
    for numbers in (matrix.indptr, matrix.indices):
        stream.write(" ".join(map(str, numbers.tolist())).encode() + b"\n")
