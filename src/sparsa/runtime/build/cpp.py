"""Builds C++ kernels for this machine on first use, keeps them in the cache, and calls them through ctypes.

A kernel exports `extern "C"` functions and includes no torch header. It must also build without OpenMP: pragmas are
then ignored, and `<omp.h>` belongs under `#ifdef _OPENMP`.
"""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

import torch

from sparsa.runtime.build import cache
from sparsa.runtime.build.sources import INCLUDE_ROOT, BuildError, define_flags, source_label, source_texts

_BASE_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-shared", "-fno-math-errno", "-ffp-contract=fast", "-Wno-psabi")
_PROBE = Path(__file__).with_name("probe.cpp")
_CTYPES_VALUES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes.c_int.__base__)

# Set in a forked child only. GNU OpenMP ties its pool to the calling thread, and after a fork that thread would wait
# for ever for workers that were not copied. A new thread gets a new pool.
_thread_after_fork: ThreadPoolExecutor | None = None


class Library:
    """A loaded kernel."""

    def __init__(self, handle: ctypes.CDLL) -> None:
        self._handle = handle

    def call(self, name: str, *args: object) -> int:
        """Run an exported function without the GIL, and return its `int` result (meaningless if it is `void`).

        CPU tensors and None go as pointers, ints and bools as `int64_t`, floats as `double`, and ctypes objects by
        reference.
        """
        return _invoke(getattr(self._handle, name), *[_to_c(argument) for argument in args])

    def address(self, name: str) -> int:
        """Of an exported function, for another kernel to call."""
        return ctypes.cast(getattr(self._handle, name), ctypes.c_void_p).value or 0

    def bind(self, name: str, *types: Any) -> Callable[..., int]:
        """An exported function whose arguments have these ctypes types. It costs less per call than `call`."""
        return functools.partial(_invoke, ctypes.CFUNCTYPE(ctypes.c_int, *types)((name, self._handle)))


def _invoke(function: Callable[..., int], *arguments: object) -> int:
    if _thread_after_fork is not None and torch.get_num_threads() > 1:
        return _thread_after_fork.submit(function, *arguments).result()
    return function(*arguments)


@dataclass(frozen=True)
class Toolchain:
    """A compiler and the flags with which it built and loaded a trial kernel."""

    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    macros: str  # Its predefined macros under these flags, which give its version and every CPU feature that it uses.

    @property
    def openmp(self) -> bool:
        """Whether kernels run on more than one thread."""
        return "#define _OPENMP " in self.macros


@functools.cache
def toolchain() -> Toolchain | None:
    """The toolchain in use. If none works: None, and one warning that says why."""
    try:
        return _find_toolchain()
    except BuildError as error:
        warnings.warn(
            "sparsa has no working C++ compiler, so CPU operations use the slower reference back end. "
            f"Install g++ 9 or newer, or clang++, or point CXX at one.\n{error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def compiler_available() -> bool:
    """Whether C++ kernels can be built. Warns once if not."""
    return toolchain() is not None


def load_library(source: Path, defines: Mapping[str, object] = {}) -> Library:
    """The kernel in `source`, built with `defines` as macros. Raises BuildError with the compiler's message."""
    result = _load_once(source, tuple(defines.items()))
    if isinstance(result, str):
        raise BuildError(result)
    return result


@functools.cache
def _load_once(source: Path, defines: tuple[tuple[str, object], ...]) -> Library | str:
    """A failure is kept too, as its message, so that the compiler does not run again for each call."""
    tools = toolchain()
    if tools is None:
        return f"cannot build {source}: there is no working C++ compiler"
    try:
        return _load(tools, source, dict(defines))
    except BuildError as error:
        return str(error)


def _load(tools: Toolchain, source: Path, defines: Mapping[str, object]) -> Library:
    command = [*tools.compiler, *tools.flags, *define_flags(defines)]
    host = (sys.platform, *platform.libc_ver())
    key = cache.make_key(source_label(source), *command, tools.macros, *host, *source_texts(source))
    return Library(_open(cache.read_or_build("cpp", key, lambda: _compile(command, source)), key))


def _compile(command: Sequence[str], source: Path) -> bytes:
    with tempfile.TemporaryDirectory(prefix="sparsa-") as folder:
        output = Path(folder, "kernel.so")
        _run([*command, f"-I{INCLUDE_ROOT}", str(source), "-o", str(output)])
        if not output.is_file():
            raise BuildError(f"{shlex.join(command)} wrote no library for {source}")
        return output.read_bytes()


def _open(image: bytes, name: str) -> ctypes.CDLL:
    # Map a private copy: a mapped file that is later truncated kills the process.
    failures = []
    for parent in (None, cache.directory()):  # The temporary folder may be mounted noexec.
        try:
            with tempfile.TemporaryDirectory(prefix="sparsa-", dir=parent, ignore_cleanup_errors=True) as folder:
                copy = Path(folder, f"{name}.so")
                copy.write_bytes(image)
                return ctypes.CDLL(str(copy))
        except OSError as error:
            failures.append(error)
    raise BuildError(f"cannot load {name}: {failures[0]}")


def _run(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from None
    if result.returncode != 0:
        raise BuildError(f"{shlex.join(command)} failed with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def _find_toolchain() -> Toolchain:
    failure = BuildError("none of g++, clang++ and c++ is on PATH")
    for compiler in _compilers():
        for flags in _flag_choices():
            try:
                macros = _run([*compiler, *flags, "-x", "c++", "-E", "-dM", os.devnull])
                tools = Toolchain(compiler, flags, "\n".join(sorted(macros.splitlines())))
                _load(tools, _PROBE, {})
            except BuildError as error:
                failure = error
            else:
                return tools
    raise failure


def _compilers() -> list[tuple[str, ...]]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return [tuple(chosen)]
    # GCC first: its OpenMP runtime is the one torch loads on Linux, so that both use one pool of threads.
    return [(path,) for name in ("g++", "clang++", "c++") if (path := shutil.which(name))]


def _flag_choices() -> Iterator[tuple[str, ...]]:
    """Flags to try, best first."""
    extra = shlex.split(os.environ.get("SPARSA_CXXFLAGS", ""))
    targets: list[list[str]] = [[]]
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in extra):
        targets.insert(0, ["-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"])
    openmp = ["-fopenmp"]
    if sys.platform == "darwin":  # Apple's Clang ships no runtime, and a second one aborts: bind to torch's.
        openmp = ["-Xclang", "-fopenmp", f"-I{Path(torch.__file__).parent / 'include'}", "-undefined", "dynamic_lookup"]
    for target in targets:
        for threading in (openmp, []):
            yield (*_BASE_FLAGS, *target, *threading, *extra)


def _to_c(argument: Any) -> object:
    if type(argument) is int:  # By far the most common, and cheaper to test than the cases below.
        return ctypes.c_int64(argument)
    if isinstance(argument, torch.Tensor):
        if not argument.is_cpu:
            raise ValueError(f"a C++ kernel takes CPU tensors, got one on {argument.device}")
        return ctypes.c_void_p(argument.data_ptr())
    if argument is None:
        return None
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, _CTYPES_VALUES):  # type: ignore[arg-type]
        return ctypes.byref(argument)  # type: ignore[arg-type]
    if isinstance(argument, SupportsIndex):
        return ctypes.c_int64(argument.__index__())
    raise TypeError(f"cannot pass a {type(argument).__name__} to a C++ kernel")


def _after_fork() -> None:
    global _thread_after_fork
    _thread_after_fork = ThreadPoolExecutor(1, "sparsa-kernels")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
