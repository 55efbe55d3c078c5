"""Builds CUDA C++ kernels with NVRTC on first use, keeps them in the cache, and launches them on torch's stream.

A kernel is an `extern "C" __global__` function and includes no system header. Functions with no execution space are
device functions.
"""

import contextlib
import ctypes
import functools
import importlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparsa.runtime.build import cache
from sparsa.runtime.build.sources import INCLUDE_ROOT, BuildError, define_flags, source_label, source_texts
from sparsa.runtime.torch_private.streams import stream_handle

_BASE_FLAGS = ("--std=c++17", "--device-as-default-execution-space")


class Limits(NamedTuple):
    processors: int
    shared_bytes: int  # The most that one block can have.


class Kernel:
    """A kernel loaded on one device."""

    def __init__(self, image: bytes, name: str, device: torch.device) -> None:
        driver = _bindings("driver")
        self._device = device
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        with self._in_context():
            self._function = _checked(
                driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(image)), name.encode())
            )
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, attribute, limits(device).shared_bytes))

    def launch(self, blocks: int, threads: int, shared_bytes: int, *args: torch.Tensor | int | None) -> None:
        """Queue the kernel on the device's current stream. Tensors and None go as pointers, ints as `long long`."""
        words = (ctypes.c_int64 * len(args))(*(a.data_ptr() if isinstance(a, torch.Tensor) else a or 0 for a in args))
        first = ctypes.addressof(words)
        addresses = (ctypes.c_void_p * len(args))(*range(first, first + ctypes.sizeof(words), 8))
        stream = stream_handle(self._device)
        shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        with self._in_context():
            _checked(_bindings("driver").cuLaunchKernel(self._function, *shape, stream, ctypes.addressof(addresses), 0))

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        # This thread may have another device's context, or none yet.
        driver = _bindings("driver")
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


@functools.cache
def available() -> bool:
    """Whether CUDA C++ kernels can be built. Warns once if not."""
    try:
        _bindings("nvrtc").nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(
            f"sparsa cannot load NVRTC, so CUDA C++ kernels give way to the slower reference back end: {error}\n"
            "Install the cuda-bindings release that matches torch.version.cuda.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


@functools.cache
def limits(device: torch.device) -> Limits:
    properties = torch.cuda.get_device_properties(device)
    return Limits(properties.multi_processor_count, properties.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def load_kernel(source: Path, name: str, device: torch.device, defines: Mapping[str, object] = {}) -> Kernel:
    """The function `name` of `source`, built with `defines` as macros. Raises BuildError with NVRTC's message."""
    return _load_once(source, name, device, tuple(defines.items()))


@functools.cache
def _load_once(source: Path, name: str, device: torch.device, defines: tuple[tuple[str, object], ...]) -> Kernel:
    major, minor = torch.cuda.get_device_capability(device)
    return Kernel(build(source, 10 * major + minor, dict(defines)), name, device)


def build(source: Path, architecture: int, defines: Mapping[str, object]) -> bytes:
    """Machine code for an architecture such as 90; PTX, for the driver to finish, if NVRTC does not know it."""
    nvrtc = _bindings("nvrtc")
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    nearest = max((number for number in known if number <= architecture), default=architecture)
    as_ptx = nearest != architecture
    flags = [*_BASE_FLAGS, f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{nearest}", *define_flags(defines)]
    key = cache.make_key(source_label(source), str(nvrtc.nvrtcVersion()[1:]), *flags, *source_texts(source))
    return cache.read_or_build("cuda", key, lambda: _compile(source, flags, "PTX" if as_ptx else "CUBIN"))


def _compile(source: Path, flags: list[str], product: str) -> bytes:
    nvrtc = _bindings("nvrtc")
    options = [flag.encode() for flag in (*flags, f"-I{source.parent}", f"-I{INCLUDE_ROOT}")]
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))

    def fetch(what: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != 0:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BuildError(f"NVRTC failed on {source} with {' '.join(flags)} ({status.name}):\n{log}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _bindings(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def _checked(result: tuple[Any, ...]) -> Any:
    """The value in a `(status, value)` or `(status,)` result."""
    if result[0] != 0:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[-1]
