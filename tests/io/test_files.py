import gzip

import numpy as np
import pytest
import torch

import sparsa
from tests.tensor.examples import example

scipy_io = pytest.importorskip("scipy.io")
CLEAN = b"%%MatrixMarket matrix coordinate real symmetric\n% note\n3 3 3\n1 1 1.5\n3 2 -2e1\n3 2 1\n"
SMTX = b"2, 3, 3\n0 2 3\n0 2 1\n"


def _read(tmp_path, data, **options):
    (path := tmp_path / "matrix.file").write_bytes(data)
    return sparsa.io.read(path, **options)


@pytest.mark.parametrize(
    "alter",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
        bytes.upper,
        bytes.rstrip,
        gzip.compress,
    ],
)
def test_untidy_files_read_the_same(alter, tmp_path):
    assert _read(tmp_path, alter(CLEAN)).to_dense().tolist() == [[1.5, 0, 0], [0, 0, -19], [0, -19, 0]]
    assert _read(tmp_path, alter(SMTX)).to_dense().tolist() == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"hello", "hello"),
        (CLEAN.replace(b"real", b"unreal"), "unreal"),
        (CLEAN[:-6], "claims 3 entries, but there are 2"),
        (CLEAN.replace(b"1.5", b"1,5"), "entry 1"),
        (CLEAN.replace(b"3 2 1", b"4 2 1"), "entry 3"),
        (CLEAN.replace(b"3 3 3", b"999999999999 999999999999 3"), "limit"),
        pytest.param(gzip.compress(CLEAN)[:-12], "end", id="cut gzip"),
        (SMTX.replace(b"0 2 3", b"0 4 3"), "row_offsets"),
        (SMTX.replace(b"0 2 1", b"0 2 7"), "7"),
        (b"PK\x03\x04 no zip", "zip"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(data, cause, tmp_path):
    with pytest.raises(ValueError, match=f"matrix.file: .*{cause}"):
        _read(tmp_path, data)


def test_the_limit_is_adjustable(tmp_path):
    with pytest.raises(ValueError, match="limit of 2"):
        _read(tmp_path, CLEAN, max_rows=2)


@pytest.mark.parametrize("name", ["a.mtx", "a.mtx.gz", "a.npz"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128, torch.int64])
def test_round_trips(name, dtype, tmp_path):
    for density in (0.4, 0):
        s, dense, stored = example(dtype=dtype, density=density)
        sparsa.io.write(tmp_path / name, s)
        loaded = sparsa.io.read(tmp_path / name, dtype=dtype)
        assert torch.equal(loaded.to_dense(), dense) and torch.equal(loaded.pattern.to_dense(), stored)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    s, _, stored = example()
    sparsa.io.write(path := tmp_path / "a.smtx", torch.ones_like(s))
    with pytest.raises(ValueError, match="would be lost"):
        sparsa.io.write(path, s)
    assert torch.equal(sparsa.io.read(path).to_dense().bool(), stored) and len(list(tmp_path.iterdir())) == 1


def _by_scipy(path):
    import scipy.sparse

    if ".smtx" not in path.name:
        return scipy_io.mmread(path)
    data = path.read_bytes()
    header, offsets, columns = (gzip.decompress(data) if path.suffix == ".gz" else data).decode().splitlines()
    columns, offsets = np.array(columns.split(), int), np.array(offsets.split(), int)
    return scipy.sparse.csr_array((np.ones(len(columns)), columns, offsets), tuple(map(int, header.split(",")[:2])))


@pytest.mark.parametrize("folder", ["mtx", "matrix_market_format", "dlmc"])
def test_public_matrices_multiply_as_in_scipy(folder, data_dir, device):
    paths = sorted((data_dir / folder).iterdir())
    assert paths
    for path in paths:
        if path.name.endswith(("real_skew-symmetric.mtx", "complex_hermitian.mtx")):  # with 30 and 30+3j at (3, 3)
            with pytest.raises(ValueError, match="diagonal"):
                sparsa.io.read(path)
            continue
        s = sparsa.io.read(path)
        x = torch.randn(s.shape[1], 5, dtype=torch.promote_types(s.dtype, torch.float64))
        expected = torch.from_numpy(_by_scipy(path) @ x.numpy())
        for dtype, tolerance in ((x.dtype, 1e-13), (torch.complex64 if x.is_complex() else torch.float32, 2e-6)):
            found = s.to(device, dtype) @ x.to(device, dtype)
            torch.testing.assert_close(
                found.to(expected), expected, rtol=0, atol=tolerance * float(expected.abs().max())
            )
