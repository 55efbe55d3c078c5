"""Show versions, the back ends that can run here, and the cache."""

import argparse
import importlib.metadata
import platform
import shlex
import warnings

import torch

import sparsa
from sparsa.runtime.backend import BACKENDS, unavailable
from sparsa.runtime.build import cache, cpp

_PACKAGES = ("torch", "numpy", "triton", "transformers", "scipy", "safetensors", "matplotlib")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> int:
    versions = {"sparsa": sparsa.__version__, "python": platform.python_version()}
    sections = {
        "Versions": versions | {name: _version(name) for name in _PACKAGES},
        "Devices": _devices(),
        "Back ends": {name: _backend_status(name) for name in BACKENDS},
        "Cache": _cache_status(),
    }
    for title, rows in sections.items():
        print(title)
        for name, text in rows.items():
            print(f"  {name:<14}{text}")
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[str, str]:
    cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {"cpu": cpu} | {
        f"cuda:{index}": f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        for index, gpu in enumerate(gpus)
    }


def _backend_status(name: str) -> str:
    if name == "reference":
        return "available"
    if name == "cpu":
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            found = cpp.toolchain()
        if found is None:
            return f"unavailable: {complaints[0].message if complaints else 'no working C++ compiler'}"
        return f"available ({shlex.join(found.compiler)}, {'with' if found.openmp else 'without'} OpenMP)"
    if not torch.cuda.is_available():
        return "unavailable: no GPU"
    reason = unavailable(name, torch.device("cuda", torch.cuda.current_device()))
    return "available" if reason is None else f"unavailable: {reason}"


def _cache_status() -> dict[str, str]:
    sizes = [entry.size for entry in cache.entries()]
    return {"directory": str(cache.directory()), "entries": f"{len(sizes)} ({sum(sizes) / 1e6:.1f} MB)"}
