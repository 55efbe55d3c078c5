"""Compiling Triton and Gluon kernels for a GPU that is not present.

Inside `with compiling_for(90) as kernels:`, call a GPU back end's own functions on CPU tensors: each launch is compiled
instead of run. That needs a process without TRITON_INTERPRET, which `run_uninterpreted` gives a test.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from sparsa.runtime import launch


def compile_kernel(capability, kernel, *args, **options):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound, specialization, extra = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *args, **options
    )
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialization, extra)
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=parsed.__dict__)


@contextlib.contextmanager
def compiling_for(capability):
    """Yields the list of compiled kernels; `kernel.metadata.shared` is the shared memory that one needs."""
    kernels = []
    launch.interceptor = lambda *args, **options: kernels.append(compile_kernel(capability, *args, **options))
    try:
        yield kernels
    finally:
        launch.interceptor = None


def resources(kernel):
    """One line on a compiled kernel's registers, spills and shared memory."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return f"{kernel.name}: {registers} registers, {stack} bytes spilled, {kernel.metadata.shared} bytes shared"


def barriers_reused_as_memory(kernel):
    """Offsets in shared memory that hold an mbarrier and are also read or written as plain data.

    Triton hands the memory of an unused barrier on without invalidating it. The hardware may then overwrite the data.
    """
    ptx = kernel.asm["ptx"]
    offsets = {name: int(offset) for name, offset in re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", ptx)}

    def places(instruction):
        found = re.findall(rf"{instruction}[^\[;]*\[\s*(%r\d+|global_smem)\s*(?:\+\s*(\d+))?", ptx)
        return {(offsets.get(base, 0) + int(more or 0)) // 8 * 8 for base, more in found}

    # Single bytes are the states of warps, whose table is indexed from before its start.
    return places(r"mbarrier\.init") & places(r"\b(?:ld|st)\.shared(?!\.b8)") - {0}


def run_uninterpreted(function, *args):
    """Calls a module-level function of a test module in a fresh process, and fails if it does."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = f"from {function.__module__} import {function.__name__} as run; run(*{args!r})"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
