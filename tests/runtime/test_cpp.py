import ctypes
import functools
import multiprocessing
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch

import sparsa
from sparsa.runtime.build import cpp
from sparsa.runtime.build.sources import BuildError
from tests.support.offline import run_uninterpreted

KERNEL = """
#include <stdint.h>
#include "outer.h"
struct Pair { int64_t first, second; };
extern "C" int answer() { return ANSWER + EXTRA; }
extern "C" void fill(double* out, const void* nothing, int64_t big, double real, int64_t flag, const Pair* pair) {
  out[0] = nothing == nullptr, out[1] = big, out[2] = real, out[3] = flag, out[4] = pair->second;
}
"""

# Forking a process that has threads is the very case under test.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def restart(tmp_path, monkeypatch):
    """Gives the test an empty cache, and a function that forgets what this process has found and loaded."""

    def forget():
        for name in ("toolchain", "_load_once"):
            monkeypatch.setattr(cpp, name, functools.cache(getattr(cpp, name).__wrapped__))

    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    return forget


@pytest.fixture
def source(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"\n#ifndef EXTRA\n#define EXTRA 0\n#endif\n')
    (tmp_path / "inner.h").write_text("#define ANSWER 42\n")
    (tmp_path / "kernel.cpp").write_text(KERNEL)
    return tmp_path / "kernel.cpp"


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def exit_codes(work, count):
    workers = [multiprocessing.get_context("fork").Process(target=lambda: sys.exit(work())) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
        worker.kill()
    return [worker.exitcode for worker in workers]


def test_arguments_reach_the_kernel(source):
    library = cpp.load_library(source)
    out = torch.zeros(5, dtype=torch.float64)
    library.call("fill", out, None, 2**40, 0.1, True, (ctypes.c_int64 * 2)(6, 7))
    assert out.tolist() == [1, 2**40, 0.1, 1, 7]
    with pytest.raises(ValueError, match="meta"):
        library.call("answer", out.to("meta"))
    with pytest.raises(TypeError, match="str"):
        library.call("answer", "text")


def test_a_later_process_compiles_nothing(source, restart, monkeypatch):
    assert cpp.load_library(source) is cpp.load_library(source)
    restart()
    monkeypatch.setattr(cpp, "_compile", lambda *args: pytest.fail("compiled again"))
    assert cpp.load_library(source).call("answer") == 42


def test_headers_defines_and_flags_are_in_the_key(source, restart, monkeypatch):
    assert cpp.load_library(source).call("answer") == 42
    assert cpp.load_library(source, {"EXTRA": True}).call("answer") == 43
    source.with_name("inner.h").write_text("#define ANSWER 7\n")
    restart()
    assert cpp.load_library(source).call("answer") == 7
    monkeypatch.setenv("SPARSA_CXXFLAGS", "-DEXTRA=2")
    restart()
    assert cpp.load_library(source).call("answer") == 9


def test_a_chosen_target_replaces_native(monkeypatch):
    monkeypatch.setenv("SPARSA_CXXFLAGS", "-march=x86-64-v3")
    for flags in cpp._flag_choices():
        assert [flag for flag in flags if flag.startswith(("-march", "-mcpu"))] == ["-march=x86-64-v3"]


def test_eight_processes_share_one_empty_directory(source, tmp_path):
    assert exit_codes(lambda: cpp.load_library(source).call("answer"), 8) == [42] * 8
    assert len(list(tmp_path.glob("cache/v1/cpp/*"))) == 2  # The kernel and the trial, and no drafts.


def test_truncation_harms_neither_a_loaded_kernel_nor_the_next_load(source, restart, tmp_path):
    loaded = cpp.load_library(source)
    for entry in tmp_path.glob("cache/v1/cpp/*"):
        entry.write_bytes(entry.read_bytes()[:5000])
    assert loaded.call("answer") == 42
    restart()
    assert cpp.load_library(source).call("answer") == 42


def test_kernels_run_without_a_usable_cache(source, monkeypatch):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(source / "below a file"))
    assert cpp.load_library(source).call("answer") == 42


def test_a_failed_build_gives_the_message_both_times(source, restart):
    source.write_text("#error the reason")
    for _ in range(2):
        with pytest.raises(BuildError, match="the reason"):
            cpp.load_library(source)
        restart()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_no_compiler_is_one_warning(source, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not cpp.compiler_available()
        assert not cpp.compiler_available()
        with pytest.raises(BuildError, match="no working C"):
            cpp.load_library(source)
    assert len(caught) == 1
    assert compiler in str(caught[0].message)


def _wrapper(folder, script):
    (folder / "compiler").write_text(f"{script}\n")
    return f"sh {folder / 'compiler'}"


def test_a_compiler_without_the_vector_builtins_is_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", _wrapper(tmp_path, 'exec c++ -D__builtin_convertvector=unknown_builtin "$@"'))
    with pytest.warns(RuntimeWarning, match="unknown_builtin"):
        assert not cpp.compiler_available()


def _use_every_kernel():
    torch.manual_seed(0)
    x = torch.randn(30, 30, requires_grad=True)
    kept = (torch.rand(4, 4) < 0.5).fill_diagonal_(True)
    pattern = sparsa.Pattern.from_layout(kept, 8, (30, 30))
    kept, index = pattern.to_dense(), torch.randint(30, (30, 30))

    def results(s, dense, scores, attention, index):
        eigenvalues = (sparsa.linalg if scores is s else torch.linalg).eigvals(dense[:4, :4])
        found = (
            s @ dense,
            s @ s,
            scores.softmax(-1),
            s.sum(-1),
            s.gather(1, index).to_dense() * kept,
            eigenvalues.abs().amax(),
        )
        found = [y.to_dense() for y in (*found, attention(*[dense[None, None]] * 3, kept))]
        return *found, *torch.autograd.grad(sum(y.square().mean() for y in found), x)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = results(s := pattern.sample(x), x, s, sparsa.attention, pattern.sample(index))
        assert [str(w.message).count("no kernels") for w in caught if w.category is RuntimeWarning] == [1]
    wide, attention = x.double(), torch.nn.functional.scaled_dot_product_attention
    expected = results(wide * kept, wide, wide.masked_fill(~kept, -torch.inf), attention, index)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    with sparsa.backend("cpu"), pytest.raises(BuildError, match="no kernels"):
        s @ x


def test_kernels_that_do_not_build_are_one_warning(tmp_path, monkeypatch):
    script = f'case "$*" in *kernels/*.cpp*) echo "$*" >> {tmp_path}/log; echo no kernels >&2; exit 1;; esac'
    monkeypatch.setenv("CXX", _wrapper(tmp_path, f'{script}\nexec c++ "$@"'))
    run_uninterpreted(_use_every_kernel)
    builds = [line.partition(" -o ")[0] for line in (tmp_path / "log").read_text().splitlines()]
    assert len(builds) == len(set(builds))
    assert {line.split("kernels/")[-1].split("/")[0] for line in builds} >= {
        "attention", "eig", "indexed", "matmul", "moves", "paired", "lines", "sampled"
    }  # fmt: skip


def test_a_compiler_without_openmp_runs_on_one_thread(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", _wrapper(tmp_path, 'case "$*" in *-fopenmp*) exit 1;; esac\nexec c++ "$@"'))
    assert not cpp.toolchain().openmp
    assert cpp.load_library(cpp._PROBE).call("count_threads", 2) == 1


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang(source, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert cpp.load_library(source).call("answer") == 42
    assert "__clang__" in cpp.toolchain().macros


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs /proc and GCC")
def test_kernels_use_the_threads_of_torch(two_threads, monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    library = cpp.load_library(cpp._PROBE)
    torch.rand(1_000_000).exp()
    before = set(Path("/proc/self/task").iterdir())
    assert library.call("count_threads", 2) == 2
    assert set(Path("/proc/self/task").iterdir()) <= before


def test_a_forked_child_runs_threaded_kernels(two_threads):
    count_threads = functools.partial(cpp.load_library(cpp._PROBE).call, "count_threads", 2)
    in_parent = count_threads()
    assert exit_codes(count_threads, 1) == [in_parent]
