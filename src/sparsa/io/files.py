"""Choosing a file's format, and what the formats share: compression, error messages and atomic writes."""

import codecs
import contextlib
import gzip
import operator
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import torch

from sparsa.io import matrix_market, npz, smtx
from sparsa.tensor import SparseTensor

_WRITERS = {".mtx": matrix_market.write, ".npz": npz.write, ".smtx": smtx.write}
_BROKEN = (ValueError, TypeError, KeyError, OverflowError, EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile)
_LONGEST_HEADER = 1 << 16


def read(path: str | os.PathLike[str], *, dtype: torch.dtype | None = None, max_rows: int = 2**28) -> SparseTensor:
    """The matrix in a Matrix Market, `.npz` or `.smtx` file, gzipped or not, as a `SparseCSRTensor` on the CPU.

    The format is told from the contents. Values keep the file's precision unless `dtype` is given, and one that `dtype`
    cannot hold is a `ValueError`; floats may be rounded. A file that claims more than `max_rows` rows or columns is
    refused before anything is allocated.
    """
    name, limit = os.fspath(path), operator.index(max_rows)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    with open(name, "rb") as file:
        try:
            unzipped = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            return _parse(cast(IO[bytes], unzipped), limit, dtype)
        except _BROKEN as error:
            raise ValueError(f"cannot read {name}: {error}") from error


def _parse(stream: IO[bytes], limit: int, dtype: torch.dtype | None) -> SparseTensor:
    line = stream.readline(_LONGEST_HEADER).removeprefix(codecs.BOM_UTF8)
    if line.startswith(b"PK"):
        stream.seek(0)
        return npz.read(stream, limit, dtype)
    while line.isspace():
        line = stream.readline(_LONGEST_HEADER)
    if line.lstrip().startswith(b"%"):
        return matrix_market.read(line, stream, limit, dtype)
    if b"," in line and line.lstrip()[:1].isdigit():
        return smtx.read(line, stream, limit, dtype)
    if not line:
        raise ValueError("the file is empty")
    raise ValueError(f"it is no Matrix Market, .npz or .smtx file; it begins with {line[:40]!r}")


def write(path: str | os.PathLike[str], t: SparseTensor) -> None:
    """Writes a sparse matrix's stored entries in the format that `path` names: `.mtx`, `.smtx` (also `.gz`) or `.npz`.

    The file appears whole or not at all.
    """
    name = Path(path).name.lower()
    writer = _WRITERS.get(os.path.splitext(name.removesuffix(".gz"))[1])
    if writer is None or name.endswith(".npz.gz"):
        raise ValueError(f"cannot write {os.fspath(path)}: the name must end in .mtx, .mtx.gz, .smtx, .smtx.gz or .npz")
    if not isinstance(t, SparseTensor):
        raise TypeError(f"write takes a sparse tensor, got {type(t).__name__}")
    if t.dim() != 2:
        raise ValueError(f"these formats hold one matrix, got shape {tuple(t.shape)}; use torch.save")
    matrix = t.to_scipy()
    with replacing(path) as file:
        if name.endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as zipped:
                writer(cast(IO[bytes], zipped), matrix)
        else:
            writer(file, matrix)


@contextlib.contextmanager
def replacing(name: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes this name once it is complete."""
    path = Path(os.path.realpath(name))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    draft = path.with_name(f".sparsa-{uuid.uuid4().hex}")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
