"""Matrix Market files. SciPy parses the numbers, once the text is in the one form that it reads reliably."""

import io
import math
import re
from typing import IO, Any

import numpy as np
import torch

from sparsa.io import values
from sparsa.io.claims import check_shape, parse_sizes
from sparsa.tensor import SparseTensor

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


def _listed_entries(body: bytes, layout: str, field: str, sizes: tuple[int, ...]) -> Any:
    """What the lines say, with no symmetry applied."""
    import scipy.io
    import scipy.sparse

    header = f"%%MatrixMarket matrix {layout} {field} general\n{' '.join(map(str, sizes))}\n"
    try:
        matrix = scipy.io.mmread(io.BytesIO(header.encode() + body))
    except (ValueError, OverflowError) as error:
        # SciPy counts the lines of the text above, not of the file.
        raise ValueError(re.sub(r"^Line (\d+)", lambda found: f"entry {int(found[1]) - 2}", str(error))) from None
    matrix = scipy.sparse.coo_array(matrix)
    infinite = np.isinf(matrix.data.real).sum() + np.isinf(matrix.data.imag).sum()
    if infinite and infinite > body.lower().count(b"inf"):
        number = next(word for word in body.lower().split() if b"inf" not in word and math.isinf(float(word)))
        raise ValueError(f"the value {number[:40].decode()} does not fit float64")
    return matrix


def _mirrored(rows: Any, columns: Any, data: Any, symmetry: str) -> tuple[Any, Any, Any]:
    """The entries of both triangles, from those of one."""
    images = {"symmetric": data, "skew-symmetric": -data, "hermitian": data.conj()}[symmetry]
    below, above, off = rows > columns, rows < columns, rows != columns
    if symmetry == "skew-symmetric" and data.dtype == np.int64 and (data == -(2**63)).any():
        raise ValueError(f"the value {2**63} does not fit int64")
    # The diagonal of a computed Hermitian matrix is real only up to rounding.
    is_wrong = abs(data.imag) > 1e-6 * abs(data.real) if symmetry == "hermitian" else data != 0
    if symmetry != "symmetric" and (wrong := ~off & is_wrong).any():
        at = rows[wrong][0] + 1
        raise ValueError(f"a {symmetry} matrix cannot have {data[wrong][0]} on its diagonal, at ({at}, {at})")
    if below.any() and above.any():
        keys = np.maximum(rows, columns).astype(np.int64) << 32 | np.minimum(rows, columns)
        if (twice := np.intersect1d(keys[below], keys[above])).size:
            i, j = (x + 1 for x in divmod(int(twice[0]), 2**32))
            raise ValueError(f"a {symmetry} file lists one triangle, but this has both ({i}, {j}) and ({j}, {i})")
    return np.r_[rows, columns[off]], np.r_[columns, rows[off]], np.r_[data, images[off]]


def read(banner: bytes, stream: IO[bytes], limit: int, dtype: torch.dtype | None) -> SparseTensor:
    import scipy.sparse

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
    if listed or count == 0:  # SciPy's array reader divides by the number of rows.
        entries = _listed_entries(body, "coordinate", field, (rows, columns, count))
        i, j = entries.row, entries.col
    else:
        entries = _listed_entries(body, "array", field, (count, 1))
        if symmetry == "general":
            j, i = np.divmod(entries.row, rows)
        else:
            j, i = (index[entries.row] for index in np.triu_indices(rows, int(symmetry == "skew-symmetric")))
    dtype = dtype or values.natural_dtype(entries.dtype)
    data = values.widened(entries.data, dtype)
    if symmetry != "general":
        i, j, data = _mirrored(i, j, data, symmetry)
    return values.cast(values.summed(scipy.sparse.coo_array((data, (i, j)), (rows, columns))), dtype)


def write(stream: IO[bytes], matrix: Any) -> None:
    import scipy.io

    # The shortest digits of a float32 would read back as a different float64.
    field = {"f": "real", "c": "complex"}.get(matrix.dtype.kind, "integer")
    matrix.data = values.widened(matrix.data, torch.int64) if matrix.dtype != bool else matrix.data.astype(np.int64)
    if matrix.nnz == 0:
        stream.write(
            f"%%MatrixMarket matrix coordinate {field} general\n{matrix.shape[0]} {matrix.shape[1]} 0\n".encode()
        )
        return
    # SciPy seeks in the stream that it is given, which gzip does not allow.
    text = io.BytesIO()
    scipy.io.mmwrite(text, matrix, field=field, symmetry="general")
    stream.write(text.getbuffer())
