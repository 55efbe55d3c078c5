"""Compiling Triton and Gluon kernels for a GPU that is not present.

Inside `with compiling_for("sm_90") as kernels:`, CPU tensors stand for that card's: a call is planned and its kernels
are compiled, but none runs. That needs a process without TRITON_INTERPRET, which `run_uninterpreted` gives a test.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import sparsa
from sparsa.runtime import env, gpu_launch, launcher, plan
from sparsa.runtime.env import Card

CARDS = {
    "sm_75": Card("cuda", 75, 40, 64 * 1024),
    "sm_86": Card("cuda", 86, 82, 99 * 1024),
    "sm_90": Card("cuda", 90, 132, 227 * 1024),
    "sm_120": Card("cuda", 120, 170, 99 * 1024),
    "gfx942": Card("hip", 0, 304, 64 * 1024, 64),
}


def compile_kernel(name, kernel, arguments, options):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.jit import create_function_from_signature

    card = CARDS[name]
    target = GPUTarget(card.vendor, card.capability or name, card.warp_size)
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, *binder(**arguments, **options))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, attributes)
    nested = [x for x in signature.values() if isinstance(x, tuple) and "tensordesc" in str(x)]
    assert not nested, "Triton 3.6 cannot load a kernel that has a descriptor inside a tuple"
    return triton.compile(source, target=target, options=parsed.__dict__)


@contextlib.contextmanager
def compiling_for(name, backend="triton"):
    """Yields the list of the kernels that fitted the card. `backend` is forced, so a call that none fits raises."""
    card, kernels, understands = CARDS[name], [], launcher.understands

    def compile_and_check(kernel, arguments, options, device):
        compiled = compile_kernel(name, kernel, arguments, options)
        if compiled.metadata.shared > card.shared_bytes or compiled.metadata.num_warps * card.warp_size > 1024:
            raise gpu_launch.CannotLaunch(f"{compiled.name} needs {compiled.metadata.shared} bytes")
        compiled.function = 0
        kernels.append(compiled)
        return compiled

    def must_understand(compiled, parameters):
        assert understands(compiled, parameters) == (card.vendor == "cuda"), compiled.name
        return card.vendor == "cuda"

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(env._CARDS, {torch.device("cpu"): card}))
        stack.enter_context(mock.patch.multiple(gpu_launch, _compile=compile_and_check, _through_triton=lambda *_: 0))
        stack.enter_context(mock.patch.multiple(launcher, understands=must_understand, _launch_function=lambda: _done))
        stack.enter_context(mock.patch("sparsa.runtime.backend.unavailable", return_value=None))
        stack.enter_context(sparsa.backend(backend))
        stack.callback(plan.forget_plans)
        plan.forget_plans()
        yield kernels


def _done(recipe, values):
    return 0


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
