"""Matrix Market files. SciPy parses the numbers, once the text is in the one form that it reads reliably."""

import io
import re
from typing import IO, Any

import numpy as np
import torch

from sparsa.io.claims import check_shape, parse_sizes
from sparsa.tensor import SparseCSRTensor, SparseTensor, from_scipy

_INTEGER = rb"[-+]?\d++"
_REAL = rb"[-+]?(?:(?:\d++\.?+\d*+|\.\d++)(?:[eEdD][-+]?\d++)?+|(?i:inf(?:inity)?|nan))"
_FIELDS = {
    "real": [_REAL],
    "double": [_REAL],
    "complex": [_REAL, _REAL],
    "integer": [_INTEGER],
    "unsigned-integer": [_INTEGER],
    "pattern": [],
}
_BANNER = (
    ("%%matrixmarket", "%matrixmarket"),
    ("matrix",),
    ("coordinate", "array"),
    tuple(_FIELDS),
    ("general", "symmetric", "skew-symmetric", "hermitian"),
)
_NOT_AN_ENTRY = re.compile(rb"^[ \t]*(?:%.*)?\n", re.MULTILINE)


def _parse_banner(line: bytes) -> list[str]:
    words = line.decode(errors="replace").lower().split()
    if len(words) != len(_BANNER):
        raise ValueError(f"expected '%%MatrixMarket matrix <format> <field> <symmetry>', got {line.strip()[:80]!r}")
    for word, choices in zip(words, _BANNER, strict=True):
        if word not in choices:
            raise ValueError(f"the header has {word!r} in place of {' or '.join(choices)}")
    if words[2:4] == ["array", "pattern"]:
        raise ValueError("an array cannot have the field 'pattern'")
    return words[2:]


def _entry_lines(text: bytes, numbers: list[bytes], count: int) -> bytes:
    """One checked entry on each line. SciPy ignores whatever follows a number, and so would read `1,5` as 1."""
    text = _NOT_AN_ENTRY.sub(b"", text.replace(b"\r", b"\n") + b"\n")
    entry = rb"[ \t]*+" + rb"[ \t]++".join(numbers) + rb"[ \t]*+\n"
    good = re.compile(rb"(?:%b)*+" % entry).match(text)
    if good is not None and good.end() < len(text):
        at, line = text.count(b"\n", 0, good.end()) + 1, text[good.end() : good.end() + 80].partition(b"\n")[0]
        raise ValueError(f"entry {at} should be {len(numbers)} numbers of the header's kind, got {line!r}")
    if (found := text.count(b"\n")) != count:
        raise ValueError(f"the header claims {count} entries, but there are {found}")
    return text.translate(bytes.maketrans(b"dD", b"ee"), b"+")


def read(banner: bytes, stream: IO[bytes], limit: int) -> SparseTensor:
    import scipy.io

    layout, field, symmetry = _parse_banner(banner)
    line = next((line for line in stream if line.strip() and not line.lstrip().startswith(b"%")), b"")
    listed = layout == "coordinate"
    rows, columns, *claimed = parse_sizes(line.split(), ("rows", "columns", "entries")[: 2 + listed])
    check_shape((rows, columns), limit)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"a {symmetry} matrix must be square, got {rows} x {columns}")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    count = claimed[0] if listed else rows * columns if symmetry == "general" else triangle
    body = _entry_lines(stream.read(), [_INTEGER] * 2 * listed + _FIELDS[field], count)
    if not listed and count == 0:
        layout, claimed = "coordinate", [0]  # SciPy's array reader divides by the number of rows.
    sizes = " ".join(map(str, (rows, columns, *claimed)))
    text = f"%%MatrixMarket matrix {layout} {field} {symmetry}\n{sizes}\n".encode() + body
    try:
        matrix = scipy.io.mmread(io.BytesIO(text))
    except (ValueError, OverflowError) as error:
        # SciPy counts the lines of the text above, not of the file.
        raise ValueError(re.sub(r"^Line (\d+)", lambda found: f"entry {int(found[1]) - 2}", str(error))) from None
    if matrix.dtype == np.uint64:
        if matrix.size and matrix.max() >= 2**63:
            raise ValueError(f"the value {matrix.max()} does not fit int64")
        matrix = matrix.astype(np.int64)
    return SparseCSRTensor.from_dense(torch.tensor(matrix)) if isinstance(matrix, np.ndarray) else from_scipy(matrix)


def write(stream: IO[bytes], matrix: Any) -> None:
    import scipy.io

    # The shortest digits of a float32 would read back as a different float64.
    field, dtype = {"f": ("real", np.float64), "c": ("complex", np.complex128)}.get(
        matrix.dtype.kind, ("integer", np.int64)
    )
    if matrix.nnz == 0:
        stream.write(
            f"%%MatrixMarket matrix coordinate {field} general\n{matrix.shape[0]} {matrix.shape[1]} 0\n".encode()
        )
        return
    # SciPy seeks in the stream that it is given, which gzip does not allow.
    text = io.BytesIO()
    scipy.io.mmwrite(text, matrix.astype(dtype), field=field, symmetry="general")
    stream.write(text.getbuffer())
