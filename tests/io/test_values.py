"""A file's values arrive as they are, or rounded if they are floats, or not at all."""

import numpy as np
import pytest
import torch

import sparsa

scipy_io, sparse = pytest.importorskip("scipy.io"), pytest.importorskip("scipy.sparse")
DENSE = np.array([[1, 0, 2, 0], [0, 3, 0, 100]])


@pytest.fixture
def mtx(tmp_path):
    def read(kind, *entries, dtype=None):
        sizes = "2 2" if kind.startswith("array") else f"2 2 {len(entries)}"
        (path := tmp_path / "a.mtx").write_text("\n".join([f"%%MatrixMarket matrix {kind}", sizes, *entries]))
        return sparsa.io.read(path, dtype=dtype).to_dense().tolist()

    return read


@pytest.fixture
def npz(tmp_path):
    def read(data, dtype=None, **arrays):
        indices = {"row": [0] * len(data), "col": [0] * len(data)}
        np.savez(path := tmp_path / "a.npz", **{"format": b"coo", "shape": (2, 2), "data": data, **indices, **arrays})
        return sparsa.io.read(path, dtype=dtype).to_dense().tolist()

    return read


@pytest.mark.parametrize(
    ("kind", "entries", "cause"),
    [
        ("coordinate real symmetric", ["2 1 5", "1 2 5"], r"both \(2, 1\) and \(1, 2\)"),
        ("coordinate pattern symmetric", ["1 2", "2 1"], "both"),
        ("coordinate integer skew-symmetric", ["2 1 5", "1 2 -5"], "both"),
        ("coordinate complex hermitian", ["2 1 5 1", "1 2 5 -1"], "both"),
        ("coordinate real skew-symmetric", ["2 2 5"], r"5.0 on its diagonal, at \(2, 2\)"),
        ("coordinate complex hermitian", ["1 1 5 1"], "diagonal"),
        ("array complex hermitian", ["1 0", "2 3", "4 5"], "diagonal"),
        ("coordinate real general", ["1 1 inf", "1 2 -1e999"], "-1e999 does not fit"),
        ("array complex symmetric", ["1 1e999", "0 0", "0 0"], "1e999 does not fit"),
        ("coordinate integer general", [f"1 1 {2**63}"], "range"),
        ("coordinate integer general", [f"1 1 {2**62}"] * 2, "does not fit"),
        ("coordinate integer skew-symmetric", [f"2 1 {-(2**63)}"], "does not fit"),
        ("coordinate unsigned-integer general", [f"1 1 {2**63}"], "does not fit"),
        ("coordinate unsigned-integer general", ["1 1 -1"], "entry 1"),
    ],
)
def test_a_file_that_contradicts_its_header_is_refused(kind, entries, cause, mtx):
    with pytest.raises(ValueError, match=cause):
        mtx(kind, *entries)


@pytest.mark.parametrize(
    ("kind", "entries", "expected"),
    [
        ("coordinate real symmetric", ["1 2 5", "1 1 inf"], [[np.inf, 5], [5, 0]]),
        ("coordinate unsigned-integer skew-symmetric", ["2 1 5", "1 1 0"], [[0, -5], [5, 0]]),
        ("coordinate complex hermitian", ["1 2 5 1", "2 2 3 1e-16"], [[0, 5 + 1j], [5 - 1j, 3 + 1e-16j]]),
        ("coordinate integer general", [f"1 1 {2**63 - 1}", "1 1 -2"], [[2**63 - 3, 0], [0, 0]]),
        ("array integer skew-symmetric", ["7"], [[0, -7], [7, 0]]),
    ],
)
def test_either_triangle_is_mirrored(kind, entries, expected, mtx):
    assert mtx(kind, *entries) == expected


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("form", [np.asarray, sparse.coo_array])
def test_every_symmetry_reads_as_scipy_wrote_it(symmetry, form, tmp_path):
    x = (torch.randn(5, 5, dtype=torch.complex128) * (torch.rand(5, 5) < 0.5)).numpy()
    x = {"general": x[:3], "symmetric": x + x.T, "skew-symmetric": x - x.T, "hermitian": x + x.conj().T}[symmetry]
    scipy_io.mmwrite(path := tmp_path / "a.mtx", form(x), symmetry=symmetry, precision=17)
    assert np.array_equal(sparsa.io.read(path).to_dense().numpy(), x)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, torch.uint8),
        (1e6, torch.uint8),
        (-1, torch.uint8),
        (-1, torch.uint64),
        (128, torch.int8),
        (2.0**31, torch.int32),
        (2.0**63, torch.int64),
        (np.nan, torch.int64),
        (1e6, torch.float16),
        (10**6, torch.float16),
        (1e39, torch.bfloat16),
        (1e39, torch.complex64),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(value, dtype, mtx, npz):
    with pytest.raises(ValueError, match=f"does not fit {dtype}"):
        mtx(f"coordinate {'integer' if isinstance(value, int) else 'real'} general", f"1 1 {value}", dtype=dtype)
    with pytest.raises(ValueError, match=f"does not fit {dtype}"):
        npz([value], dtype)


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        ([255.0], torch.uint8, 255),
        ([2**63 - 1], torch.int64, 2**63 - 1),
        ([2049.0], torch.float16, 2048),
        ([np.inf], torch.float16, np.inf),
        ([0.5], torch.bool, True),
        ([True], torch.int8, 1),
        (np.uint8([200, 100]), torch.int16, 300),
        (np.uint64([2**63]), torch.float32, 2.0**63),
        (np.float16([1.5]), None, 1.5),
        (np.array([1.5], ">f4"), None, 1.5),
    ],
)
def test_a_value_that_fits_is_read(data, dtype, expected, npz):
    assert npz(data, dtype)[0][0] == expected


def test_sums_of_repeated_entries_do_not_wrap(npz):
    with pytest.raises(ValueError, match=r"300 does not fit torch\.uint8"):
        npz(np.uint8([200, 100]))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_every_dtype_that_scipy_saves_is_read(layout, tmp_path):
    for code, read_as in zip("?bBhiqfdFDHIQgG", "?bBhiqfdFDiqqdD", strict=True):
        sparse.save_npz(path := tmp_path / "a.npz", sparse.coo_array(DENSE.astype(code)).asformat(layout))
        found = sparsa.io.read(path).to_dense().numpy()
        assert found.dtype == read_as and np.array_equal(found, DENSE.astype(code))


def test_indices_are_any_integers_and_never_wrap(npz):
    for code in ("u1", "i2", "u4", "u8", ">i8"):
        assert npz([5], row=np.array([1], code), col=np.array([0], code)) == [[0, 0], [5, 0]]
    with pytest.raises(ValueError, match="row must hold integers"):
        npz([5], row=[0.5])
    with pytest.raises(ValueError, match="offsets must fit int32"):
        npz([[5, 6]], format="dia", offsets=[2**32 + 1])


def test_writing_wraps_no_value(tmp_path):
    s = sparsa.from_scipy(sparse.csr_array([[2.0**63]])).to(torch.uint64)
    with pytest.raises(ValueError, match=f"{2**63} does not fit"):
        sparsa.io.write(tmp_path / "a.mtx", s)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.mtx", "a.npz"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.complex64])
def test_narrow_dtypes_come_back(name, dtype, tmp_path):
    dense = torch.tensor(DENSE * 1.1).to(dtype)
    sparsa.io.write(tmp_path / name, sparsa.SparseCSRTensor.from_dense(dense))
    assert torch.equal(sparsa.io.read(tmp_path / name, dtype=dtype).to_dense(), dense)
