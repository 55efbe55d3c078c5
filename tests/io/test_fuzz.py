"""Damaged copies of each format, loaded under a cap on memory and time. `SPARSA_FUZZ_CASES` makes the run longer."""

import gzip
import io
import os
import random
import re
import resource
import signal
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

import sparsa
from sparsa.nn import pattern_format
from sparsa.runtime.tuning import choices
from tests.support.offline import run_uninterpreted

FIXTURES = Path(__file__).parents[1] / "fixtures"
_NUMBERS = [b"0", b"-1", b"2147483648", b"99999999999999999999", b"268435457", b"1e999", b"nan", b""]


def _damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, numbers = rng.randrange(len(data) + 1), [found.span() for found in re.finditer(rb"\d+", data[:2000])]
        kind = rng.randrange(6)
        if kind < 3:
            data[at : at + 1] = [rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])]
        elif kind == 3 and numbers:
            data[slice(*rng.choice(numbers))] = rng.choice(_NUMBERS)
        else:
            data[at : at + rng.randrange(20)] = data[rng.randrange(len(data) + 1) :][: rng.randrange(20)]
    return bytes(data)


def _damaged_member(data, rng):
    """A zip with sound checksums, so that the damage reaches the code behind it."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(result, "w") as target:
        victim = rng.choice(source.namelist() + [name for name in source.namelist() if name.endswith(".pkl")] * 5)
        for name in source.namelist():
            target.writestr(name, _damaged(source.read(name), rng) if name == victim else source.read(name))
    return result.getvalue()


def _use(loaded):
    """What loads must be safe to hand to the kernels."""
    for x in loaded.values() if isinstance(loaded, dict) else [loaded]:
        if isinstance(x, sparsa.Mask | sparsa.Pattern) and 0 < x.shape.numel() < 10**6 and len(x.shape) <= 4:
            q, k = (torch.ones(*(1, 1, *x.shape[:-2])[-2:], size, 4) for size in x.shape[-2:])
            assert sparsa.attention(q, k, k, x).le(1.001).all()
        elif isinstance(x, sparsa.SparseTensor) and x.shape.numel() < 10**6 and x.is_floating_point():
            assert (x @ torch.ones(x.shape[-1], 2, dtype=x.dtype)).shape == (*x.shape[:-1], 2)


def _formats(path):
    matrix = sparsa.SparseCSRTensor.from_dense(torch.ones(6, 5).tril())
    for suffix in (".smtx", ".mtx", ".npz"):
        sparsa.io.write(sound := path.with_suffix(suffix), matrix)
        yield suffix, sound.read_bytes(), sparsa.io.read, ValueError
    yield "gzip", gzip.compress(path.with_suffix(".smtx").read_bytes()), sparsa.io.read, ValueError
    yield (
        "tuning",
        (FIXTURES / "tuning_v1.json").read_bytes(),
        lambda path: choices.decode(path.read_bytes()),
        ValueError,
    )
    yield "export", (FIXTURES / "export_v1.sparsa").read_bytes(), sparsa.load_exported, ValueError
    layer = pattern_format.encode(sparsa.Pattern._from_dense(torch.ones(9, 7).tril().bool(), 4)).numpy().tobytes()
    yield (
        "layer",
        layer,
        lambda path: pattern_format.decode(
            torch.from_file(str(path), size=path.stat().st_size // 4, dtype=torch.int32)
        ),
        ValueError,
    )
    # PyTorch's unpickler, which runs first, has errors of every kind.
    for name in ("tensors_v1.pt", "masks_v1.pt"):
        yield name, (FIXTURES / name).read_bytes(), lambda path: torch.load(path, weights_only=True), Exception


def fuzz(cases):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path, formats = Path(folder, "case"), list(_formats(Path(folder, "sound")))
        for _, data, load, _ in formats:
            path.write_bytes(data)
            _use(load(path))
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31, resource.RLIM_INFINITY))
        for name, data, load, expected in formats:
            refused = 0
            for seed in range(cases):
                rng = random.Random(seed)
                path.write_bytes((_damaged_member if data[:2] == b"PK" and seed % 4 else _damaged)(data, rng))
                print(name, seed, flush=True)
                signal.alarm(30)
                try:
                    loaded = load(path)
                except expected as error:
                    assert not isinstance(error, MemoryError) and "allocate" not in str(error), error
                    refused += 1
                else:
                    _use(loaded)
            assert refused > cases // 10


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's memory limits")
def test_damaged_files_are_refused_or_safe_to_use():
    pytest.importorskip("scipy")
    run_uninterpreted(fuzz, int(os.environ.get("SPARSA_FUZZ_CASES", "100")))
